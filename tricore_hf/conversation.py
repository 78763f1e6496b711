"""Prompts that follow one another on one state: a document and questions about it, or the turns of a chat."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.examples.encoding import Place, example_format
from tricore_hf.data.examples.prompt_pieces import prompt_pieces
from tricore_hf.prompts import encode_prompt, reads_programs
from tricore_hf.streaming import TriCoreStream


class Conversation:
    """Encodes each prompt for the place where the stream stands, which it keeps in the stream's notes.

    Args:
        is_chat: Whether prompts are messages. They also are if the model or the state knows only those.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, stream: TriCoreStream | None, is_chat: bool, system: str | None
    ) -> None:
        self._tokenizer, self._stream, self._system = tokenizer, stream, system
        self._notes: dict[str, Any] = {} if stream is None else stream.notes
        self.is_chat = bool(is_chat or "chat" in self._notes or example_format(tokenizer).get("is_chat"))
        if (self.is_chat or system is not None) and not tokenizer.chat_template:
            raise ValueError("This model has no chat template. Train it on rows of messages, with --examples.")
        if system is not None and not self.is_chat:
            raise ValueError("--system goes with --chat.")
        if system is not None and self._notes.setdefault("system", None if "chat" in self._notes else system) != system:
            raise ValueError("The saved conversation began without this --system. Leave it out, or start a new state.")

    def ids(self, prompt: str, file: str | None, encoding: str | None, asks: bool) -> Tensor | Iterable[Tensor]:
        """The ids of a file and a prompt, which must then be read. Unless it `asks`, a chat's message stays open."""
        has_read = self._stream is not None and self._stream.cache.seen_tokens > 0
        after, end_token = self._notes.get("chat", ["text" if has_read else "nothing", None])
        if has_read and not prompt and file is None and after != "message":
            if end_token is not None:
                raise ValueError("The saved conversation has had its reply. Give the next message as --prompt.")
            return []
        if file is not None and reads_programs(self._tokenizer):
            raise ValueError("This model reads programs, and --file is for text. Give the whole program as --prompt.")
        is_plain_start = not (has_read or example_format(self._tokenizer))
        if file is None and not self.is_chat and (reads_programs(self._tokenizer) or is_plain_start):
            return encode_prompt(self._tokenizer, prompt)
        if self.is_chat:
            self._notes["chat"] = ["reply" if asks else "message", None]
        place = Place(self.is_chat, after, end_token, self._system, asks)
        parts = prompt_pieces(self._tokenizer, prompt, file, encoding, place)
        return parts if file is not None else torch.cat([torch.zeros(1, 0, dtype=torch.long), *parts], 1)

    def note_reply(self, tokens: list[int], end_tokens: list[int]) -> None:
        """The next turn must add the template's end of a reply only if the model has not written it."""
        if self.is_chat and tokens and tokens[-1] in end_tokens:
            self._notes["chat"] = ["reply", self._tokenizer.decode(tokens[-1:])]
