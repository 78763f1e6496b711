"""Whole rows of a table in any format, each with its place in the file."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.csv_rows import csv_rows
from tricore_hf.data.corpus.files import file_format, open_bytes, open_text
from tricore_hf.data.corpus.json_rows import json_rows

ROWS_PER_READ = 256


class Row(NamedTuple):
    number: int  # from 1
    cells: dict[str, Any]
    unit: str = "line"  # or "row", in a format without lines

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"


def arrow_rows(batches: Iterable[Any]) -> Iterator[Row]:
    rows = (cells for batch in batches for cells in batch.to_pylist())
    return (Row(number, cells, "row") for number, cells in enumerate(rows, 1))


def table_rows(
    path: Path, account: Account, columns: Collection[str] = (), encoding: str | None = None
) -> Iterator[Row]:
    """A file's rows. Errors name the line, and `files.naming_errors` adds the file.

    Args:
        path: A JSON, JSON Lines, CSV, TSV, Parquet or Arrow file. Any other gives its lines, in the column `text`.
        account: Where to count the lines that are no rows, such as a title.
        columns: Names by which to recognise the header of a CSV or TSV file. By default `text`.
        encoding: By default UTF-8.
    """
    suffix = file_format(path)
    if suffix in (".csv", ".tsv"):
        yield from (Row(line, cells) for line, cells in csv_rows(path, account, columns, encoding))
    elif suffix in (".parquet", ".arrow"):
        from pyarrow import ipc, parquet

        with open_bytes(path) as file:
            is_arrow = suffix == ".arrow"
            yield from arrow_rows(
                ipc.open_stream(file)
                if is_arrow
                else parquet.ParquetFile(file, pre_buffer=False).iter_batches(ROWS_PER_READ)
            )
    else:
        with open_text(path, encoding) as text:
            if suffix in (".json", ".jsonl", ".ndjson"):
                yield from (Row(line, cells) for line, cells in json_rows(text))
            else:
                yield from (Row(number, {"text": x.removesuffix("\n")}) for number, x in enumerate(text, 1))
