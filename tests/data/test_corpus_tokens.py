"""Documents as tokens."""

import itertools
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.encoding import encode_documents
from tricore_hf.data.corpus.tokens import store_tokens
from tricore_hf.data.tokenizers import END_OF_DOCUMENT, byte_tokenizer, text_tokenizer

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
def test_pieces_give_the_tokens_and_the_bytes_of_the_whole(tokenizer, length):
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
