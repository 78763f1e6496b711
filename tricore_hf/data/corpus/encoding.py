"""Turns documents into tokens, on all cores.

A token is a record of its `id`, the UTF-8 `bytes` of text that it stands for, and whether it `starts` a document.
Runs are recognised by a hash of these records, so their layout and their values must stay as they are.
"""

import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.files import Document
from tricore_hf.data.tokenizers import is_byte_tokenizer, vocabulary_size

_OVERLAP = 1024  # characters before a cut that are encoded with both pieces
_BATCH_LENGTH = 2**20  # characters
_BATCHES_AT_ONCE = 4  # so that no core waits for Python, or for the last text of a batch
# The end of the document so far, which is empty at its start, and the next piece.
Piece = tuple[str, str]


def byte_tokens(data: bytes | np.ndarray) -> np.ndarray:
    tokens = np.zeros(len(data), [("id", np.uint16), ("bytes", np.uint8), ("starts", bool)])
    tokens["id"], tokens["bytes"] = np.frombuffer(data, np.uint8), 1
    return tokens


def _batches(documents: Iterable[Document]) -> Iterator[list[Piece]]:
    batch, length = [], 0
    for document in documents:
        before = ""
        for piece in document:
            batch.append((before, piece))
            before, length = (before + piece)[-_OVERLAP:], length + len(piece) + 16  # a short row has its own cost
            if length >= _BATCH_LENGTH:
                yield batch
                batch, length = [], 0
    if batch:
        yield batch


def _byte_parts(batches: Iterable[list[Piece]]) -> Iterator[np.ndarray]:
    for batch in batches:
        data = [piece.encode() for _, piece in batch]
        tokens, lengths = byte_tokens(b"".join(data)), np.array(list(map(len, data)))
        opens = np.array([not before for before, _ in batch]) & (lengths > 0)
        tokens["starts"][(np.cumsum(lengths) - lengths)[opens]] = True
        yield tokens


def plain_backend(tokenizer: PreTrainedTokenizerFast) -> Tokenizer:
    """A copy of its backend that adds and cuts nothing, and to which the spellings of special tokens are text."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.post_processor, backend.encode_special_tokens = None, True
    backend.no_truncation()
    backend.no_padding()
    spellings = [x.content for x in backend.get_added_tokens_decoder().values() if x.special]
    if spellings and isinstance(backend.model, models.Unigram):  # it would find them among its pieces, unless split
        first_character = Regex(f"(?={'|'.join(map(re.escape, spellings))}).")
        split = pre_tokenizers.Split(first_character, "merged_with_previous")
        backend.pre_tokenizer = pre_tokenizers.Sequence([x for x in (backend.pre_tokenizer, split) if x is not None])
    return backend


def _spelled_lengths(backend: Tokenizer, size: int) -> np.ndarray | None:
    """The bytes in each token of a byte-level tokenizer, which spare it the slow work of tracking offsets."""
    if not (isinstance(backend.normalizer, normalizers.NFC | None) and isinstance(backend.decoder, decoders.ByteLevel)):
        return None
    lengths, vocabulary = np.zeros(size, np.int64), backend.get_vocab()
    lengths[list(vocabulary.values())] = list(map(len, vocabulary))
    return lengths


class _Window(NamedTuple):
    """A stretch of a document that was encoded in one call. Its first `given` tokens are only context."""

    text: str
    tokens: np.ndarray
    given: int = 0
    opens_document: bool = False


class _Subwords:
    """Encodes the pieces of documents side by side, and gives each document the tokens that it would get whole."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        size = vocabulary_size(tokenizer)
        self.backend = plain_backend(tokenizer)
        self.lengths = _spelled_lengths(self.backend, size)
        self.dtype = np.dtype([("id", np.min_scalar_type(size)), ("bytes", np.uint32), ("starts", bool)])

    def _encode(self, texts: list[str], opens: list[bool]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of all the texts, and the bounds of each text's tokens among them.

        A character counts towards the first token that touches it, and text that is dropped towards a neighbour.
        """
        joined = "".join(texts)
        is_unchanged = self.backend.normalizer is None or unicodedata.is_normalized("NFC", joined)
        lengths = self.lengths if is_unchanged else None
        encode = self.backend.encode_batch if lengths is None else self.backend.encode_batch_fast
        encodings = encode(texts, add_special_tokens=False)
        counts = np.fromiter(map(len, encodings), np.int64, len(texts))
        bounds = np.concatenate([[0], np.cumsum(counts)])
        ids = np.fromiter(chain.from_iterable(x.ids for x in encodings), np.int64, bounds[-1])
        data = np.frombuffer(joined.encode() + b"\0", np.uint8)
        is_inside_character, has_tokens = (data & 0xC0) == 0x80, counts > 0
        firsts = bounds[:-1][has_tokens]
        if lengths is not None:
            ends = np.cumsum(lengths[ids])
            if ends[-1:].sum() != len(data) - 1:  # it adds or drops text after all, such as a space in front
                self.lengths = None
                return self._encode(texts, opens)
            while (inside := is_inside_character[ends]).any():
                ends += inside
            sizes = np.diff(ends, prepend=0)
        else:
            character_starts = np.flatnonzero(~is_inside_character)
            text_starts = np.cumsum([0, *map(len, texts)])
            offsets = chain.from_iterable(x.offsets for x in encodings)
            ends = np.fromiter(map(itemgetter(1), offsets), np.int64, len(ids)) + np.repeat(text_starts[:-1], counts)
            ends[bounds[1:][has_tokens] - 1] = text_starts[1:][has_tokens]
            ends = character_starts[np.maximum.accumulate(ends)]
            sizes = np.diff(ends, prepend=0)
            sizes[firsts] = ends[firsts] - character_starts[text_starts[:-1][has_tokens]]
        tokens = np.zeros(len(ids), self.dtype)
        tokens["id"], tokens["bytes"] = ids, sizes
        tokens["starts"][firsts] = np.array(opens)[has_tokens]
        return tokens, bounds

    def _encoded(self, batches: Iterable[list[Piece]]) -> Iterator[tuple[list[Piece], np.ndarray, np.ndarray]]:
        waiting: deque[tuple[list[Piece], Future[tuple[np.ndarray, np.ndarray]]]] = deque()
        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
            for batch in batches:
                texts, opens = [before + piece for before, piece in batch], [not before for before, _ in batch]
                waiting.append((batch, pool.submit(self._encode, texts, opens)))
                if len(waiting) == _BATCHES_AT_ONCE:
                    batch, future = waiting.popleft()
                    yield batch, *future.result()
            for batch, future in waiting:
                yield batch, *future.result()

    def _join(self, last: _Window, before: str, piece: str, tokens: np.ndarray) -> tuple[np.ndarray, _Window]:
        """The tokens of `last` that are now final, and the window that goes on from them."""
        if (cut := _agreed_cut(last, before, tokens)) is None:
            # In a long run, such as a row of dashes, tokens depend on where they start. So start where one does.
            covered = np.cumsum(last.tokens["bytes"][::-1][:_OVERLAP], dtype=np.int64)
            before = last.text.encode()[-int(covered[-1:].sum()) :].decode()
            tokens, _ = self._encode([before + piece], [False])
            cut = _agreed_cut(last, before, tokens)
        if cut is None:
            tokens, _ = self._encode([last.text + piece], [last.opens_document])
            return tokens[:0], last._replace(text=last.text + piece, tokens=tokens)
        return last.tokens[last.given : cut[0]], _Window(before + piece, tokens, cut[1])

    def __call__(self, batches: Iterable[list[Piece]]) -> Iterator[np.ndarray]:
        last = _Window("", np.zeros(0, self.dtype))  # its end may change with the next piece
        for batch, tokens, bounds in self._encoded(batches):
            start = 0
            for goes_on, pieces in groupby(batch, lambda x: x[0] != ""):
                run = list(pieces)
                if goes_on:
                    for place, (before, piece) in enumerate(run, start):
                        done, last = self._join(last, before, piece, tokens[bounds[place] : bounds[place + 1]])
                        yield done
                else:
                    final = start + len(run) - 1
                    yield last.tokens[last.given :]
                    yield tokens[bounds[start] : bounds[final]]
                    last = _Window(run[-1][1], tokens[bounds[final] : bounds[final + 1]], opens_document=True)
                start += len(run)
        yield last.tokens[last.given :]


def _agreed_cut(last: _Window, before: str, tokens: np.ndarray) -> tuple[int, int] | None:
    """Where to leave one window's tokens and enter the next's, if they agree on the middle half of their overlap."""
    shared = len(before.encode())
    # No token is shorter than a byte, but for some that a tokenizer adds, so this many reach across the overlap.
    old, new = last.tokens[max(last.given, len(last.tokens) - 2 * shared) :], tokens[: 2 * shared]
    old_ends = np.cumsum(old["bytes"], dtype=np.int64)
    old_ends += shared - old_ends[-1:].sum()
    new_ends = np.cumsum(new["bytes"], dtype=np.int64)
    middle = (shared // 4, shared - shared // 4)
    (a, b), (c, d) = np.searchsorted(old_ends, middle, "right"), np.searchsorted(new_ends, middle, "right")
    if b - a > 1 and np.array_equal(old_ends[a:b], new_ends[c:d]) and np.array_equal(old["id"][a:b], new["id"][c:d]):
        half = int(b - a) // 2
        return len(last.tokens) - len(old) + int(a) + half, int(c) + half
    return None


def text_encoder(tokenizer: PreTrainedTokenizerFast) -> Callable[[list[str]], tuple[np.ndarray, np.ndarray]]:
    """A function from short texts, each encoded by itself, to all their tokens and the bounds of each text's."""
    if not is_byte_tokenizer(tokenizer):
        subwords = _Subwords(tokenizer)
        return lambda texts: subwords._encode(texts, [False] * len(texts))

    def as_bytes(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        data = [text.encode() for text in texts]
        return byte_tokens(b"".join(data)), np.cumsum([0, *map(len, data)])

    return as_bytes


def encode_documents(documents: Iterable[Document], tokenizer: PreTrainedTokenizerFast) -> Iterator[np.ndarray]:
    """The documents one after another, with the tokenizer's end-of-text token between them if it has one."""
    encode = _byte_parts if is_byte_tokenizer(tokenizer) else _Subwords(tokenizer)
    separator_id = tokenizer.eos_token_id
    for index, tokens in enumerate(filter(len, encode(_batches(documents)))):
        places = np.flatnonzero(tokens["starts"])[int(index == 0) :]
        if separator_id is not None and len(places):
            opaque = f"V{tokens.itemsize}"  # NumPy copies records field by field, and several times slower
            separator = np.array([(separator_id, 0, False)], tokens.dtype).view(opaque)
            tokens = np.insert(tokens.view(opaque), places, separator).view(tokens.dtype)
        yield tokens
