"""Which of a table's columns holds its text."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

_NUMBER_OR_DATE = re.compile(r"[-+.,:/%$€£\d\s]*|[-+]?[\d.,]+[eE][-+]?\d+|[-\d]+T[\d:.+-]+Z?")
_TEXT_NAMES = r"text|content|body|document|sentence|paragraph|message|comment|review|description|line|name|word|title"
_BOOKKEEPING = re.compile(r"(.*[\W_])?(id|uuid|guid|key|hash|index|url|path|file|filename|date|time|timestamp|label)")


def plain_name(name: str) -> str:
    return name.strip(' "\ufeff\xa0').casefold()


def holds_words(cell: Any) -> bool:
    """Every CSV cell is a string, so it is the value that tells text from a number."""
    return isinstance(cell, str) and not _NUMBER_OR_DATE.fullmatch(cell)


def is_text_name(name: str) -> bool:
    return re.fullmatch(rf"(\w+[\W_])?({_TEXT_NAMES})s?", plain_name(name)) is not None


def _is_bookkeeping(name: str) -> bool:
    return _BOOKKEEPING.fullmatch(plain_name(re.sub("(?<=[a-z])(?=[A-Z])", "_", name))) is not None  # userId too


def _is_mostly_numbers(cells: list[Any]) -> bool:
    filled = [x for x in cells if x not in (None, "")]
    return 2 * sum(map(holds_words, filled)) < len(filled)


def text_column(rows: Sequence[Mapping[str, Any]], wanted: str | None) -> str:
    """The wanted column or `text`, in any case. Failing those, a guess is made only where there is one candidate."""
    columns, name = list(dict.fromkeys(chain.from_iterable(rows))), wanted or "text"
    matches = [name] if name in columns else [x for x in columns if plain_name(x) == plain_name(name)]
    if len(matches) == 1:
        return matches[0]
    choice = f"Choose one of {columns} with --text_column."
    if wanted is None:
        if nested := [x for x in columns if any(isinstance(row.get(x), list | dict | bytes) for row in rows)]:
            found = f"it has no column 'text', and its text may be inside {' or '.join(map(repr, nested))}"
            raise ValueError(f"{found}. Copy the text into a column of strings, or c{choice[1:]}")
        textual = [x for x in columns if any(holds_words(row.get(x)) for row in rows)]
        candidates = [x for x in textual if not _is_bookkeeping(x)]
        if len(candidates) > 1:  # a stray `n/a` does not make a column of numbers text
            candidates = [x for x in candidates if not _is_mostly_numbers([row.get(x) for row in rows])]
        # A column such as `body` that is empty so far may hold the text further down.
        is_awaited = any(is_text_name(x) and all(row.get(x) in (None, "") for row in rows) for x in columns)
        if len(candidates) == 1 and (is_text_name(candidates[0]) or not is_awaited):
            return candidates[0]
    raise ValueError(f"it has no column {name!r}. {choice}")
