"""Turns examples and prompts into tokens, in the same way for training, scoring and generation.

Each turn is encoded by itself, so a prompt's tokens never depend on what follows it. An encoded example is one array
of int32, in which a token that must be predicted is stored as `~id`, which is negative.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.encoding import encode_documents, plain_backend
from tricore_hf.data.corpus.files import PIECE_LENGTH, in_pieces
from tricore_hf.data.examples.rows import Example, Turn
from tricore_hf.data.tokenizers import is_byte_tokenizer, leading_tokens

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' }}"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ message.content + '\\n\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
# In tokenizer_config.json: {"is_chat": whether prompts are messages, "lead": the space that starts every completion}.
_FORMAT_KEY = "tricore_examples"
_ESCAPE = "\ufdd0\ufdd1"  # non-characters, which keep a special token's spelling in a message from being one
_GROUP_EXAMPLES, _GROUP_LENGTH, _LONGEST_GROUP = 512, 2**20, 2**28
_PROBE = Example([Turn("a", False, "user"), Turn("b", True, "assistant")] * 2)
Part = tuple[str | int, bool]  # text or a special token's id, and whether it must be predicted


class Place(NamedTuple):
    """Where a prompt stands in all that a model reads."""

    is_chat: bool
    after: Literal["nothing", "text", "message", "reply"] = "nothing"  # "message": the start of this same message
    end_token: str | None = None  # with which the model ended its reply, and which it has read
    system: str | None = None
    asks: bool = True  # or the message stays open


def ids_of(encoded: np.ndarray) -> np.ndarray:
    return np.where(encoded < 0, ~encoded, encoded)


def example_format(tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    """How the examples looked that this tokenizer's model was trained on. Empty for any other model."""
    return dict(tokenizer.init_kwargs.get(_FORMAT_KEY) or {})


def as_in_training(examples: Iterable[Example], tokenizer: PreTrainedTokenizerFast) -> Iterator[Example]:
    """If every training completion began with the same space, or with none, these are made to as well."""
    known = example_format(tokenizer)
    lead = known.get("lead")
    for example in examples:
        turns = [
            x._replace(text=lead + x.text.lstrip()) if x.is_target and lead is not None else x for x in example.turns
        ]
        if known.get("is_chat") and not example.is_chat:
            turns = [turns[0]._replace(role="user"), turns[1]._replace(role="assistant")]
        yield example._replace(turns=turns)


def prepare_tokenizer(tokenizer: PreTrainedTokenizerFast, is_chat: bool, lead: str | None) -> None:
    """Note the examples' format, and give the tokenizer a chat template unless it has one that can be trained on."""
    tokenizer.init_kwargs[_FORMAT_KEY] = {"is_chat": is_chat, "lead": lead}
    if is_chat:
        with suppress(ValueError):
            Encoder(tokenizer).encode([_PROBE])
            return
        tokenizer.chat_template = CHAT_TEMPLATE


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        if not isinstance(tokenizer, PreTrainedTokenizerFast):
            raise ValueError("This model's tokenizer is written in Python, and cannot encode a text in pieces.")
        self.tokenizer, self._backend, self._leading = tokenizer, plain_backend(tokenizer), leading_tokens(tokenizer)
        self._is_bytes = is_byte_tokenizer(tokenizer)
        self._special = {x.content: i for i, x in self._backend.get_added_tokens_decoder().items() if x.special}
        spellings = sorted(self._special, key=len, reverse=True)
        self._spellings = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    @property
    def digest(self) -> str:
        """Of everything that decides the tokens."""
        settings = [
            self._backend.to_str(),
            self._leading,
            self.tokenizer.special_tokens_map,
            self.tokenizer.chat_template,
        ]
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()

    def _render(self, turns: Sequence[Turn], asks: bool) -> str:
        if not self.tokenizer.chat_template:
            raise ValueError("This model has no chat template. Give it rows of a prompt and a completion.")
        escaped = (self._spellings.sub(lambda x: x[0][0] + _ESCAPE + x[0][1:], turn.text) for turn in turns)
        messages = [{"role": turn.role, "content": text} for turn, text in zip(turns, escaped, strict=True)]
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks))
        except TemplateError as error:
            raise ValueError(f"The tokenizer's chat template refuses it: {error}") from error

    def _split(self, rendered: str, is_target: bool) -> list[Part]:
        texts = filter(None, self._spellings.split(rendered))
        return [(self._special.get(x, x.replace(_ESCAPE, "")), is_target) for x in texts]

    def _chat_parts(self, turns: Sequence[Turn]) -> Iterator[Part]:
        """A reply is what the template adds after its generation prompt, up to the end-of-text token."""
        read, end = "", self.tokenizer.eos_token
        for place in (i for i, turn in enumerate(turns) if turn.is_target):
            asked, answered = self._render(turns[:place], True), self._render(turns[: place + 1], False)
            stop = answered.find(end, len(asked))
            if stop < 0 or not (asked.startswith(read) and answered.startswith(asked)):
                raise ValueError(f"The tokenizer's chat template must only append each reply, and end it with {end}.")
            yield from self._split(asked[len(read) :], False)
            read = answered[: stop + len(end)]
            yield from self._split(read[len(asked) :], True)

    def _parts(self, example: Example) -> list[Part]:
        if (end := self.tokenizer.eos_token_id) is None:
            raise ValueError("The tokenizer has no end-of-text token, which must end each completion. Use another.")
        if not example.is_chat:
            prompt, completion = example.turns
            return [*((x, False) for x in self._leading), (prompt.text, False), (completion.text, True), (end, True)]
        try:
            return list(self._chat_parts(example.turns))
        except ValueError as error:
            raise ValueError(f"Cannot encode the conversation of {example.place}. {error}") from error

    def _streamed(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        return (x["id"].astype(np.int32) for x in encode_documents([filter(None, pieces)], self.tokenizer))

    def _texts(self, texts: list[str]) -> Iterator[np.ndarray]:
        """Long ones go in pieces, because the library needs hundreds of bytes for each token that it holds."""
        if self._is_bytes:
            return (np.frombuffer(x.encode(), np.uint8).astype(np.int32) for x in texts)
        short = iter(self._backend.encode_batch_fast([x for x in texts if len(x) <= PIECE_LENGTH], False, False))
        return (
            np.array(next(short).ids, np.int32)
            if len(x) <= PIECE_LENGTH
            else np.concatenate([np.zeros(0, np.int32), *self._streamed(in_pieces(x))])
            for x in texts
        )

    def encode(self, examples: Sequence[Example]) -> list[np.ndarray]:
        parts = list(map(self._parts, examples))
        texts = self._texts([x for own in parts for x, _ in own if isinstance(x, str)])

        def tokens(content: str | int, is_target: bool) -> np.ndarray:
            ids = next(texts) if isinstance(content, str) else np.array([content], np.int32)
            return ~ids if is_target else ids

        encoded = [np.concatenate([tokens(*part) for part in own]) for own in parts]
        if lost := next((x for x, ids in zip(examples, encoded, strict=True) if ids[0] < 0), None):
            raise ValueError(f"The tokenizer drops the whole prompt of {lost.place}. Remove it, or use another.")
        return encoded

    def within(self, example: Example, text: str, edges: np.ndarray) -> np.ndarray:
        """Whether each token of the example ends inside one of the stretches of `text` that `edges` open and close."""
        flags = []
        for content, _ in self._parts(example):
            if isinstance(content, int):
                flags.append(np.zeros(1, bool))
                continue
            lasts = np.array([stop - 1 for _, stop in self._backend.encode(content, add_special_tokens=False).offsets])
            start = content.find(trimmed := text.lstrip())  # as a chat template may leave it
            places = lasts - start + len(text) - len(trimmed)
            flags.append((np.searchsorted(edges, places, "right") % 2 == 1) & (start >= 0) & (lasts >= start))
        return np.concatenate(flags)

    def in_groups(
        self, examples: Iterable[Example], least: int = 1
    ) -> Iterator[tuple[list[Example], list[np.ndarray]]]:
        """Any number of examples with their tokens, as many at a time as is quick and small, or `least` if they fit."""
        group, length = [], 0
        for example in examples:
            group.append(example)
            length += sum(len(x.text) for x in example.turns)
            if len(group) == _GROUP_EXAMPLES or length >= (_LONGEST_GROUP if len(group) < least else _GROUP_LENGTH):
                yield group, self.encode(group)
                group, length = [], 0
        if group:
            yield group, self.encode(group)

    def prompt(self, pieces: Iterable[str], place: Place | None = None) -> Iterator[np.ndarray]:
        """The tokens that a prompt of any length has in an example. In a chat it is the user's message."""
        place = place or Place(bool(example_format(self.tokenizer).get("is_chat")))
        if not place.is_chat:
            yield np.array(self._leading if place.after == "nothing" else [], np.int32)
            yield from self._streamed(pieces)
            return
        mark = os.urandom(16).hex()
        for content, _ in self._split(self._around_message(mark, place), False):
            if isinstance(content, int):
                yield np.array([content], np.int32)
            else:
                before, found, after = content.partition(mark)
                yield from self._streamed(chain([before], pieces if found else (), [after]))

    def _around_message(self, mark: str, place: Place) -> str:
        """The template's text that is still unread, with `mark` for the message. Earlier turns need not be known."""
        turns, reply = [] if place.system is None else [Turn(place.system, False, "system")], mark[::-1]
        if place.after == "reply":
            turns += [Turn("a", False, "user"), Turn(reply, True, "assistant")]
        rendered = self._render([*turns, Turn(mark, False, "user")], True)
        if mark not in rendered or (place.after == "reply" and reply not in rendered):
            raise ValueError("The tokenizer's chat template leaves out messages, so it cannot go on from a state.")
        before, _, after = rendered.rpartition(reply)[2].partition(mark)
        if place.end_token and before.lstrip().startswith(place.end_token):
            before = before.lstrip().removeprefix(place.end_token)
        return before * (place.after != "message") + mark + after * place.asks
