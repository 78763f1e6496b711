"""The options that choose a text and its held-out part. They import nothing heavy, because `--help` shows them."""

import codecs
from dataclasses import dataclass, fields

_NOT_FOR_EXAMPLES = {
    "text_column": "use --prompt_column and --completion_column, or --messages_column",
    "text_max_tokens": "every row is read",
    "validation_text": "use --validation_examples",
    "validation_max_tokens": "use --validation_fraction",
}


def encoding_name(encoding: str | None) -> str:
    """Python's name for it."""
    try:
        "".encode(encoding or "utf-8")  # unlike a lookup, this refuses codecs such as base64
    except LookupError as error:
        raise ValueError(f"--text_encoding {encoding} is unknown. Give one such as cp1252 or utf-16.") from error
    return codecs.lookup(encoding or "utf-8").name


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """Your own text.

    Args:
        text: What to train on: a text, JSON, CSV or Parquet file, compressed or not, a folder, or a Hub dataset.
        text_column: The column of a table to read. By default `text`, or else the only one that holds text.
        text_config: The dataset's config.
        text_split: The dataset's split. By default `train`.
        text_include: Which of a folder's files to read, as in "*.py,*.md". By default its text files and tables.
        text_encoding: The files' encoding, such as cp1252 or utf-16. By default UTF-8.
        text_max_tokens: Read only this many tokens from the start of `text`, its held-out end included.
        tokenizer: A Hub or local tokenizer for `text`, such as openai-community/gpt2. By default bytes.
        train_tokenizer: Learn a byte-level BPE tokenizer of this many ids from the training text, such as 2048.
        validation_fraction: The share at the end of `text` that is held out.
        validation_text: Data to validate on instead of that share.
        validation_split: A split to validate on instead, of `validation_text` or else of `text`.
        validation_max_tokens: Score at most this many held-out tokens of text.
    """

    text: str | None = None
    text_column: str | None = None
    text_config: str | None = None
    text_split: str | None = None
    text_include: str | None = None
    text_encoding: str | None = None
    text_max_tokens: int | None = None
    tokenizer: str | None = None
    train_tokenizer: int | None = None
    validation_fraction: float = 0.1
    validation_text: str | None = None
    validation_split: str | None = None
    validation_max_tokens: int = 4_000_000

    def check_text_options(self, has_examples: bool = False) -> None:
        for option in fields(TextOptions):
            # The source_code track is text too, and its held-out part can be cut short.
            is_given = getattr(self, option.name) != option.default
            if has_examples and is_given and option.name in _NOT_FOR_EXAMPLES:
                raise ValueError(f"--{option.name} goes with --text. For --examples, {_NOT_FOR_EXAMPLES[option.name]}.")
            if self.text is None and not has_examples and is_given and option.name != "validation_max_tokens":
                raise ValueError(f"--{option.name} goes with --text, and a track brings its own data.")
        for name in ("validation_max_tokens", "text_max_tokens"):
            if (count := getattr(self, name)) is not None and count < 2:
                raise ValueError(f"{name} must be at least 2, got {count}.")
        if self.train_tokenizer is not None and self.tokenizer is not None:
            raise ValueError("Give --tokenizer or --train_tokenizer, not both.")
        if self.train_tokenizer is not None and not 258 <= self.train_tokenizer <= 2**20:
            found = f"--train_tokenizer must be from 258 to {2**20}, got {self.train_tokenizer}"
            raise ValueError(f"{found}. It counts the 256 bytes, the end of a document and the pad.")
        encoding_name(self.text_encoding)
        if not 0 < self.validation_fraction < 1:
            raise ValueError(f"validation_fraction must be between 0 and 1, got {self.validation_fraction}.")
