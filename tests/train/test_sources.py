import math

import pytest
import torch

from tests.data.test_corpus import as_jsonl, write
from tests.train.conftest import TEXT
from tricore_hf.data.corpus.encoding import encode_documents
from tricore_hf.data.corpus.tokens import store_tokens
from tricore_hf.data.tokenizers import byte_tokenizer
from tricore_hf.train.models import build_model
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.schedule import learning_rate
from tricore_hf.train.sources import load_source
from tricore_hf.train.sources import text as text_source

CPU = torch.device("cpu")


def source_of(path, content, **changes):
    return load_source(Recipe(text=str(write(path, content)), context=10, batch_size=4).changed(**changes))


def ids_of(tokens):
    return tokens.read()["id"].tolist()


def test_a_text_file_is_its_bytes_with_the_last_tenth_held_out(tmp_path):
    source, data = source_of(tmp_path / "a.txt", TEXT), list(TEXT.encode())
    cut = int(0.9 * len(data))
    assert (ids_of(source.splits["train"]), ids_of(source.splits["test"])) == (data[:cut], data[cut:])
    assert set(source.batch(0, slice(None), CPU)) == {"input_ids", "targets"}


def test_limits_cut_what_is_read_and_what_is_scored(tmp_path):
    splits = source_of(tmp_path / "a.txt", TEXT, text_max_tokens=1000, validation_max_tokens=20).splits
    assert bytes(ids_of(splits["train"]) + ids_of(splits["test"])) == TEXT.encode()[:920]


def test_validation_text_leaves_all_the_text_to_training(tmp_path):
    other = write(tmp_path / "b.txt", "Something else to read.\n")
    splits = source_of(tmp_path / "a.txt", TEXT, validation_text=str(other)).splits
    assert (bytes(ids_of(splits["train"])), bytes(ids_of(splits["test"]))) == (TEXT.encode(), other.read_bytes())
    with pytest.raises(ValueError, match=r"b\.txt is too short"):
        source_of(tmp_path / "a.txt", TEXT, validation_text=str(other), context=30)


def test_a_validation_split_is_not_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    for split in ("train", "test"):
        write(tmp_path / f"{split}.jsonl", as_jsonl([f"Text to {split} on."]))
    splits = load_source(Recipe(text=str(tmp_path), validation_split="test", context=4)).splits
    assert [bytes(ids_of(splits[x])) for x in ("train", "test")] == [b"Text to train on.", b"Text to test on."]


def test_the_fingerprint_follows_the_tokens_and_not_the_file(tmp_path):
    original = source_of(tmp_path / "a.txt", TEXT).fingerprint
    assert source_of(tmp_path / "moved.txt.gz", TEXT.replace("\n", "\r\n")).fingerprint == original
    assert source_of(tmp_path / "a.txt", TEXT.replace("fox", "fix", 1)).fingerprint != original
    held_out = [str(write(tmp_path / f"{x}.txt", x * 20)) for x in "bc"]
    assert len({source_of(tmp_path / "a.txt", TEXT, validation_text=x).fingerprint for x in held_out}) == 2


def test_an_epoch_of_text_has_no_overlap_and_never_reaches_the_held_out_end(tmp_path):
    source = source_of(tmp_path / "a.txt", "x" * 999 + "\n")
    assert [len(source.splits[name]) for name in ("train", "validation")] == [900, 100]
    numbered = source.splits["train"].read().copy()
    numbered["id"] = range(900)
    source.splits["train"] = store_tokens([numbered])
    batches = [source.batch(step, slice(None), CPU) for step in range(66)]
    assert all(torch.equal(batch["targets"], batch["input_ids"] + 1) for batch in batches)
    epochs = torch.cat([batch["input_ids"] for batch in batches]).view(3, -1)
    assert [len(epoch.unique()) for epoch in epochs] == [880] * 3
    assert not torch.equal(epochs[0], epochs[1])


ROWS = as_jsonl(["abcdefghijklmnopqrstuvwxyz"[: 1 + i % 26] for i in range(60)])


def test_positions_restart_with_each_window_and_document(tmp_path):
    source = source_of(tmp_path / "a.jsonl", ROWS)
    for step in range(20):
        batch = source.batch(step, slice(None), CPU)
        assert (batch["targets"] >= 0).all()
        assert all(torch.equal(x, batch[name][2:]) for name, x in source.batch(step, slice(2, 4), CPU).items())
        for ids, positions in zip(batch["input_ids"].tolist(), batch["position_ids"].tolist(), strict=True):
            expected = [0]
            for token in ids[1:]:
                expected.append(0 if token == ord("a") else expected[-1] + 1)
            assert positions == expected


def test_a_packed_document_gets_the_logits_that_it_gets_alone(tmp_path):
    source = source_of(tmp_path / "a.jsonl", ROWS, context=40, model={"hidden_size": 16, "num_hidden_layers": 1})
    model, batch = build_model(source.recipe, source), source.batch(0, slice(1), CPU)
    start = int((batch["position_ids"][0] == 0).nonzero()[-1])
    assert start > 0
    packed = model(batch["input_ids"], position_ids=batch["position_ids"]).logits
    torch.testing.assert_close(packed[:, start:], model(batch["input_ids"][:, start:]).logits)


@pytest.mark.parametrize("architecture", ["gpt2", "mamba2"])
def test_baselines_get_no_positions(tmp_path, architecture):
    source = source_of(tmp_path / "a.jsonl", ROWS, model={"architecture": architecture})
    assert set(source.batch(0, slice(None), CPU)) == {"input_ids", "targets"}


def test_track_batches_are_fresh_repeatable_and_never_held_out():
    source = load_source(Recipe.for_track("two_hop_small"))
    rows = torch.cat([source.batch(step, slice(None), CPU)["input_ids"] for step in range(70)])
    assert torch.equal(source.batch(3, slice(8, 16), CPU)["input_ids"], rows[3 * 64 + 8 : 3 * 64 + 16])
    rows = torch.cat([rows, *(source.task.held_out(split)["input_ids"] for split in ("validation", "test"))])
    assert len(rows.unique(dim=0)) == len(rows)


@pytest.mark.parametrize("context", [1, 7, 10, 500])
def test_every_token_but_the_first_is_scored_once(context, monkeypatch):
    def predict(batch):
        assert (batch["position_ids"][batch["input_ids"] == 11] == 0).all()
        return batch["targets"].clamp(min=0).float(), batch["input_ids"] + 1

    monkeypatch.setattr("tricore_hf.train.sources.windows._TOKENS_PER_READ", 15)
    tokens = store_tokens(encode_documents([[bytes(x).decode()] for x in (range(11), range(11, 20))], byte_tokenizer()))
    metrics = text_source.score_text(predict, tokens, Recipe(text="unused", context=context))
    nats = sum(range(20)) + 256
    assert metrics["loss"] == pytest.approx(nats / 20)
    assert metrics["bits_per_byte"] == pytest.approx(nats / 19 / math.log(2))  # the separator is no byte of the text
    assert metrics["accuracy"] == 18 / 20


def test_the_rate_warms_up_then_follows_a_cosine():
    recipe = Recipe(track="infix", steps=100, warmup_fraction=0.2, learning_rate=2.0)
    assert [learning_rate(recipe, step, recipe.steps) for step in (0, 19, 20, 60, 100)] == pytest.approx(
        [0.1, 2, 2, 1, 0]
    )
