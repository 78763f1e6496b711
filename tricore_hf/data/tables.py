"""The rows of tables and of datasets, streamed through `datasets`, and the text in them."""

import csv
import json
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from huggingface_hub import dataset_info

from tricore_hf.data.text import ENCODING, file_format, open_text

Row = dict[str, Any]
_ROWS_PER_READ = 256
_ONE_A_LINE = "The file must be JSON Lines, with one object on each line."
_NUMBER_OR_BLANK = re.compile(r"[-+.,\d\s]*")


def _rows(dataset: Any) -> Iterator[Row]:
    for table in dataset.with_format("arrow").iter(_ROWS_PER_READ):  # as Arrow, images and sound are not decoded
        yield from table.to_pylist()


def _file_rows(path: Path, loader: str, **settings: Any) -> Iterator[Row]:
    """`load_dataset` would take the path for a pattern, and go online to count a download."""
    from datasets.data_files import DataFilesDict, DataFilesList
    from datasets.load import import_main_class

    files = DataFilesDict(train=DataFilesList([str(path.absolute())], origin_metadata=[()]))
    builder_class = import_main_class(f"datasets.packaged_modules.{loader}.{loader}")
    with tempfile.TemporaryDirectory() as cache:  # streaming leaves only a lock file there
        builder = builder_class(data_files=files, cache_dir=cache, **settings)
    return _rows(builder.as_streaming_dataset("train"))


def _jsonl_rows(path: Path) -> Iterator[Row]:
    """The `json` loader holds every line to the fields and types of the first ones, so lines are parsed singly."""
    for number, line in enumerate(_file_rows(path, "text", chunksize=2**20), 1):
        try:
            row = json.loads(line["text"].removeprefix("\ufeff").strip() or "{}")
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number} is not a JSON object: {error.msg} (column {error.colno}). {_ONE_A_LINE}"
            ) from error
        if not isinstance(row, dict):
            raise ValueError(f"line {number} is not a JSON object. {_ONE_A_LINE}")
        yield row


def _is_quoted_tsv(path: Path) -> bool:
    """Spreadsheets quote cells. Plain TSV does not, and its quotes, as in `"Hi" she said`, are text."""
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        try:
            deque(csv.reader(file, delimiter="\t", strict=True), maxlen=0)
        except csv.Error:
            return False
    return True


def _csv_rows(path: Path) -> Iterator[Row]:
    from datasets import Features, Value

    with open_text(path) as file:
        header = next((line for line in file if line.strip()), "")
    if not header:
        return
    is_tsv = file_format(path) == ".tsv"
    separator = "\t" if is_tsv else max(",;\t|", key=re.sub('"[^"]*"', "", header).count)
    quoting = csv.QUOTE_NONE if is_tsv and not _is_quoted_tsv(path) else csv.QUOTE_MINIMAL
    places = [str(place) for place, _ in enumerate(next(csv.reader([header], delimiter=separator)))]
    as_written = {"features": Features(dict.fromkeys(places, Value("string"))), "na_filter": False, "quoting": quoting}
    # The header is read as a row: otherwise pandas takes the surplus cells of longer rows for an index.
    rows = _file_rows(path, "csv", sep=separator, header=None, names=places, encoding=ENCODING, **as_written)
    names = [name.strip() for name in next(rows).values()]
    for row in rows:
        yield dict(zip(names, row.values(), strict=True))


def _parquet_rows(path: Path) -> Iterator[Row]:
    yield from _file_rows(path, "parquet", batch_size=_ROWS_PER_READ)


TABLE_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".jsonl": _jsonl_rows,
    ".ndjson": _jsonl_rows,
    ".json": _jsonl_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _parquet_rows,
}


def dataset_rows(repository: str | Path, config: str | None, split: str) -> Iterator[Row]:
    """The rows of a dataset that is named on the Hub, or lies at a path."""
    if isinstance(repository, Path):
        repository = repository.absolute()  # a bare `text` or `json` would name a loader
    else:
        try:
            dataset_info(repository, timeout=10)  # one try, where `load_dataset` makes many
        except Exception as error:
            raise ValueError(f"there is no such file or folder, and the Hub gave no such dataset: {error}") from error
    from datasets import load_dataset

    yield from _rows(load_dataset(str(repository), config, split=split, streaming=True))


def _text_column(rows: list[Row], wanted: str | None) -> str:
    columns = list(dict.fromkeys(chain.from_iterable(rows)))
    if (wanted or "text") in columns:
        return wanted or "text"
    # Every CSV cell is a string, so it is the values that tell text from numbers.
    textual = {k for row in rows for k, x in row.items() if isinstance(x, str) and not _NUMBER_OR_BLANK.fullmatch(x)}
    if wanted is None and len(textual) == 1:
        return textual.pop()
    raise ValueError(f"it has no column {wanted or 'text'!r}. Choose one of {columns} with --text_column.")


def row_texts(rows: Iterator[Row], column: str | None) -> Iterator[str]:
    """Each row's text, with plain newlines. Null and blank rows are left out."""
    rows = filter(None, rows)
    first_rows = list(islice(rows, _ROWS_PER_READ))
    if not first_rows:
        raise ValueError("it is empty.")
    column, is_empty = _text_column(first_rows, column), True
    for number, row in enumerate(chain(first_rows, rows), 1):
        text = row.get(column)
        if not isinstance(text, str | None):
            raise ValueError(f"row {number} of the column {column!r} is not text: {text!r:.60}")
        if text and not text.isspace():
            text.encode()  # JSON can spell half a character, which must fail here, where the file is known
            is_empty = False
            yield text.replace("\r\n", "\n").replace("\r", "\n")
    if is_empty:
        raise ValueError(f"its column {column!r} is empty.")
