"""Plain text: users' files, and the source code that Python comes with."""

import gzip
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

ENCODING = "utf-8-sig"  # UTF-8, less any byte-order mark
PIECE_LENGTH = 2**16  # characters


def file_format(path: Path) -> str:
    """The suffix that says what a file holds, such as `.csv` for `a.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path) -> IO[str]:
    is_compressed = path.suffix.lower() == ".gz"
    return gzip.open(path, "rt", encoding=ENCODING) if is_compressed else path.open(encoding=ENCODING)


def text_pieces(path: Path) -> Iterator[str]:
    """A file's text with every line ended by a plain newline.

    The `text` loader of `datasets` would hold a whole line or the whole file in memory.
    """
    last, is_empty = "", True
    with open_text(path) as file:
        while piece := file.read(PIECE_LENGTH):
            if not last and 4 * piece.count("\0") > len(piece):  # UTF-16 without a mark is valid UTF-8
                raise ValueError("it is not UTF-8 text, but full of zero bytes. Save it as UTF-8.")
            last, is_empty = piece[-1], is_empty and piece.isspace()
            yield piece
    if is_empty:
        raise ValueError("it is empty.")
    if last != "\n":
        yield "\n"


def python_source() -> dict[str, np.ndarray]:
    """The bytes of the running Python's top-level standard library modules, in the order of their names.

    The last 15% are held out: a third of them to choose settings on, and the rest to test.
    """
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    # sitecustomize is the installation's, not the library's.
    source = np.frombuffer(b"".join(x.read_bytes() for x in modules if x.stem != "sitecustomize"), np.uint8)
    parts = np.split(source, [int(0.85 * len(source)), int(0.9 * len(source))])
    return dict(zip(("train", "validation", "test"), parts, strict=True))
