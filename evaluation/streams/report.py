"""The page of the costs of streams."""

from pathlib import Path

from evaluation.pages import write_page
from evaluation.records import read_rows


def write(records: Path, page: Path) -> None:
    if rows := read_rows(records / "streams.jsonl"):
        write_page(page, rows, of=lambda part: [row for row in rows if row["part"] == part])
