"""The command that makes tricore-books, on a tiny stand-in for the clone."""

import csv
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from training import books

WORKS = {"A/One": "train", 'A/"Two"': "train", "B/Three": "validation", "B/Four": "test", "C/Play": "unused"}


def test_the_list_holds_out_whole_works_and_all_of_shakespeare():
    with books.WORKS.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert len({row["work"] for row in rows}) == len(rows)
    assert {row["split"] for row in rows if "Shakespeare" in row["work"]} == {"unused"}
    assert {row["split"] for row in rows} == {*books.SPLITS, "unused"}


def test_a_clone_becomes_a_compact_checkpoint(tmp_path, monkeypatch):
    listing, clone, out = tmp_path / "works.tsv", tmp_path / "clone", tmp_path / "out"
    listing.write_text("split\twork\n" + "".join(f"{split}\t{work}\n" for work, split in WORKS.items()))
    monkeypatch.setattr(books, "WORKS", listing)
    with pytest.raises(FileNotFoundError, match="lacks A/One"):
        books.main(clone, out)
    for work in WORKS:
        (clone / work).parent.mkdir(parents=True, exist_ok=True)
        (clone / f"{work}.md").write_text(" ".join(random.Random(work).choices(["cat", "dog", "sat", "ran"], k=400)))
    whole, small = books.books_recipe, {"steps": 4, "batch_size": 2, "context": 16, "train_tokenizer": 264}
    tiny = {"hidden_size": 16, "num_hidden_layers": 1}
    monkeypatch.setattr(books, "books_recipe", lambda x: whole(x).changed(tiny, compile=False, **small))
    books.main(clone, out)

    assert {x.name for x in (out / "text" / "train").glob("*/*")} == {"One.md", '"Two".md'}
    stored = load_file(out / "tricore-books" / "model.safetensors")
    assert stored["model.embed_tokens.weight"].dtype == torch.float16
    compact, full = (AutoModelForCausalLM.from_pretrained(out / name) for name in ("tricore-books", "run"))
    assert {x.dtype for x in compact.parameters()} == {torch.float32}
    ids = AutoTokenizer.from_pretrained(out / "tricore-books")("cat sat dog", return_tensors="pt").input_ids
    torch.testing.assert_close(compact(ids).logits, full(ids).logits, atol=2e-3, rtol=0)
