"""Measures how much of a held-out text is copied from the training text, in one pass and in constant memory.

Passages and lines are hashed. A fixed number of distinct hashes from the held-out text are then counted in the training
text. Text that is merely repetitive matches by chance, which is ruled out in two ways:

- A passage is made long enough to hold more information than chance can repeat, going by how well the text compresses.
- Lines can be shuffled, and may be shorter than that. But if both texts draw their lines independently from any one
  distribution, the share that the training text holds exactly once, or twice or three times, is at most 1/e.

A short pattern that goes round and round, such as a log of a counter, is not counted as a copy either.
"""

import lzma
import math
from collections.abc import Iterator
from functools import cache

import numpy as np
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.cache import cached
from tricore_hf.data.corpus.tokens import Tokens
from tricore_hf.data.tokenizers import vocabulary_size

LARGELY = 0.5  # the share above which a text counts as a copy
NOTABLE = 0.05  # the share from which the overlap is worth a word
_STRETCHES, _STRETCH = 32, 2**13  # the held-out text is sampled in this many stretches of this many tokens
_BLOCK = 2**16  # tokens that are hashed at once
_HASHES = 2048  # of each kind
_PASSAGE_INFORMATION = 20  # compressed bytes
_LEAST_INFORMATION = 128  # a text with fewer compressed bytes is a pattern, of which there are no copies
_RICH_INFORMATION = 4096  # a text with more is no pattern, however often it is repeated
_LEAST_PROSE, _PROSE_COMPRESSION = 2000, 4  # nor is one of this many distinct bytes that shrink less than this
_FEW = 3  # occurrences
_LONGEST_LINE = 256  # tokens that are hashed
_MULTIPLIER = 0x9E3779B97F4A7C15


@cache
def _powers() -> tuple[np.ndarray, np.ndarray]:
    """Each place's weight in a sum, and the factor that makes a sum from that place independent of it."""
    bases = (_MULTIPLIER, pow(_MULTIPLIER, -1, 2**64))
    weights, inverses = (np.cumprod(np.full(_BLOCK + _STRETCH, x, np.uint64)) for x in bases)
    return weights, inverses * weights[1]


def _hashes(tokens: np.ndarray, passage: int, breaks: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The hashes of the passages and of the lines that start in the first `count` tokens, and the lines' lengths."""
    ids, (weights, unshift) = tokens["id"].astype(np.int64), _powers()
    sums = np.zeros(len(ids) + 1, np.uint64)
    np.cumsum((ids + 1).view(np.uint64) * weights[: len(ids)], out=sums[1:])
    passages = (sums[passage:] - sums[:-passage])[:count]
    is_break = breaks[ids]
    is_edge = is_break | tokens["starts"]
    is_edge[1:] |= is_break[:-1]
    starts = np.flatnonzero(is_edge)
    stops, is_line = np.append(starts, len(ids))[1:], (starts < count) & ~is_break[starts]
    starts, lengths = starts[is_line], (stops - starts)[is_line].clip(max=_LONGEST_LINE)
    return passages * unshift[: len(passages)], (sums[starts + lengths] - sums[starts]) * unshift[starts], lengths


class _Tally:
    """The smallest of some hashes, which are a fair sample of the distinct ones, and how often each is met."""

    def __init__(self, hashes: np.ndarray) -> None:
        distinct, places = np.unique(hashes, return_index=True)
        self.distinct, self.hashes, self.places = len(distinct), distinct[:_HASHES], places[:_HASHES]
        self.counts = np.zeros(len(self.hashes), np.int64)

    def meet(self, hashes: np.ndarray) -> None:
        if len(self.hashes):
            hashes = hashes[hashes <= self.hashes[-1]]
            places = np.searchsorted(self.hashes, hashes)
            self.counts += np.bincount(places[self.hashes[places] == hashes], minlength=len(self.counts))


def _stretches(tokens: Tokens) -> Iterator[np.ndarray]:
    step = max(_STRETCH, len(tokens) // _STRETCHES)
    return (tokens[start : start + _STRETCH].read() for start in range(0, len(tokens), step))


def _line_breaks(tokenizer: PreTrainedTokenizerFast) -> np.ndarray:
    """Whether each id ends a line or a document."""
    texts = tokenizer.backend_tokenizer.decode_batch([[x] for x in range(vocabulary_size(tokenizer))])
    return np.array(["\n" in text or place == tokenizer.eos_token_id for place, text in enumerate(texts)])


def _share_of_lines(lines: _Tally, lengths: np.ndarray) -> float:
    """The share that is met equally few times, if that is three standard errors more than chance can give."""
    if not len(lengths):
        return 0.0
    weights = lengths / lengths.sum()
    share = max(weights[lines.counts == count].sum() for count in range(1, _FEW + 1))
    return share if share > 1 / math.e + 1.5 * np.linalg.norm(weights) else 0.0


def _information(stretches: list[np.ndarray]) -> int:
    """Their size in bytes when compressed."""
    ids = np.concatenate(stretches)["id"]
    data = ids.astype(np.uint8 if ids.max() <= 256 else np.uint16).tobytes()
    return len(lzma.compress(data, lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 2**20}]))


def _measure(held_out: Tokens, training: Tokens, tokenizer: PreTrainedTokenizerFast) -> float:
    stretches = list(_stretches(held_out))
    if (information := _information(stretches)) < _LEAST_INFORMATION:
        return 0.0
    count, is_rich = sum(map(len, stretches)), information > _RICH_INFORMATION
    # A small sample compresses badly, because all its words are new, so it seems to hold more than it does.
    passage = min(_PASSAGE_INFORMATION * (1 if is_rich else 3) * count // information, _STRETCH // 2)
    breaks = _line_breaks(tokenizer)
    found = [_hashes(x, passage, breaks, len(x)) for x in stretches]
    passage_hashes, line_hashes, line_lengths = map(np.concatenate, zip(*found, strict=True))
    passages, lines = _Tally(passage_hashes), _Tally(line_hashes)
    distinct_bytes = passages.distinct * sum(int(x["bytes"].sum()) for x in stretches) / count
    is_pattern = not (is_rich or _LEAST_PROSE < distinct_bytes < _PROSE_COMPRESSION * information)
    for start in range(0, len(training), _BLOCK):
        block = training[start : start + _BLOCK + max(passage, _LONGEST_LINE)].read()
        passage_hashes, line_hashes, _ = _hashes(block, passage, breaks, _BLOCK)
        passages.meet(passage_hashes)
        lines.meet(line_hashes)
    is_copied = (passages.counts > 0) & ((passages.counts <= _FEW) | (not is_pattern))
    of_passages = is_copied.mean() if len(is_copied) and passage < _STRETCH // 2 else 0.0
    return float(max(of_passages, _share_of_lines(lines, line_lengths[lines.places])))


def copied_share(held_out: Tokens, training: Tokens, tokenizer: PreTrainedTokenizerFast) -> float:
    """The share of the held-out text's distinct content that the training text holds verbatim, beyond chance."""
    spans = [(x.span.start, x.span.stop) for x in (held_out, training)]
    is_same = held_out.fingerprint == training.fingerprint or held_out.account.digest == training.account.digest != ""
    if is_same and spans[0][0] < spans[1][1]:
        return (min(spans[0][1], spans[1][1]) - spans[0][0]) / len(held_out)
    key = [held_out.fingerprint, training.fingerprint, spans]
    entry = cached("overlap", key, lambda _: {"share": round(_measure(held_out, training, tokenizer), 3)})
    entry.file.close()
    return entry.details["share"]
