"""The options that choose a text and its held-out part. They import nothing heavy, because `--help` shows them."""

from dataclasses import dataclass, fields


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """Your own text.

    Args:
        text: What to train on: a text, gzip, JSONL, CSV or Parquet file, a folder of them, or a Hub dataset.
        text_column: The column of a table to read. By default `text`, or else the only one that holds text.
        text_config: The dataset's config.
        text_split: The dataset's split. By default `train`.
        text_max_tokens: Read only this many tokens from the start of `text`, its held-out end included.
        tokenizer: A Hub or local tokenizer for `text`, such as openai-community/gpt2. By default bytes.
        validation_fraction: The share at the end of `text` that is held out.
        validation_text: Data to validate on instead of that share.
        validation_split: A split to validate on instead, of `validation_text` or else of `text`.
        validation_max_tokens: Score at most this many held-out tokens of text.
    """

    text: str | None = None
    text_column: str | None = None
    text_config: str | None = None
    text_split: str | None = None
    text_max_tokens: int | None = None
    tokenizer: str | None = None
    validation_fraction: float = 0.1
    validation_text: str | None = None
    validation_split: str | None = None
    validation_max_tokens: int = 4_000_000

    def check_text_options(self) -> None:
        for option in fields(TextOptions):
            # The source_code track is text too, and its held-out part can be cut short.
            is_given = option.name != "validation_max_tokens" and getattr(self, option.name) != option.default
            if self.text is None and is_given:
                raise ValueError(f"--{option.name} goes with --text, and a track brings its own data.")
        for name in ("validation_max_tokens", "text_max_tokens"):
            if (count := getattr(self, name)) is not None and count < 2:
                raise ValueError(f"{name} must be at least 2, got {count}.")
        if not 0 < self.validation_fraction < 1:
            raise ValueError(f"validation_fraction must be between 0 and 1, got {self.validation_fraction}.")
