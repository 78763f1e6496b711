"""One file: what its name says that it holds, and its text."""

import codecs
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tricore_hf.data.corpus.options import encoding_name

Document = Iterable[str]  # in pieces, so that it need not fit in memory
PIECE_LENGTH = 2**16  # characters
TEXT_FORMATS = (".txt", ".md")
TABLE_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
DATA_FORMATS = TEXT_FORMATS + TABLE_FORMATS
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_OTHER_KINDS = {
    suffix: kind
    for suffixes, kind in {
        ".xlsx .xlsm .xlsb .xls .ods .numbers": "a spreadsheet. Save it as CSV.",
        ".docx .doc .odt .rtf .pages": "a word processor's document. Save it as plain text.",
        ".pptx .ppt .odp": "a presentation. Save its text as plain text.",
        ".pdf": "a PDF document. Extract its text first, as pdftotext does.",
        ".epub .mobi .azw3": "an e-book. Convert it to plain text.",
        ".tar .tgz .tbz2 .txz .zip .7z .rar": "an archive. Unpack it, and name the folder.",
        ".lz4 .br .lzma .z": f"compressed in a way other than {', '.join(COMPRESSIONS)}. Unpack it first.",
        ".sqlite .sqlite3 .db .duckdb": "a database. Export its table as CSV or JSON Lines.",
        ".pkl .pickle .npy .npz .pt .h5 .feather .orc .avro": "binary data. Export its text as JSON Lines or Parquet.",
        ".png .jpg .jpeg .gif .webp .tif .tiff .bmp": "an image, and only text can be read.",
    }.items()
    for suffix in suffixes.split()
}
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --text_encoding, such as cp1252 or utf-16."


def uncompressed_name(name: str) -> str:
    """`a.csv` for `a.csv.gz`."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in COMPRESSIONS else name


def file_format(path: Path) -> str:
    """The suffix that says what a file holds, such as `.csv` for `a.CSV.gz`."""
    return os.path.splitext(uncompressed_name(path.name))[1].lower()


@contextmanager
def naming_errors(name: str | Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading into one line that names the file."""
    try:
        yield
    except UnicodeDecodeError as error:
        found = f"it is not {error.encoding.upper()} text ({error.reason})"
        raise ValueError(f"Cannot read {name}: {found}. {_NAME_THE_ENCODING}") from error
    except Exception as error:  # the decompressors, Arrow and the Hub's client each have their own kinds
        raise ValueError(f"Cannot read {name}: {' '.join(str(error).split())}") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    from fsspec.core import OpenFile  # `fsspec.open` would take `::` and `*` in the name for its own syntax
    from fsspec.implementations.local import LocalFileSystem

    if kind := _OTHER_KINDS.get(file_format(path)):
        raise ValueError(f"it is {kind}")
    with OpenFile(LocalFileSystem(), str(path.absolute()), compression=COMPRESSIONS.get(path.suffix.lower())) as file:
        yield file


def _check_start(start: bytes, encoding: str) -> None:
    """Refuse the two mistakes that a decoder does not notice."""
    if 4 * codecs.getincrementaldecoder(encoding)().decode(start).count("\0") > len(start):
        raise ValueError(f"it is not {encoding.upper()} text, but full of zero bytes. {_NAME_THE_ENCODING}")
    if not encoding.startswith("utf") and not start.isascii():
        with suppress(UnicodeDecodeError):
            if not codecs.getincrementaldecoder("utf-8")().decode(start).isascii():
                raise ValueError(f"it is UTF-8, which --text_encoding {encoding} would garble. Use one encoding.")


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """A file's text, less any byte-order mark, with plain newlines."""
    encoding = encoding_name(encoding)
    with open_bytes(path) as file:
        _check_start(file.read(PIECE_LENGTH), encoding)
        file.seek(0)
        text = io.TextIOWrapper(file, encoding)
        if text.read(1) != "\ufeff":
            text.seek(0)
        yield text


def text_pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """A file's text, ended by a newline, in pieces so that no line need fit in memory. A blank file gives none."""
    waiting, last = [], ""
    with naming_errors(path), open_text(path, encoding) as file:
        while piece := file.read(PIECE_LENGTH):
            waiting.append(piece)
            if last or not piece.isspace():
                yield from waiting
                waiting, last = [], piece[-1]
    if last not in ("", "\n"):
        yield "\n"


def in_pieces(text: str) -> Iterator[str]:
    return (text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH))


def plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
