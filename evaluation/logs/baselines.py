"""Simple ways to give a line its bits, each learned from lines of bytes that end in a newline."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from compression import zstd

Cost = Callable[[bytes], float]
_ORDERS, _DISCOUNTS = (3, 5, 8, 12, 16), (0.6, 0.75, 0.9, 0.95, 0.99)


def ngram(order: int, discount: float, lines: list[bytes]) -> Cost:
    """Interpolated Kneser-Ney over bytes, which looks at `order` - 1 earlier bytes of the line."""
    start, counts = b"\n" * (order - 1), defaultdict[bytes, Counter[int]](Counter)
    for line in lines:
        text = start + line
        for end in range(len(start), len(text)):
            for length in reversed(range(order)):
                followers = counts[text[end - length : end]]
                followers[text[end]] += 1
                if followers[text[end]] > 1:  # a shorter context counts only the longer ones that are new
                    break
    totals = {context: followers.total() for context, followers in counts.items()}

    def cost(line: bytes) -> float:
        text, bits = start + line, 0.0
        for end in range(len(start), len(text)):
            chance = 1 / 256
            for length in range(order):
                if (context := text[end - length : end]) not in totals:
                    break
                own = max(counts[context][text[end]] - discount, 0)
                chance = (own + discount * len(counts[context]) * chance) / totals[context]
            bits -= math.log2(chance)
        return bits

    return cost


def deflate(lines: list[bytes]) -> Cost:
    """With the last 32 KB of the lines as its dictionary."""
    primed = zlib.compressobj(9, wbits=-15, zdict=b"".join(lines)[-(2**15) :])

    def cost(line: bytes) -> float:
        compressor = primed.copy()
        return 8 * len(compressor.compress(line) + compressor.flush())

    return cost


def zstandard(is_trained: bool, lines: list[bytes]) -> Cost:
    """With a dictionary that it trains on the lines, or with all of them as one. The empty frame is not counted."""
    dictionary = zstd.train_dict(lines, 2**15) if is_trained else zstd.ZstdDict(b"".join(lines), is_raw=True)
    compressor = zstd.ZstdCompressor(19, zstd_dict=dictionary)
    empty = len(compressor.compress(b"", compressor.FLUSH_FRAME))
    return lambda line: 8 * (len(compressor.compress(line, compressor.FLUSH_FRAME)) - empty)


CANDIDATES: dict[str, dict[str, Callable[[list[bytes]], Cost]]] = {
    "n-gram": {f"order {n}, discount {d}": partial(ngram, n, d) for n in _ORDERS for d in _DISCOUNTS},
    "compressor": {
        "deflate": deflate,
        "zstd, trained dictionary": partial(zstandard, True),
        "zstd, whole text": partial(zstandard, False),
    },
}


def best_of(method: str, lines: list[bytes]) -> tuple[str, Cost]:
    """The candidate that needs the fewest bits for the last tenth of the lines, learned again from them all."""
    cut, candidates = len(lines) * 9 // 10, CANDIDATES[method]
    name = min(candidates, key=lambda x: sum(map(candidates[x](lines[:cut]), lines[cut:])))
    return name, candidates[name](lines)
