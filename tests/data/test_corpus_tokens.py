"""Documents as tokens."""

import hashlib
import itertools
import json
import random

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, PreTrainedTokenizerFast

from tests.data.test_corpus import write
from tricore_hf.data.corpus import encoding
from tricore_hf.data.corpus.encoding import encode_documents
from tricore_hf.data.corpus.tokens import store_tokens
from tricore_hf.data.tokenizers import END_OF_DOCUMENT, byte_tokenizer, text_tokenizer
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources import load_source

WORDS = ["the", "café's", "naïve", "fox", "日本語", "🙂", "12345", "jumps,", "\n", "\n\n", "   ", "===="]
TEXT = " ".join(random.Random(0).choices(WORDS, k=3000)) + "=" * 5001 + " the end \n"
KINDS = ["byte-level", "no-words", "unigram", "wordpiece"]


def save_tiny_tokenizer(folder, kind="byte-level", text=TEXT):
    """Like those of GPT-2, Llama 2, T5 and BERT. Each appends `</s>` and truncates, and BERT's has no EOS."""
    settings = {"vocab_size": 60, "special_tokens": ["</s>", "<unk>"], "show_progress": False}
    if kind == "byte-level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            **settings | {"vocab_size": 280}, initial_alphabet=backend.pre_tokenizer.alphabet()
        )
    elif kind == "no-words":
        backend, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**settings)
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "unigram":
        backend, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(**settings, unk_token="<unk>")
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        backend, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**settings)
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.train_from_iterator([text[:2000], "< / s >"], trainer)
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 0)])
    backend.enable_truncation(8)
    end = {"sep_token" if kind == "wordpiece" else "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", **end).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=[None, *KINDS])
def tokenizer(request, tmp_path_factory):
    return text_tokenizer(request.param and save_tiny_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param))


def encoded(documents, tokenizer, limit=None):
    return store_tokens(encode_documents(documents, tokenizer), limit)


@pytest.mark.parametrize("length", [301, 4000])
def test_pieces_give_the_tokens_and_the_bytes_of_the_whole(tokenizer, length, monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH_LENGTH", 3000)
    pieces = [TEXT[start : start + length] for start in range(0, len(TEXT), length)]
    parts = list(encode_documents([pieces], tokenizer))
    assert len(parts) > 3
    tokens = np.concatenate(parts)
    assert tokens["id"].tolist() == tokenizer(TEXT).input_ids
    assert tokens["bytes"].sum() == len(TEXT.encode())
    assert tokens.tolist() == encoded([[TEXT]], tokenizer).read().tolist()


def test_documents_are_marked_and_separated_by_any_eos(tokenizer):
    first, second = (tokenizer(x).input_ids for x in ("the fox", "café's"))
    between = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens = encoded([["the fox"], ["café's"]], tokenizer)
    assert tokens.read()["id"].tolist() == first + between + second
    assert np.flatnonzero(tokens.read()["starts"]).tolist() == [0, len(first + between)]
    assert tokens.read()["bytes"].sum() == 14
    assert tokens.is_packed
    assert not encoded([["the ", "fox"]], tokenizer).is_packed


def test_special_spellings_stay_text(tokenizer):
    ids = encoded([[f"the</s> fox {END_OF_DOCUMENT}"]], tokenizer).read()["id"]
    assert not set(ids.tolist()) & set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}


def test_a_token_counts_the_bytes_that_it_spells(tmp_path):
    tokenizer = text_tokenizer(save_tiny_tokenizer(tmp_path))
    tokens = encoded([["the fox jumps, 12345"]], tokenizer).read()
    assert tokens["bytes"].max() > 1
    assert tokens["bytes"].tolist() == [len(x) for x in tokenizer.convert_ids_to_tokens(tokens["id"].tolist())]


def test_a_limit_stops_an_endless_corpus():
    tokens = encoded(itertools.repeat(["abc"]), byte_tokenizer(), limit=9)
    assert tokens.read()["id"].tolist() == [*b"abc", 256, *b"abc", 256, *b"a"]
    assert tokens[2:][1:4].read()["id"].tolist() == [256, *b"ab"]


@pytest.mark.parametrize("name", ["missing", ""])
def test_a_tokenizer_that_is_not_there_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=f"Cannot load the tokenizer {tmp_path / name}"):
        text_tokenizer(str(tmp_path / name))


def fixed_tokenizer(folder, normalizer=None, gap=0, **settings):
    """A byte-level BPE that no trainer has a say in. Its merges have ids after a `gap`."""
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("=", "="), ("==", "=="), ("Ã", "©"), ("æ", "Ĺ"), ("1", "2")]
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(x) for x in merges] + ["</s>"]
    backend = Tokenizer(models.BPE({x: i + gap * (i > 255) for i, x in enumerate(symbols)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.normalizer = normalizer
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **settings).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("kind", "size", "digest", "batch_digest"),
    [
        ("bytes", 257, "b2fd104cb202da94eb5796f5c9d79e73a3ae1c7332df81f8bff7a5fa08c48f66", "9ccd79d4a87d459a"),
        ("bpe", 265, "94eeb064cbc7af9f2f05ed0f75e6b1d86b1272022d59efe6252115423bf29592", "78eb386018fcd2d0"),
        ("lower", 265, "6dd617f2307b6da92e45bba16bb593a282fc082ec1a2c932a36dafdcf64d0c19", "58b6e04413ea0a2c"),
    ],
    ids=["bytes", "bpe", "lower"],
)
def test_data_keeps_the_fingerprint_and_batches_that_released_runs_hold(tmp_path, kind, size, digest, batch_digest):
    """The digests are those of commit ad1d499. If they change, its runs can no longer be resumed."""
    lines = [f"The café {i * i} of the 日本 {'=' * (i % 41)}\n" for i in range(3500)]
    write(tmp_path / "data/a.txt", "".join(lines[:3000]))
    write(tmp_path / "data/b.jsonl", "".join(json.dumps({"text": x}) + "\n" for x in lines[3000:]))
    normalizer = normalizers.Lowercase() if kind == "lower" else None
    tokenizer = None if kind == "bytes" else fixed_tokenizer(tmp_path / "tokenizer", normalizer)
    source = load_source(Recipe(text=str(tmp_path / "data"), tokenizer=tokenizer, context=64, batch_size=4, seed=1))
    assert source.fingerprint == repr([size, digest, digest, digest])
    batch = {name: x.tolist() for name, x in source.batch(7, slice(None), torch.device("cpu")).items()}
    assert hashlib.sha256(repr(batch).encode()).hexdigest().startswith(batch_digest)


@pytest.mark.parametrize("text", [TEXT, "cafe\u0301 the"], ids=["composed", "decomposed"])
def test_bytes_are_the_same_from_spellings_as_from_offsets(tmp_path, text):
    quick, slow = normalizers.NFC(), normalizers.Sequence([normalizers.NFC()])
    one, other = (encoded([[text], ["é"]], text_tokenizer(fixed_tokenizer(tmp_path, x))) for x in (quick, slow))
    assert one.read().tolist() == other.read().tolist()
    assert one.text_bytes() == len(text.encode()) + 2


def test_the_vocabulary_reaches_the_highest_id(tmp_path):
    tokenizer = fixed_tokenizer(tmp_path / "tokenizer", gap=70_000)
    source = load_source(Recipe(text=str(write(tmp_path / "a.txt", "at the sea\n" * 50)), tokenizer=tokenizer))
    assert source.vocab_size == 70_265
    assert source.splits["train"][:3].read()["id"].tolist() == source.tokenizer("at the").input_ids
    assert source.tokenizer("at the").input_ids[-1] == 70_258


def test_a_chat_template_is_kept(tmp_path):
    template = "{% for x in messages %}{{ x.role }}: {{ x.content }}{{ eos_token }}{% endfor %}"
    text_tokenizer(fixed_tokenizer(tmp_path / "given", chat_template=template)).save_pretrained(tmp_path / "run")
    chat = [{"role": "user", "content": "Hi"}]
    assert AutoTokenizer.from_pretrained(tmp_path / "run").apply_chat_template(chat, tokenize=False) == "user: Hi</s>"


@pytest.mark.parametrize("is_given", [False, True])
def test_a_collator_teaches_the_eos_and_no_id_is_added_for_the_pad(tmp_path, is_given):
    text_tokenizer(fixed_tokenizer(tmp_path / "given") if is_given else None).save_pretrained(tmp_path / "run")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run")
    rows = [tokenizer(x + tokenizer.eos_token) for x in ("ÿ", "a")]
    labels = DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)["labels"].tolist()
    assert labels == [rows[0].input_ids, [rows[1].input_ids[0], tokenizer.eos_token_id, -100]]
    assert tokenizer.decode(labels[0][:-1]) == "ÿ"
    assert len(tokenizer) == (265 if is_given else 257)


@pytest.mark.parametrize(("device", "may_overlap"), [("cuda", True), ("mps", False)])
def test_only_cuda_copies_a_batch_without_waiting(tmp_path, monkeypatch, device, may_overlap):
    """`Tensor.to` is a stand-in, since neither device need be here."""
    source = load_source(Recipe(text=str(write(tmp_path / "a.txt", "at the sea\n" * 50))))
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: non_blocking)
    assert set(source.batch(0, slice(None), torch.device(device)).values()) == {may_overlap}
