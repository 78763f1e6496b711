"""A user's data, wherever it lies, as a stream of documents."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.columns import holds_words, plain_name, text_column
from tricore_hf.data.corpus.files import PIECE_LENGTH, TABLE_FORMATS, file_format, naming_errors, text_pieces
from tricore_hf.data.corpus.folders import Listing, choose_split, is_divided, list_folder, splits_in, visible_files
from tricore_hf.data.corpus.hub_dataset import dataset_rows, declares_configs, hub_revision
from tricore_hf.data.corpus.locations import absolute, is_hub_name
from tricore_hf.data.corpus.rows import ROWS_PER_READ, Row, table_rows

Document = Iterable[str]  # in pieces, so that it need not fit in memory
_HASHED_BYTES = 2**31  # files past this many bytes are recognised by their sizes and times, so that a start stays quick


def _row_text(row: Row, column: str) -> str:
    """A writer may leave out a null cell, but a row with other text in it has probably renamed the column."""
    text = row.cells.get(column)
    if isinstance(text, str):
        return text
    if column not in row.cells and any(holds_words(x) or isinstance(x, list | dict) for x in row.cells.values()):
        raise ValueError(f"{row.place} has no {column!r}, only {list(row.cells)}. Give every row that column.")
    if text is None or (isinstance(text, float) and math.isnan(text)):
        return ""
    raise ValueError(f"{row.place} of the column {column!r} is not text: {text!r:.60}. Mend it, or see --text_column.")


def _row_documents(name: str | Path, rows: Iterator[Row], wanted: str | None, account: Account) -> Iterator[Document]:
    with naming_errors(name):
        first_rows = list(islice(rows, ROWS_PER_READ))
        if not any(x.cells for x in first_rows):
            return
        column = text_column([x.cells for x in first_rows], wanted)
        if column not in account.columns:
            account.columns.append(column)
        for row in chain(first_rows, rows):
            text = _row_text(row, column)
            if not text or text.isspace():
                account.skip_row("blank")
                continue
            try:
                text.isascii() or text.encode()
            except UnicodeEncodeError as error:  # JSON can spell half a character
                raise ValueError(f"{row.place} holds half a character ({error.reason}). Mend or remove it.") from error
            text = text.replace("\r\n", "\n").replace("\r", "\n")
            yield [text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH)]


def _digest(documents: Iterable[Document]) -> bytes:
    digest = hashlib.sha256()
    for document in documents:
        for piece in document:
            digest.update(piece.encode())
        digest.update(b"\xff")
    return digest.digest()


@dataclass(frozen=True)
class Corpus:
    """A file, a folder or a Hub dataset. `default_split` is read where it has splits and none is named."""

    location: str
    column: str | None = None
    config: str | None = None
    split: str | None = None
    include: str | None = None
    encoding: str | None = None
    default_split: str = "train"

    @cached_property
    def listing(self) -> Listing | None:
        """The files that are read here, or None for a repository that `datasets` reads."""
        if not self.location:  # as from an unset shell variable, which must not mean the working directory
            raise ValueError("The name of the text is empty.")
        path = Path(self.location).expanduser()
        if is_hub_name(self.location):
            return None
        if not path.exists():
            raise FileNotFoundError(f"No such file or folder: {self.location}. A Hub dataset is named as owner/name.")
        if path.is_dir():
            if self.config or (self.include is None and declares_configs(path)):
                return None
            listing = list_folder(path, self.include)
            is_dataset = self.split or is_divided(listing)
            return choose_split(listing, self.split or self.default_split) if is_dataset else listing
        if not path.is_file():
            raise ValueError(f"{path} is a pipe or a device, and text is read more than once. Save it to a file.")
        if self.config or self.split:
            raise ValueError(f"{path} is one file, and only a dataset has configs and splits.")
        return Listing(path.parent, [path.name])

    @property
    def is_folder(self) -> bool:
        return Path(self.location).expanduser().is_dir()

    def has_split(self, split: str) -> bool:
        """Whether it is a folder whose files are named after splits, this one among them."""
        if self.listing is None or self.listing.split is None:
            return False
        return split in splits_in(list_folder(self.listing.root, self.include))

    @cached_property
    def revision(self) -> str | None:
        with naming_errors(self.location):
            return hub_revision(self.location) if is_hub_name(self.location) else None

    @cached_property
    def paths(self) -> list[Path]:
        """The local files that the text depends on."""
        if self.listing is not None:
            return [self.listing.root / x for x in self.listing.files]
        folder = Path(self.location).expanduser()
        return [folder / x for x in visible_files(folder)] if self.is_folder else []

    def stamps(self) -> list[tuple[int, int, int]]:
        """Changes whenever a file does."""
        return [(x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in map(Path.stat, self.paths)]

    @cached_property
    def digest(self) -> str:
        """Of everything that decides the documents, and not of where they lie."""
        contents: list[object] = []
        budget = _HASHED_BYTES
        for path, stamp in zip(self.paths, self.stamps(), strict=True):
            if (budget := budget - stamp[0]) < 0:
                contents.append(stamp)
                continue
            with naming_errors(path), path.open("rb") as file:
                contents.append([hashlib.file_digest(file, "sha256").hexdigest(), file_format(path)])
        split = self.split if self.listing else self.split or self.default_split
        names = [str(x.relative_to(Path(self.location).expanduser())) for x in self.paths if self.is_folder]
        settings = [self.column, self.config, split, self.encoding, self.revision]
        return hashlib.sha256(json.dumps([contents, names, settings]).encode()).hexdigest()

    def documents(self, account: Account | None = None) -> Iterator[Document]:
        account = account or Account()
        account.location = self.location
        if self.listing is None:
            documents = self._repository_documents(account)
        else:
            documents = self._local_documents(self.listing, account)
        if (first := next(documents, None)) is None:
            what = f"its column {account.columns[0]!r}" if account.columns else "it"
            raise ValueError(f"Cannot read {self.location}: {what} is empty.")
        yield first
        yield from documents

    def _repository_documents(self, account: Account) -> Iterator[Document]:
        if self.include or self.encoding:
            raise ValueError(f"--text_include and --text_encoding are for files, and {self.location} is a dataset.")
        account.revision, account.split = self.revision, self.split or self.default_split
        account.hub_id = self.location if self.revision else None
        rows = dataset_rows(absolute(self.location), self.config, account)
        yield from _row_documents(self.location, rows, self.column, account)

    def _file_documents(self, path: Path, account: Account) -> Iterator[Document]:
        if file_format(path) in TABLE_FORMATS or (self.split and file_format(path) == ".txt"):  # as `load_dataset` does
            yield from _row_documents(path, self._rows(path, account), self.column, account)
        elif first := next(pieces := text_pieces(path, self.encoding), ""):
            yield chain([first], pieces)

    def _rows(self, path: Path, account: Account) -> Iterator[Row]:
        return table_rows(path, account, [self.column] if self.column else [], self.encoding)

    def _is_metadata(self, path: Path) -> bool:
        """Whether it is a JSON file without the text column that is one object, or holds only single words."""
        if not self.is_folder or self.include or path.suffix.lower() != ".json":
            return False
        with naming_errors(path):
            rows = [x.cells for x in islice(self._rows(path, Account()), ROWS_PER_READ)]
        if any(plain_name(name) == plain_name(self.column or "text") for row in rows for name in row):
            return False
        cells = [x for row in rows for x in row.values()]
        return len(rows) == 1 or not any(isinstance(x, list | dict) or (holds_words(x) and " " in x) for x in cells)

    def _local_documents(self, listing: Listing, account: Account) -> Iterator[Document]:
        account.split = listing.split
        for why, name in listing.skipped:
            account.skip_file(why, name)
        copies = _Copies(self)
        for name in listing.files:
            path = listing.root / name
            if self._is_metadata(path):
                account.skip_file("metadata", name)
            elif len(listing.files) > 1 and copies.has_seen(path):
                account.skip_file("a copy of an earlier file", name)
            elif (first := next(documents := self._file_documents(path, account), None)) is None:
                account.skip_file("empty", name)
            else:
                account.files += 1
                yield first
                yield from documents


class _Copies:
    """Finds files with the same text, however it is stored. Only those that start alike are read to their ends."""

    def __init__(self, corpus: Corpus) -> None:
        self.documents = lambda path: corpus._file_documents(path, Account())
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
