"""How unexpected each line of a text is to a model that has read all the lines before it."""

import heapq
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.encoding import text_encoder
from tricore_hf.prompts import reads_programs
from tricore_hf.streaming import TriCoreStream

UNEXPECTED_BITS = math.log2(100)  # a token that was given less than 1%
_SHOWN_CHARACTERS = 400
_WORD = re.compile(r"\w+|.", re.S)


@dataclass(slots=True)
class LineScore:
    """A line with its newline. Of one that came in parts, the text and the tokens are only the first part's."""

    number: int
    text: str
    bits: float
    bytes: int  # of the tokens that have a score
    token_bits: np.ndarray
    token_bytes: np.ndarray
    is_damaged: bool = False  # whether any part holds U+FFFD, which stands for bytes that are not text

    @property
    def bits_per_byte(self) -> float:
        return self.bits / max(self.bytes, 1)

    def record(self) -> dict[str, Any]:
        scores = {"bits_per_byte": round(self.bits_per_byte, 6), "bits": round(self.bits, 4), "bytes": self.bytes}
        if self.text.endswith("\n"):
            return {"line": self.number, "text": self.text[:-1], **scores}
        return {"line": self.number, "text": self.text, **scores, "truncated": True}

    def marked(self, show: Callable[[str], str]) -> str:
        """The text, with « and » around the words that hold an unexpected token. A long one is cut near its worst."""
        data = np.frombuffer(self.text.encode(), np.uint8)
        character_at = np.cumsum((data & 0xC0) != 0x80) - 1
        ends, costs = np.cumsum(self.token_bytes, dtype=np.int64), np.zeros(len(self.text))
        for token in np.flatnonzero(self.token_bits > UNEXPECTED_BITS):
            # The later bytes of a character are tokens of no length.
            first, last = character_at[[min(ends[token] - self.token_bytes[token], ends[token] - 1), ends[token] - 1]]
            costs[first : last + 1] = np.maximum(costs[first : last + 1], self.token_bits[token])
        length = len(self.text) - (self.text.endswith("\n") and not costs[-1])
        start = max(0, min(int(costs.argmax()) - _SHOWN_CHARACTERS // 2, length - _SHOWN_CHARACTERS))
        stop, shown = min(length, start + _SHOWN_CHARACTERS), ""
        for word in _WORD.finditer(self.text, start, stop):
            text = show(word[0]).replace("«", "\\xab").replace("»", "\\xbb")
            shown += f"«{text}»" if costs[word.start() : word.end()].any() else text
        is_cut = stop < length or not self.text.endswith("\n")
        shown = re.sub("(?<=[^« ]) »", "» ", re.sub("»( ?)«", r"\1", shown))
        return "…" * (start > 0) + shown + "…" * is_cut


class LineScorer:
    """Scores lines on a stream, whose notes count them. Each line is tokenised by itself, with its newline.

    Attributes:
        lines: The number of the last line that is complete.
    """

    def __init__(self, stream: TriCoreStream, tokenizer: PreTrainedTokenizerFast, lines: int = 0) -> None:
        if not isinstance(tokenizer, PreTrainedTokenizerFast) or reads_programs(tokenizer):
            raise ValueError("This model's tokenizer cannot encode any text. Use a model that was trained on text.")
        self.stream, self.lines, self._encode = stream, lines, text_encoder(tokenizer)
        self._open: LineScore | None = None
        self._at_line_end = stream.cache.detach()

    def after_last_line(self) -> TriCoreStream:
        """The stream as it stood at the end of the last complete line."""
        stream = TriCoreStream(self.stream.model, self._at_line_end.detach())
        stream.notes = self.stream.notes | {"lines": self.lines}
        return stream

    def score(self, parts: list[str]) -> list[LineScore]:
        """The lines that these parts complete. A part without a newline at its end goes on in the next."""
        complete = next((i for i in range(len(parts), 0, -1) if parts[i - 1].endswith("\n")), 0)
        scores = self._read(parts[:complete])
        if complete:
            self._at_line_end = self.stream.cache.detach()
        return scores + self._read(parts[complete:])

    def _read(self, parts: list[str]) -> list[LineScore]:
        if not parts:
            return []
        tokens, bounds = self._encode(parts)
        bits, sizes, is_first = np.zeros(len(tokens)), tokens["bytes"], self.stream.logits is None
        if len(tokens):
            bits -= self.stream.score(torch.from_numpy(tokens["id"].astype(np.int64))[None])[0].numpy() / math.log(2)
            bits[: int(is_first)] = 0
        if not np.isfinite(bits).all():
            raise FloatingPointError(f"The model's scores are not finite after line {self.lines}. Check its weights.")
        covered = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        covered[: int(is_first)] = covered[1:2].sum()  # nothing predicts a stream's first token
        totals = np.diff(np.concatenate([[0], np.cumsum(bits)])[bounds]).tolist(), np.diff(covered[bounds]).tolist()
        scores, edges = [], bounds.tolist()
        for text, own_bits, own_bytes, start, stop in zip(parts, *totals, edges[:-1], edges[1:], strict=True):
            if (line := self._open) is None:
                line = LineScore(self.lines + 1, text, own_bits, own_bytes, bits[start:stop], sizes[start:stop])
            else:
                line.bits, line.bytes = line.bits + own_bits, line.bytes + own_bytes
            line.is_damaged |= "\ufffd" in text
            self._open = None if text.endswith("\n") else line
            if self._open is None:
                self.lines += 1
                scores.append(line)
        return scores


class MostUnexpected:
    """The lines with the most bits per byte so far. Of equals, it keeps the earlier."""

    def __init__(self, count: int) -> None:
        self._count, self._heap = count, list[tuple[float, int, LineScore]]()

    def add(self, lines: Iterable[LineScore]) -> None:
        for line in lines:
            if len(self._heap) < self._count or line.bits_per_byte > self._heap[0][0]:
                # Views would keep the scores of the line's whole block in memory.
                line.token_bits, line.token_bytes = line.token_bits.copy(), line.token_bytes.copy()
                push = heapq.heappush if len(self._heap) < self._count else heapq.heapreplace
                push(self._heap, (line.bits_per_byte, -line.number, line))

    def ranked(self) -> list[LineScore]:
        return [line for *_, line in sorted(self._heap, reverse=True)]
