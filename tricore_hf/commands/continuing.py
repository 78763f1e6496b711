"""What `tricore generate` prints and saves for each prompt. That command imports this module late."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast, TextStreamer

from tricore_hf.commands.states import StateFiles
from tricore_hf.commands.terminal import printable
from tricore_hf.continuation import Continuation, fits_a_stream
from tricore_hf.conversation import Conversation
from tricore_hf.data.corpus.lines import read_lines
from tricore_hf.prompts import check_length, reads_programs
from tricore_hf.sampling import unstreamable_setting

_HARMLESS = "\n\t\xa0\u3000\u200c\u200d"


def _for_output(text: str) -> str:
    """A model can repeat a terminal's control codes from what it has read. Files and pipes get them as they are."""
    return printable(text, _HARMLESS) if sys.stdout.isatty() else text


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(_for_output(text), end="\n" if stream_end else "", flush=True)


def typed_messages() -> Iterator[str]:
    """The lines of standard input that are not blank."""

    def invite() -> None:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)

    message = ""
    invite()
    for part in (x for parts in read_lines(None) for x in parts):
        if (message := message + part).endswith("\n"):
            if message.strip():
                yield message[:-1]
            message = ""
            invite()


class Continuer:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerFast,
        states: StateFiles,
        chat: bool,
        system: str | None,
        compile: bool | None,
        samples: int | None,
    ) -> None:
        needs_stream = chat or states.source is not None or states.target is not None
        self._stream = states.open(model, compile) if needs_stream or fits_a_stream(model) else None
        if self._stream is not None and not fits_a_stream(model):
            setting = unstreamable_setting(model.generation_config)
            raise ValueError(f"This model's generation config sets {setting}, which cannot go on from a state.")
        self._model, self._tokenizer, self._states = model, tokenizer, states
        self._samples = 1 if chat or states.target is not None else samples
        self._conversation = Conversation(tokenizer, self._stream, chat, system)

    def read(self, prompt: str, file: str | None, encoding: str | None) -> None:
        assert self._stream is not None
        ids = self._conversation.ids(prompt, file, encoding, asks=False)
        for piece in [ids] if isinstance(ids, Tensor) else ids:
            if piece.numel():
                self._stream.feed(piece)
        self._states.save(self._stream)

    def answer(self, prompt: str, file: str | None, encoding: str | None, settings: dict[str, Any]) -> None:
        tokenizer, ids = self._tokenizer, self._conversation.ids(prompt, file, encoding, asks=True)
        continuation = Continuation(self._model, ids, self._samples, self._stream, **settings)
        check_length(self._model, continuation.length)
        # A document is not printed again, nor is a chat's markup.
        hides_prompt = file is not None or self._conversation.is_chat or not prompt
        shown = {"skip_special_tokens": not reads_programs(tokenizer)}
        printer = _Printer(tokenizer, hides_prompt, **shown) if continuation.can_be_streamed else None
        rows, start = continuation.run(tokenizer, printer), continuation.ids.shape[1]
        if printer is None:
            texts = tokenizer.batch_decode([x[start:] for x in rows] if hides_prompt else rows, **shown)
            print(*map(_for_output, texts), sep="\n---\n")
        if self._stream is not None:
            self._conversation.note_reply(rows[0][start:], continuation.end_tokens)
            self._states.save(self._stream)
