"""A user's data, wherever it lies, as a stream of documents."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tricore_hf.data.tables import TABLE_READERS, Row, dataset_rows, row_texts
from tricore_hf.data.text import PIECE_LENGTH, file_format, text_pieces

Document = Iterable[str]  # in pieces, so that it need not fit in memory
_FORMATS = (".txt", ".md", *TABLE_READERS)


def is_hub_name(location: str) -> bool:
    """Whether it reads as `owner/name`, and not as a path, not even a mistyped one."""
    path = Path(location)
    is_shaped_so = re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) is not None
    return is_shaped_so and not path.parent.is_dir() and file_format(path) not in _FORMATS and path.suffix != ".gz"


def absolute(location: str) -> str:
    """The name under which a file, a folder or a Hub repository is found from any working directory.

    Links are not followed: a link's name gives the format, and caches point it at a file without one.
    """
    return location if not location or is_hub_name(location) else os.path.abspath(os.path.expanduser(location))


def overlap(first: str, second: str) -> bool:
    """Whether one local file or folder is the other, or lies in it."""
    one, other = (Path(x).expanduser().resolve() for x in (first, second))
    return one.exists() and other.exists() and (one.is_relative_to(other) or other.is_relative_to(one))


@dataclass(frozen=True)
class Corpus:
    """A file, a folder or a Hub dataset. With a config or a split, a folder is read as a dataset repository."""

    location: str
    column: str | None = None
    config: str | None = None
    split: str | None = None

    def documents(self) -> Iterator[Document]:
        if not self.location:  # as from an unset shell variable, which must not mean the working directory
            raise ValueError("The name of the text is empty.")
        path, on_hub = Path(self.location).expanduser(), is_hub_name(self.location)
        if not (on_hub or path.exists()):
            raise FileNotFoundError(f"No such file or folder: {self.location}. A Hub dataset is named as owner/name.")
        if on_hub or self.config or self.split:
            if path.is_file():
                raise ValueError(f"{path} is one file, and only a dataset has configs and splits.")
            rows = dataset_rows(self.location if on_hub else path, self.config, self.split or "train")
            yield from self._row_documents(self.location, rows)
            return
        for file in _data_files(path) if path.is_dir() else [path]:
            if file.suffix.lower() in (".bz2", ".xz", ".zst", ".zip"):
                raise ValueError(f"Cannot read {file}: only gzip compression is supported. Unpack it first.")
            if reader := TABLE_READERS.get(file_format(file)):
                yield from self._row_documents(file, reader(file))
            else:
                yield _file_document(file)

    def _row_documents(self, name: str | Path, rows: Iterator[Row]) -> Iterator[Document]:
        with _naming_errors(name):
            for text in row_texts(rows, self.column):
                yield [text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH)]


def _file_document(path: Path) -> Document:
    with _naming_errors(path):
        yield from text_pieces(path)


@contextmanager
def _naming_errors(name: str | Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {name}: it is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except Exception as error:  # gzip, pandas, Arrow and the Hub's client each have their own kinds
        raise ValueError(f"Cannot read {name}: {str(error).strip()}") from error


def _visible_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            yield from _visible_files(path) if path.is_dir() else [path]


def _data_files(folder: Path) -> list[Path]:
    files: list[Path] = []
    others: list[Path] = []
    for path in _visible_files(folder):
        is_metadata = path.name == "README.md" or path.suffix == ".json"
        is_data = file_format(path) in _FORMATS and not is_metadata and path.stat().st_size > 0
        (files if is_data else others).append(path)
    if not files:
        raise ValueError(f"{folder} holds no data files, such as .txt, .jsonl, .csv or .parquet.")
    if others:
        logging.getLogger(__name__).warning(
            "Skipping %d file(s) that are empty or not data, such as %s.", len(others), others[0]
        )
    return files
