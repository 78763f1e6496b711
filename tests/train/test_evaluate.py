"""Scoring any model on any text."""

import math
import shutil

import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, GPT2Config, LlamaConfig

from tests.data.test_corpus import as_jsonl, write
from tests.data.test_corpus_held_out import BOOK, OTHER
from tests.data.test_corpus_tokens import fixed_tokenizer
from tests.train.conftest import TINY
from tricore_hf.cli import main
from tricore_hf.train.evaluation import evaluate_model
from tricore_hf.train.record import read_record

SMALL = {"vocab_size": 266, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"initializer_range": 0.5, "bos_token_id": None, "eos_token_id": None}
TEXT = "At the café, the sea was 12 feet away. " * 3 + "\n"


def save_peer(folder, config, has_bos=False):
    tokenizer = AutoTokenizer.from_pretrained(fixed_tokenizer(folder, bos_token="<s>"))
    if has_bos:
        template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)])
        tokenizer.backend_tokenizer.post_processor = template
    tokenizer.save_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def nats(model, ids, targets):
    logits = model(torch.tensor([ids])).logits[0]
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum"))


def test_a_folder_without_a_record_is_scored_in_windows_that_it_can_read(tmp_path, capsys):
    model, tokenizer = save_peer(tmp_path, GPT2Config(**SMALL, n_positions=32))
    ids, path = tokenizer(TEXT).input_ids, str(write(tmp_path / "a.txt", TEXT))
    windows = [ids[start : start + 33] for start in range(0, len(ids) - 1, 32)]
    bits = sum(nats(model, x[:-1], x[1:]) for x in windows) / math.log(2) / (len(TEXT.encode()) - 1)
    assert evaluate_model(str(tmp_path), path)["bits_per_byte"] == pytest.approx(bits, rel=1e-5)
    capsys.readouterr()
    main(["evaluate", str(tmp_path), "--text", path, "--dtype", "bf16"])
    printed = capsys.readouterr()
    rounded = float(dict(map(str.split, printed.out.splitlines()))["bits_per_byte"])
    assert 1e-4 < abs(rounded - bits) < 0.05
    assert f"1 file, 1 document, {len(TEXT.encode())} bytes" in printed.err
    assert "in windows of 32" in printed.err
    for text, context, cause in ((None, None, "--text"), (path, 33, "at most 32"), (path, 0, "at least 1")):
        with pytest.raises(ValueError, match=cause):
            evaluate_model(str(tmp_path), text, context=context)


@pytest.mark.parametrize("context", [20, 1000])
def test_a_bos_starts_every_window_and_document_and_is_not_scored(tmp_path, context):
    model, tokenizer = save_peer(tmp_path, LlamaConfig(**SMALL, intermediate_size=16), has_bos=True)
    bos, *ids = tokenizer(TEXT).input_ids
    assert bos == tokenizer.bos_token_id
    inputs, targets = [bos, *ids, bos, *ids], [*ids, tokenizer.eos_token_id, *ids]
    starts = range(0, len(targets), context)
    parts = [(inputs[x + 1 : x + context], targets[x : x + context]) for x in starts]
    total = sum(nats(model, [bos, *seen][: len(scored)], scored) for seen, scored in parts)
    metrics = evaluate_model(str(tmp_path), str(write(tmp_path / "a.jsonl", as_jsonl([TEXT] * 2))), context=context)
    assert metrics["bits_per_byte"] == pytest.approx(total / math.log(2) / (2 * len(TEXT.encode())), rel=1e-5)


def test_a_model_that_reads_ahead_is_refused(tmp_path):
    save_peer(tmp_path, BertConfig(**SMALL, intermediate_size=16))
    with pytest.raises(ValueError, match="masked language model"):
        evaluate_model(str(tmp_path), str(write(tmp_path / "a.txt", TEXT)))


def test_training_text_is_never_passed_off_as_held_out(tricore, tmp_path, run, monkeypatch):
    def notes(text):
        said = []
        evaluate_model(str(run), str(write(tmp_path / "scored.txt", text)), max_tokens=3000, report=said.append)
        return "\n".join(said)

    monkeypatch.setenv("TRICORE_CACHE", str(cache := tmp_path / "cache"))
    book = write(tmp_path / "book.txt", BOOK[:20_000])
    tricore("train", "--text", book, "--train_tokenizer=300", "--output_dir", run, *TINY, "--steps=1")
    assert evaluate_model(str(run))["loss"] == pytest.approx(read_record(run)["metrics"]["loss"], abs=0.02)
    shutil.rmtree(cache)
    assert "trained on about 100%" in notes(BOOK[:20_000])
    book.unlink()
    assert "trained on about" in notes(BOOK[5000:9000])
    assert "train" not in (notes(OTHER) + notes(BOOK[18_100:20_000])).replace(str(tmp_path), "")
    shutil.rmtree(cache)
    assert "not known whether" in notes(BOOK[5000:9000])
