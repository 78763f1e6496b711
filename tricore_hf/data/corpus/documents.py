"""A user's data, wherever it lies, as a stream of documents."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from tricore_hf.data.corpus import cache
from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.copies import Copies
from tricore_hf.data.corpus.files import TABLE_FORMATS, Document, file_format, naming_errors, open_bytes, text_pieces
from tricore_hf.data.corpus.folders import Listing, choose_split, is_divided, list_folder, splits_in, visible_files
from tricore_hf.data.corpus.hub_dataset import dataset_rows, declares_configs, hub_revision
from tricore_hf.data.corpus.locations import absolute, is_hub_name
from tricore_hf.data.corpus.row_texts import is_metadata, row_documents
from tricore_hf.data.corpus.rows import Row, table_rows

_HASHED_BYTES = 2**31  # files past this many bytes are recognised by their sizes and times, so that a start stays quick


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
    def _first_stamps(self) -> list[tuple[int, int, int]]:
        return self.stamps()

    @cached_property
    def digest(self) -> str:
        """Of everything that decides the documents, and not of where they lie."""
        contents: list[object] = []
        budget = _HASHED_BYTES
        for path, stamp in zip(self.paths, self._first_stamps, strict=True):
            if (budget := budget - stamp[0]) < 0:
                contents.append(stamp)
                continue
            with naming_errors(path), path.open("rb") as file:
                contents.append([hashlib.file_digest(file, "sha256").hexdigest(), file_format(path)])
        split = self.split if self.listing else self.split or self.default_split
        names = [str(x.relative_to(Path(self.location).expanduser())) for x in self.paths if self.is_folder]
        settings = [self.column, self.config, split, self.encoding, self.revision, self.include is None]
        return hashlib.sha256(json.dumps([contents, names, settings]).encode()).hexdigest()

    def place_in(self, account: Account) -> None:
        """Add what can change while the text stays the same: where it lies, and the files that lie beside it."""
        account.location, account.hub_id = self.location, self.location if self.revision else None
        if self.listing is not None:
            account.split = self.listing.split
            for why, name in self.listing.skipped:
                account.skip_file(why, name)

    def cached(self, kind: str, key: Any, make: Callable[[Callable[[bytes], None]], cache.Details]) -> cache.Entry:
        """What `make` writes, from the cache if any process has made it of the same data and the same key."""
        return cache.cached(kind, [self.digest, *key], make, is_current=lambda: self.stamps() == self._first_stamps)

    def tables(self, account: Account, columns: Collection[str]) -> Iterator[tuple[str | Path, str, Iterator[Row]]]:
        """Each table's location, its name if it is one in a folder, and its rows. `columns` tell a CSV header."""
        if self.listing is None:
            yield self.location, "", self._repository_rows(account)
            return
        for name in self.listing.files:
            path = self.listing.root / name
            if file_format(path) in TABLE_FORMATS:
                yield path, name * self.is_folder, table_rows(path, account, columns, self.encoding)
            elif self.is_folder:
                account.skip_file("not a table", name)
            else:
                with naming_errors(path), open_bytes(path):  # which knows what to do with a spreadsheet
                    raise ValueError(f"it is not a table. Its name must end in one of {', '.join(TABLE_FORMATS)}.")

    def documents(self, account: Account | None = None) -> Iterator[Document]:
        """What is skipped on the way is counted in the account, which `place_in` completes."""
        account = account or Account()
        if self.listing is None:
            documents = row_documents(self.location, self._repository_rows(account), self.column, account)
        else:
            documents = self._local_documents(self.listing, account)
        if (first := next(documents, None)) is None:
            what = f"its column {account.columns[0]!r}" if account.columns else "it"
            raise ValueError(f"Cannot read {self.location}: {what} is empty.")
        yield first
        yield from documents

    def _repository_rows(self, account: Account) -> Iterator[Row]:
        if self.include or self.encoding:
            raise ValueError(f"--text_include and --text_encoding are for files, and {self.location} is a dataset.")
        account.revision, account.split = self.revision, self.split or self.default_split
        return dataset_rows(absolute(self.location), self.config, account)

    def _file_documents(self, path: Path, account: Account) -> Iterator[Document]:
        if file_format(path) in TABLE_FORMATS or (self.split and file_format(path) == ".txt"):  # as `load_dataset` does
            rows = table_rows(path, account, [self.column] if self.column else [], self.encoding)
            yield from row_documents(path, rows, self.column, account)
        elif first := next(pieces := text_pieces(path, self.encoding), ""):
            yield chain([first], pieces)

    def _local_documents(self, listing: Listing, account: Account) -> Iterator[Document]:
        copies, metadata = Copies(lambda path: self._file_documents(path, Account())), []
        for name in listing.files:
            path = listing.root / name
            may_be_metadata = self.is_folder and not self.include and path.suffix.lower() == ".json"
            if may_be_metadata and is_metadata(path, self.column, self.encoding):
                account.skip_file("metadata", name)
                metadata.append(name)
            elif len(listing.files) > 1 and copies.has_seen(path):
                account.skip_file("a copy of an earlier file", name)
            elif (first := next(documents := self._file_documents(path, account), None)) is None:
                account.skip_file("empty", name)
            else:
                account.files += 1
                yield first
                yield from documents
        if len(metadata) > 4 * account.files:  # they are probably the data, one document to a file
            found = f"{listing.root} holds mostly JSON files that have no {self.column or 'text'!r}, as {metadata[0]}"
            raise ValueError(f"{found}. Name their text with --text_column, or choose other files with --text_include.")
