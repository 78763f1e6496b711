"""Finds files that hold the same text, however it is stored."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from tricore_hf.data.corpus.files import Document


def _digest(documents: Iterable[Document]) -> bytes:
    digest = hashlib.sha256()
    for document in documents:
        for piece in document:
            digest.update(piece.encode())
        digest.update(b"\xff")
    return digest.digest()


class Copies:
    """Only files that start alike are read to their ends."""

    def __init__(self, documents: Callable[[Path], Iterator[Document]]) -> None:
        self.documents = documents
        self.first_with_start: dict[bytes, Path | None] = {}
        self.digests: set[bytes] = set()

    def has_seen(self, path: Path) -> bool:
        if (first := next(self.documents(path), None)) is None:
            return False
        start = _digest([islice(first, 1)])
        if start not in self.first_with_start:
            self.first_with_start[start] = path
            return False
        if earlier := self.first_with_start[start]:
            self.digests.add(_digest(self.documents(earlier)))
            self.first_with_start[start] = None
        count = len(self.digests)
        self.digests.add(_digest(self.documents(path)))
        return len(self.digests) == count
