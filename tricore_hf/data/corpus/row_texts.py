"""The text in a table's rows."""

import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.columns import holds_words, plain_name, text_column
from tricore_hf.data.corpus.files import PIECE_LENGTH, Document, in_pieces, naming_errors, open_text, plain_newlines
from tricore_hf.data.corpus.rows import ROWS_PER_READ, Row, table_rows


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


def row_documents(name: str | Path, rows: Iterator[Row], wanted: str | None, account: Account) -> Iterator[Document]:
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
            yield list(in_pieces(plain_newlines(text)))


def is_metadata(path: Path, column: str | None, encoding: str | None) -> bool:
    """Whether a JSON file lacks the text column, and is one object or holds only single words, such as labels."""
    with naming_errors(path), open_text(path, encoding) as file:
        lists_strings = re.match(r'\s*\[\s*"', file.read(PIECE_LENGTH)) is not None
        rows = [x.cells for x in islice(table_rows(path, Account(), encoding=encoding), ROWS_PER_READ)]
    if not lists_strings and plain_name(column or "text") in {plain_name(name) for row in rows for name in row}:
        return False
    cells = [x for row in rows for x in row.values()]
    has_phrases = any(holds_words(x) and (" " in x or not x.isascii()) for x in cells)
    is_one_object = len(rows) == 1 and not lists_strings
    return is_one_object or not (has_phrases or any(isinstance(x, list | dict) for x in cells))
