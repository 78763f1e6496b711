"""The rows of CSV and TSV files, as spreadsheets and people write them."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.columns import holds_words, is_text_name, plain_name
from tricore_hf.data.corpus.files import file_format, open_text

_HEAD = 40  # lines that are searched for the header
_NO_HEADER = (
    "it has no header that is known: line {} may be a row of data. Add a line of column names, such as id,text. Or "
    "name the column with --text_column: by its name if that line is a header, and else by its place, as in column2."
)
_MEND_QUOTES = 'A cell with a quote in it must be quoted, with that quote doubled: "12"" pipe".'


@dataclass(frozen=True)
class _Line:
    """A line near the top of the file, read as if it were the header."""

    index: int
    separator: str
    cells: list[str]
    rows: list[list[str]]  # those below it
    is_set_apart: bool  # by a blank line

    @property
    def filled(self) -> int:
        return sum(bool(x.strip()) for x in self.cells)

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator."""
        return len(self.cells) > 1 and all(x.startswith(" ") for x in self.cells[1:])

    def is_title_of(self, header: "_Line") -> bool:
        is_prose = self.is_spaced and len(header.cells) > 1 and not header.is_spaced  # its commas are punctuation
        return self.is_set_apart or self.filled < header.filled or self.cells[0].startswith("#") or is_prose

    def holds_names(self) -> bool:
        """Whether its cells read as names, and differ in kind from those below them."""
        names = [x.strip() for x in self.cells]
        if any(x and (not holds_words(x) or len(x.split()) > 4 or x[-1] in ".!") for x in names):
            return False
        for name, column in zip(names, zip(*(x for x in self.rows if len(x) == len(names)), strict=True), strict=False):
            cells = [x.strip() for x in column if x.strip()]
            is_shorter = " " not in name and 2 * sum(" " in x for x in cells) > len(cells)
            if name and (is_text_name(name) or is_shorter or (cells and not any(map(holds_words, cells)))):
                return True
        return not self.rows

    def heads_a_table(self) -> bool:
        fitting = sum(len(x) == len(self.cells) for x in self.rows)
        return len(self.cells) > 1 and any(self.cells[1:]) and 2 * fitting > len(self.rows)


def _top_lines(head: list[str], separators: str, start: int) -> list[_Line]:
    lines = []
    for index in range(start, len(head)):
        unquoted = re.sub('"[^"]*"', "", head[index])
        separator = "\t" if separators[0] == "\t" and "\t" in unquoted else max(separators, key=unquoted.count)
        cells, *below = csv.reader(head[index:], delimiter=separator)
        if "".join(cells).strip():
            rows = [x for x in below if "".join(x).strip()]
            lines.append(_Line(index, separator, cells, rows, bool(rows) and rows[0] is not below[0]))
    return lines


def _header(lines: list[_Line], columns: Collection[str]) -> _Line | None:
    """The first line that names one of the columns, or else that reads as names, with only titles above it."""
    wanted = set(map(plain_name, columns or ["text"]))
    below_titles = [x for place, x in enumerate(lines) if all(above.is_title_of(x) for above in lines[:place])]
    # With one column, a title is as wide as the header.
    is_narrow = all(len(x.cells) == 1 for x in lines[:3]) and not is_text_name(lines[0].cells[0])
    for line in below_titles + lines[1:3] * is_narrow:
        if wanted & set(map(plain_name, line.cells)):
            return line
    if any(re.fullmatch(r"column\d+", x) for x in wanted):
        return None
    tables = [x for x in below_titles if x.heads_a_table() and not x.cells[0].startswith("#")]
    unspaced = (x for x in tables if not any(cell.startswith(" ") for cell in x.cells))
    line = next((x for x in unspaced if x is lines[0] or x.holds_names()), lines[0])
    if not line.holds_names():
        raise ValueError(_NO_HEADER.format(line.index + 1))
    return line


def _is_validly_quoted(path: Path, encoding: str | None, start: int) -> bool:
    with open_text(path, encoding) as file, suppress(csv.Error):
        deque(csv.reader(islice(file, start, None), delimiter="\t", strict=True), maxlen=0)
        return True
    return False


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell.strip())


def _swallows_rows(cells: list[str], separator: str, usual: list[set[str]]) -> bool:
    """Whether two stray quotes have made one valid cell of several rows, whose ids or labels show on every line."""
    lines = [x.split(separator) for x in separator.join(cells).split("\n")]
    if any(len(x) < len(cells) for x in lines):
        return False
    quoted = next(place for place, x in enumerate(cells) if "\n" in x)
    for place, shapes in enumerate(usual[: len(cells)]):
        found = {_shape(x[place if place < quoted else place - len(cells)]) for x in lines}
        if place != quoted and "" not in found and found <= shapes | {_shape(cells[place])}:
            return True
    return False


def _records(lines: Iterator[str], start: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(islice(lines, start, None), strict=True, **dialect), start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        cause = (
            "is never closed" if "end of data" in str(error) else f"ends in mid-cell on line {start + reader.line_num}"
        )
        raise ValueError(f"a quote that opens on line {line} {cause}. {_MEND_QUOTES}") from error


def _column_names(cells: list[str], columns: Collection[str]) -> list[str]:
    names = [x.strip() or f"column{place}" for place, x in enumerate(cells, 1)]
    for place, name in enumerate(names):
        if name in names[:place]:
            if plain_name(name) in map(plain_name, columns or ["text"]):
                raise ValueError(f"two of its columns are named {name!r}. Rename one.")
            names[place] = f"column{place + 1}"
    return names


def csv_rows(
    path: Path, account: Account, columns: Collection[str], encoding: str | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row below the header, with its cells as written. Without a header, they are column1, column2 and so on."""
    csv.field_size_limit(2**31 - 1)
    with open_text(path, encoding) as file:
        head = list(islice(file, _HEAD))
    if head and head[0].startswith("```"):
        raise ValueError("line 1 is a Markdown code fence. Remove it, and the one at the end.")
    is_tsv = file_format(path) == ".tsv"
    declared = re.fullmatch(r'"?sep=(.)"?[,;\s]*', head[0], re.IGNORECASE) if head else None  # Excel's first line
    lines = _top_lines(head, declared[1] if declared else "\t,;" if is_tsv else ",;\t|", int(bool(declared)))
    if not lines:
        return
    header = _header(lines, columns)
    first = header or lines[0]
    separator, names = first.separator, _column_names(header.cells if header else [""] * len(first.cells), columns)
    is_spaced = header is not None and header.is_spaced
    # Spreadsheets quote cells. Plain TSV does not, and its quotes, as in `"Hi" she said`, are text.
    is_plain = is_tsv and separator == "\t" and not _is_validly_quoted(path, encoding, first.index)
    quoting = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    dialect = {"delimiter": separator, "skipinitialspace": is_spaced, "quoting": quoting}
    usual = [{_shape(x[place]) for x in first.rows if len(x) == len(names)} for place in range(len(names))]
    for _ in range(first.index):
        account.skip_row("above the header")
    with open_text(path, encoding) as file:
        records = _records(file, first.index, dialect)
        written = next(records)[1] if header else None
        if is_spaced and written:
            names = _column_names(written, columns)
        for line, cells in records:
            joined = "".join(cells)
            if len(cells) > len(names) and (len(names) == 1 or "".join(cells[len(names) :])) and joined.strip():
                found = f"line {line} has {len(cells)} cells, and line {first.index + 1} has {len(names)}"
                raise ValueError(f"{found}. Put quotes around a cell that holds {separator!r}.")
            if "\n" in joined and _swallows_rows(cells, separator, usual):
                raise ValueError(f"a quote that opens on line {line} takes in the rows below it. {_MEND_QUOTES}")
            if not joined.strip():
                account.skip_row("blank")
            elif written and len(names) > 1 and cells[1:] == written[1:] and cells[0].lstrip("\ufeff") == written[0]:
                account.skip_row("the header again")
            else:
                yield line, dict(zip(names, cells, strict=False))
