"""Examples and their tokens on the disk, of which only an index and the ones in use are ever in memory."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial

import numpy as np
from tqdm import tqdm

from tricore_hf.data.corpus import cache
from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.files import in_pieces
from tricore_hf.data.examples.encoding import Encoder
from tricore_hf.data.examples.options import Columns
from tricore_hf.data.examples.rows import Example, Turn, read_examples

Write = Callable[[bytes], None]
_WRITE_SIZE = 2**20


class _Records:
    """A cache entry of byte strings, followed by an index that holds where each ends and some numbers about it."""

    def __init__(self, entry: cache.Entry) -> None:
        self.entry = entry
        entry.file.seek(entry.details["index_at"])
        index = np.frombuffer(entry.file.read(), np.int64).reshape(entry.details["count"], -1)
        self.bounds, self.numbers = np.append(0, index[:, 0]), index[:, 1:]

    def __len__(self) -> int:
        return len(self.numbers)

    def _read(self, place: int) -> bytes:
        start, stop = map(int, self.bounds[place : place + 2])
        self.entry.file.seek(start)
        return self.entry.file.read(stop - start)


def _write_records(records: Iterable[tuple[bytes, list[int]]], write: Write, label: str) -> cache.Details:
    index, waiting, size, count = array("q"), bytearray(), 0, 0
    for data, numbers in tqdm(records, label, unit=" examples", delay=3, leave=False, disable=None):
        size, count = size + len(data), count + 1
        index.extend([size, *numbers])
        waiting += data
        if len(waiting) >= _WRITE_SIZE:
            write(waiting)  # type: ignore[arg-type]
            waiting = bytearray()
    write(bytes(waiting) + index.tobytes())
    return {"index_at": size, "count": count}


def _hash(turns: Iterable[Turn]) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for turn in turns:
        for piece in in_pieces(turn.text.strip()):
            digest.update(piece.encode())
        digest.update(b"\xff")
    return int.from_bytes(digest.digest(), "little", signed=True)


class Examples(_Records):
    """The examples of a corpus, by their number."""

    def __init__(self, entry: cache.Entry) -> None:
        super().__init__(entry)
        self.account, self.is_chat = Account(**entry.details["account"]), bool(entry.details["is_chat"])
        self.lead: str | None = entry.details["lead"]  # the white space that starts every completion, if all agree
        # Hashes of each example's prompts, and of its completions.
        self.prompts, self.completions = self.numbers.T

    def __getitem__(self, place: int) -> Example:
        turns, where = json.loads(self._read(place))
        return Example([Turn(*x) for x in turns], where)

    def each(self, places: Iterable[int] | None = None) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)) if places is None else places)


def _write_examples(corpus: Corpus, columns: Columns, write: Write) -> cache.Details:
    account, kinds, leads = Account(), set(), set[str]()

    def records() -> Iterator[tuple[bytes, list[int]]]:
        for example in read_examples(corpus, columns, account):
            kinds.add(example.is_chat)
            leads.update(x[: len(x) - len(x.lstrip())] for x in example.completions)
            hashes = [_hash(x for x in example.turns if x.is_target == wanted) for wanted in (False, True)]
            yield json.dumps(example, ensure_ascii=False).encode(), hashes

    details, lead = _write_records(records(), write, "reading"), leads.pop()
    return details | {"account": asdict(account), "is_chat": kinds.pop(), "lead": None if leads else lead}


def load_examples(corpus: Corpus, columns: Columns, keep: bool = True) -> Examples:
    """With `keep`, they come from the cache if any process has read the same data in the same way."""
    make = partial(_write_examples, corpus, columns)
    examples = Examples(corpus.cached("examples", columns, make) if keep else cache.temporary(make))
    corpus.place_in(examples.account)
    return examples


class EncodedExamples(_Records):
    """The tokens of `Examples`, as `Encoder.encode` gives them."""

    def __init__(self, examples: Examples, encoder: Encoder) -> None:
        def make(write: Write) -> cache.Details:
            encoded = (x for _, group in encoder.in_groups(examples.each()) for x in group)
            return _write_records(((x.tobytes(), [int((x < 0).sum())]) for x in encoded), write, "encoding")

        super().__init__(cache.cached("encoded", [examples.entry.digest, encoder.digest], make))
        self.lengths, self.targets = np.diff(self.bounds) // 4, self.numbers[:, 0]

    def __getitem__(self, place: int) -> np.ndarray:
        return np.frombuffer(self._read(place), np.int32)
