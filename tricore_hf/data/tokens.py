"""Documents as one run of tokens on the disk, of which only the part in use is ever in memory."""

import hashlib
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Self

import numpy as np
from tqdm import tqdm


@dataclass(frozen=True)
class Tokens:
    """A stretch of a token file. Slicing it reads nothing. `fingerprint` and `is_packed` describe the whole file."""

    file: IO[bytes]
    dtype: np.dtype
    span: range
    fingerprint: str
    is_packed: bool  # whether there are several documents

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, span=self.span[part])

    def read(self) -> np.ndarray:
        self.file.seek(self.span.start * self.dtype.itemsize)
        return np.frombuffer(self.file.read(len(self) * self.dtype.itemsize), self.dtype)


def _first(count: int, parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for part in parts:
        yield part[:count]
        if (count := count - len(part)) <= 0:
            return


def store_tokens(parts: Iterable[np.ndarray], limit: int | None = None) -> Tokens:
    """Write an encoder's tokens, and stop reading them at `limit`.

    The file has no name, so no other process shares it, it is never stale, and it goes however this process ends.
    """
    file = tempfile.TemporaryFile()  # noqa: SIM115
    digest, dtype, count, documents = hashlib.sha256(), np.dtype(np.uint8), 0, 0
    with tqdm(desc="reading", total=limit, unit=" tokens", unit_scale=True, delay=3, leave=False, disable=None) as bar:
        for part in _first(limit or sys.maxsize, parts):
            data = part.tobytes()
            try:
                file.write(data)
            except OSError as error:
                advice = "Set TMPDIR to a folder with more room, or read less with --text_max_tokens."
                raise OSError(f"Cannot keep the tokens in {tempfile.gettempdir()}: {error}. {advice}") from error
            digest.update(data)
            dtype, count = part.dtype, count + len(part)
            documents += int(np.count_nonzero(part["starts"]))
            bar.update(len(part))
    return Tokens(file, dtype, range(count), digest.hexdigest(), documents > 1)
