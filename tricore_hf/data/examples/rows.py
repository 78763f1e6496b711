"""Turns a table's rows into examples. Every row becomes one, is counted as skipped, or is refused by its place."""

import json
import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from tricore_hf.data.corpus.account import Account
from tricore_hf.data.corpus.columns import plain_name
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.files import naming_errors, plain_newlines
from tricore_hf.data.corpus.rows import Row
from tricore_hf.data.examples.options import Columns

_CONVERSATIONS = ("messages", "conversations")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}


class Turn(NamedTuple):
    text: str
    is_target: bool = False
    role: str | None = None  # in a conversation


class Example(NamedTuple):
    """Its first turn is never a target, and its last always is."""

    turns: list[Turn]
    place: str = ""

    @classmethod
    def of(cls, prompt: str, completion: str) -> "Example":
        return cls([Turn(prompt), Turn(completion, True)])

    @property
    def is_chat(self) -> bool:
        return self.turns[0].role is not None

    @property
    def completions(self) -> list[str]:
        return [x.text for x in self.turns if x.is_target]


class _Layout(NamedTuple):
    prompts: list[str]  # none for a column of messages
    target: str


def _layout(names: list[str], wanted: Columns) -> _Layout:
    def find(name: str) -> str | None:
        return name if name in names else next((x for x in names if plain_name(x) == plain_name(name)), None)

    def require(name: str, option: str) -> str:
        if (found := find(name)) is None:
            other = ", or a column of conversations with --messages_column" * (not any(wanted))
            both = "--prompt_column and --completion_column" if other else option
            raise ValueError(f"it has no column {name!r}. Choose from {names} with {both}{other}.")
        return found

    if wanted.messages is not None:
        return _Layout([], require(wanted.messages, "--messages_column"))
    conversation = next(filter(None, map(find, _CONVERSATIONS)), None)
    if conversation and not any(wanted) and not (find("prompt") and find("completion")):
        return _Layout([], conversation)
    prompt = wanted.prompt or "prompt"
    prompts = [require(x, "--prompt_column") for x in ([prompt] if find(prompt) else prompt.split(","))]
    layout = _Layout(prompts, require(wanted.completion or "completion", "--completion_column"))
    if layout.target in prompts:
        raise ValueError(f"the column {layout.target!r} would be both the prompt and the completion. Name two.")
    return layout


def _text(cell: Any, what: str) -> str:
    """A number is spelled as in JSON, so that a task reads the same from a CSV file."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, int | float):
        return json.dumps(cell)
    if not isinstance(cell, str):
        raise ValueError(f"has a {what} that is not text: {cell!r:.60}")
    try:
        cell.isascii() or cell.encode()
    except UnicodeEncodeError as error:  # JSON can spell half a character
        raise ValueError(f"holds half a character ({error.reason})") from error
    return plain_newlines(cell)


def _message(message: Any, may_be_target: bool) -> Turn:
    cells = {name: x for name, x in message.items() if x is not None} if isinstance(message, dict) else {}
    role, content = cells.get("role", cells.get("from")), cells.get("content", cells.get("value"))
    if not isinstance(role, str):
        raise ValueError(f"has a message without `role` and `content`, or `from` and `value`: {message!r:.60}")
    if cells.get("tool_calls"):
        raise ValueError("has a message with `tool_calls`, and only a message's text is learned")
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        content = "".join(x["text"] for x in content)
    role, text = _ROLES.get(role.lower(), role.lower()), _text(content, "message")
    return Turn(text, may_be_target and role == "assistant" and bool(text.strip()), role)


def _messages(cell: Any, may_be_target: bool = True) -> list[Turn]:
    if isinstance(cell, str) and cell.strip():  # as a CSV file holds them
        try:
            cell = json.loads(cell)
        except ValueError as error:
            raise ValueError(f"has messages that are not JSON: {cell!r:.60}") from error
    if cell and not isinstance(cell, list):
        raise ValueError(f"has messages that are not a list: {cell!r:.60}")
    return [_message(x, may_be_target) for x in cell] if isinstance(cell, list) else []


def _turns(cells: dict[str, Any], layout: _Layout) -> list[Turn]:
    prompts, target = [cells.get(x) for x in layout.prompts], cells.get(layout.target)
    if not layout.prompts:
        return _messages(target)
    if any(isinstance(x, list) for x in prompts) and isinstance(target, list):  # trl's conversational form
        return [turn for x in prompts for turn in _messages(x, False)] + _messages(target)
    completion = _text(target, "completion")
    prompt = "\n".join(filter(None, (_text(x, "prompt") for x in prompts)))
    return [Turn(prompt), Turn(completion, bool(completion.strip()))]


def _example(row: Row, layout: _Layout, known: list[str], account: Account) -> list[Turn] | None:
    """A writer may leave out a null cell, but a row with a new column in its place has probably renamed it."""
    missing = [x for x in (*layout.prompts, layout.target) if x not in row.cells]
    if missing and any(x not in known and value is not None for x, value in row.cells.items()):
        raise ValueError(f"{row.place} has no {missing[0]!r}, only {list(row.cells)}. Give every row that column.")
    try:
        turns = _turns(row.cells, layout)
    except ValueError as error:
        raise ValueError(f"{row.place} {error}. Mend or remove it.") from error
    if turns:  # nothing comes before an opening greeting, so nothing can predict it
        turns[0] = turns[0]._replace(is_target=False)
    while turns and not turns[-1].is_target:
        turns.pop()
    if turns and any(x.text.strip() for x in turns[:-1]):
        return turns
    account.skip_row("no prompt" if turns else "no completion")
    return None


def read_examples(corpus: Corpus, wanted: Columns, account: Account) -> Iterator[Example]:
    """One row is in memory at a time, since a row may be very long. The first row's columns stand for the table's."""
    named = [y for x in wanted if x for y in (x, *x.split(","))]
    is_chat = None
    for path, name, rows in corpus.tables(account, [*named, "prompt", "completion", *_CONVERSATIONS]):
        with naming_errors(path):
            first = list(islice(rows, 1))
            # A null cell may be left out, so a first row that lacks a column is joined by a few more.
            if first and not _has_layout(list(first[0].cells), wanted):
                first += islice(rows, 7)
            known = list(dict.fromkeys(column for row in first for column in row.cells))
            if not known:
                account.skip_file("empty", name or corpus.location)
                continue
            if name.lower().endswith(".json") and len(first) == 1 and not _has_layout(known, wanted):
                account.skip_file("metadata", name)  # one object in a folder, which is no example
                continue
            account.files += corpus.listing is not None
            layout = _layout(known, wanted)
            account.columns += [x for x in (*layout.prompts, layout.target) if x not in account.columns]
            for row in chain(first, rows):
                if turns := _example(row, layout, known, account):
                    example = Example(turns, f"{name} {row.place}".lstrip())
                    if is_chat not in (None, example.is_chat):
                        raise ValueError(f"{row.place} mixes conversations with plain prompts. Use one kind.")
                    is_chat = example.is_chat
                    account.documents += 1
                    account.bytes += sum(len(x.text) if x.text.isascii() else len(x.text.encode()) for x in turns)
                    yield example
    if is_chat is None:
        why = f"every row has {' or '.join(account.skipped_rows)}" if account.skipped_rows else "it holds no examples"
        raise ValueError(f"Cannot read {corpus.location}: {why}.")


def _has_layout(names: list[str], wanted: Columns) -> bool:
    try:
        return bool(_layout(names, wanted))
    except ValueError:
        return False
