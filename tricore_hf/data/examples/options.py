"""The options that choose examples and their background. They import nothing heavy, because `--help` shows them."""

from dataclasses import dataclass, fields
from typing import NamedTuple

DEFAULT_BACKGROUND_TOKENS = (0, 0, 64, 256, 1024)


class Columns(NamedTuple):
    """The columns that the user has named. `prompt` may list several, with commas between them."""

    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None

    def check(self) -> None:
        if self.messages is not None and (self.prompt, self.completion) != (None, None):
            raise ValueError("Give --messages_column, or --prompt_column and --completion_column, not both kinds.")


@dataclass(frozen=True, kw_only=True)
class ExampleOptions:
    """Your own examples. With them, the defaults of all options are those for recall instead of those shown.

    Args:
        examples: Rows of `prompt` and `completion`, or of `messages`: a table, a folder or a Hub dataset. The options
            for a text's config, split, files, encoding, tokenizer and held-out share apply to them too.
        prompt_column: The prompt's column. Several, as in `input,question`, are joined by newlines.
        completion_column: The completion's column.
        messages_column: The column of conversations. By default `messages` or `conversations`.
        validation_examples: Examples to validate on, instead of holding some out.
        background: Text to bury each prompt's sentences in, so that the model learns to ignore it.
        background_tokens: The most background that an example gets, in each of the equal stages of the run. By default
            [0, 0, 64, 256, 1024].
        background_lookalikes: The share of the background that is sentences with words typical of the examples.
        background_splices: The share of those that instead start as background and end as an example's sentence does.
        background_penalty: How many times `--model.write_penalty` a write costs at a token of the background.
    """

    examples: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    validation_examples: str | None = None
    background: str | None = None
    background_tokens: list[int] | None = None
    background_lookalikes: float = 0.5
    background_splices: float = 0.0
    background_penalty: float = 1.0

    @property
    def columns(self) -> Columns:
        return Columns(self.prompt_column, self.completion_column, self.messages_column)

    @property
    def background_stages(self) -> list[int]:
        return [0] if self.background is None else list(self.background_tokens or DEFAULT_BACKGROUND_TOKENS)

    def check_example_options(self) -> None:
        for option in fields(ExampleOptions):
            needed = "background" if option.name.startswith("background_") else "examples"
            if getattr(self, needed) is None and getattr(self, option.name) != option.default:
                raise ValueError(f"--{option.name} goes with --{needed}.")
        self.columns.check()
        if (stages := self.background_tokens) is not None and not (stages and min(stages) >= 0 < max(stages)):
            raise ValueError(f"--background_tokens must list lengths of at least 0, and not only 0, got {stages}.")
        for name in ("background_lookalikes", "background_splices"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"--{name} must be from 0 to 1, got {getattr(self, name)}.")
