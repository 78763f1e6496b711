"""Turns documents into tokens, a piece at a time.

A token is a record of its `id`, the UTF-8 `bytes` of text that it stands for, and whether it `starts` a document.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.documents import Document
from tricore_hf.data.tokenizers import is_byte_tokenizer

_OVERLAP = 256  # tokens on each side of a cut that are encoded with both pieces


def byte_tokens(data: bytes | np.ndarray) -> np.ndarray:
    tokens = np.zeros(len(data), [("id", np.uint16), ("bytes", np.uint8), ("starts", bool)])
    tokens["id"], tokens["bytes"] = np.frombuffer(data, np.uint8), 1
    return tokens


def _without_special_tokens(tokenizer: PreTrainedTokenizerFast) -> Tokenizer:
    """A copy of its backend, to which the spellings of special tokens are ordinary text."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.encode_special_tokens = True
    spellings = [x.content for x in backend.get_added_tokens_decoder().values() if x.special]
    if spellings and isinstance(backend.model, models.Unigram):  # it would find them among its pieces, unless split
        first_character = Regex(f"(?={'|'.join(map(re.escape, spellings))}).")
        split = pre_tokenizers.Split(first_character, "merged_with_previous")
        backend.pre_tokenizer = pre_tokenizers.Sequence([x for x in (backend.pre_tokenizer, split) if x is not None])
    return backend


class _Subwords:
    """Gives a document in pieces the tokens that it would get whole."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.backend = _without_special_tokens(tokenizer)
        self.dtype = np.dtype([("id", np.min_scalar_type(len(tokenizer))), ("bytes", np.uint32), ("starts", bool)])

    def _encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and the character at which each ends. What the tokenizer drops counts towards a neighbour."""
        encoding = self.backend.encode(text, add_special_tokens=False)
        ends = np.maximum.accumulate(np.array([end for _, end in encoding.offsets], int))
        ends[-1:] = len(text)
        data = np.frombuffer(text.encode() + b"\0", np.uint8)
        character_starts = np.flatnonzero((data & 0xC0) != 0x80)
        tokens = np.zeros(len(ends), self.dtype)
        tokens["id"], tokens["bytes"] = encoding.ids, np.diff(character_starts[ends], prepend=0)
        return tokens, ends

    def __call__(self, document: Document) -> Iterator[np.ndarray]:
        """The last tokens may change with the next piece, so they wait, with the text before them as context."""
        text, given = "", 0
        tokens = ends = np.zeros(0, self.dtype)
        for piece in document:
            if len(tokens) > given + 2 * _OVERLAP:
                tail = text[ends[-2 * _OVERLAP] :]
                tail_tokens, _ = self._encode(tail)
                if np.array_equal(tail_tokens[-_OVERLAP:], tokens[-_OVERLAP:]):  # else cut after a later piece
                    yield tokens[given:-_OVERLAP]
                    text, given = tail, len(tail_tokens) - _OVERLAP
            text += piece
            tokens, ends = self._encode(text)
        yield tokens[given:]


def _bytes(document: Document) -> Iterator[np.ndarray]:
    return (byte_tokens(piece.encode()) for piece in document)


def encode_documents(documents: Iterable[Document], tokenizer: PreTrainedTokenizerFast) -> Iterator[np.ndarray]:
    """The documents one after another, with the tokenizer's end-of-text token between them if it has one."""
    encode = _bytes if is_byte_tokenizer(tokenizer) else _Subwords(tokenizer)
    separator_id, is_first = tokenizer.eos_token_id, True
    for document in documents:
        for index, tokens in enumerate(filter(len, encode(document))):
            if index == 0:
                if separator_id is not None and not is_first:
                    yield np.array([(separator_id, 0, False)], tokens.dtype)
                tokens["starts"][0], is_first = True, False
            yield tokens
