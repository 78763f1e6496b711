"""The rows of JSON Lines and of JSON arrays, as a stream."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from tricore_hf.data.corpus.files import PIECE_LENGTH

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # files that were joined have byte-order marks inside
_LONGEST_LITERAL = len(r"\ud83d\ude00")


def _values(file: IO[str]) -> Iterator[tuple[int, Any, bool]]:
    """Each value's line, the value, and whether it is an item of an array that spans the file.

    The `json` module reads no stream, so it is given a buffer that grows until it holds a whole value.
    """
    decode = json.JSONDecoder().raw_decode
    text, place, counted, line, is_first, in_array, was_array = "", 0, 0, 1, True, False, False
    while True:
        place = _BETWEEN_VALUES.match(text, place).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, place), place
        if place == len(text):
            text, place, counted = file.read(PIECE_LENGTH), 0, 0
            if text:
                continue
            if in_array:
                raise ValueError(f"its array is never closed, so the file may have been cut short at line {line}.")
            return
        if (is_first and text[place] == "[") or (in_array and text[place] == "]"):
            place, is_first, in_array, was_array = place + 1, False, is_first, in_array
            continue
        if was_array:
            raise ValueError(f"line {line} follows a whole JSON array. Put one object on each line, or in one array.")
        try:
            value, place = decode(text, place)
        except json.JSONDecodeError as error:
            may_go_on = error.msg.startswith("Unterminated") or error.pos + _LONGEST_LITERAL >= len(text)
            if may_go_on and (more := file.read(max(PIECE_LENGTH, len(text) - place))):
                text, place, counted = text[place:] + more, 0, 0
                continue
            found = line + text.count("\n", place, error.pos)
            cause = error.msg.removesuffix(" at") + (f" on line {found}" if found > line else "")
            raise ValueError(f"line {line} is not a JSON object ({cause}). Mend or remove it.") from error
        is_first = False
        yield line, value, in_array


def _row(line: int, value: Any) -> dict[str, Any]:
    if isinstance(value, str | None):
        return {"text": value}
    if not isinstance(value, dict):
        raise ValueError(f"line {line} is not a JSON object, but {json.dumps(value):.40}. Mend or remove it.")
    return value


def json_rows(file: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Objects that follow each other, or the items of one array, which may stand under a key such as `data`."""
    values = _values(file)
    if (first := next(values, None)) is None:
        return
    line, value, in_array = first
    second = next(values, None)
    if second is None and not in_array and isinstance(value, dict) and "text" not in value:
        lists = [name for name, x in value.items() if isinstance(x, list)]
        if len(lists) == 1 and lists[0].lower() in ("data", "rows", "records", "items", "results", "documents"):
            yield from ((line, _row(line, x)) for x in value[lists[0]])
            return
    yield line, _row(line, value)
    if second is not None:
        yield second[0], _row(*second[:2])
        for line, value, _ in values:
            yield line, _row(line, value)
