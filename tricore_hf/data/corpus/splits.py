"""Divides a user's text into the part to train on and the part that is held out."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.account import counted
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.options import TextOptions
from tricore_hf.data.corpus.overlap import LARGELY, NOTABLE, copied_share
from tricore_hf.data.corpus.tokens import Tokens, read_corpus
from tricore_hf.data.corpus.vocabulary import learn_tokenizer


def corpora(options: TextOptions) -> tuple[Corpus, Corpus | None]:
    """The text, and the held-out text unless that is the text's end."""
    location, other = str(options.text), options.validation_text
    reading = options.text_column, options.text_config, options.text_split, options.text_include, options.text_encoding
    text = Corpus(location, *reading)
    held_out = None
    if other or options.validation_split:
        is_same = other in (None, "", location)
        config = text.config if is_same else None
        held_out = replace(text, location=other or location, config=config, split=options.validation_split)
        held_out = replace(held_out, default_split="validation")
        if is_same and options.validation_split:
            text = replace(text, split=text.split or "train")
    elif (
        not text.split
        and options.validation_fraction == TextOptions.validation_fraction
        and text.has_split("validation")
    ):
        held_out = replace(text, default_split="validation")
    if options.text_include and not (text.is_folder or (held_out and held_out.is_folder)):
        raise ValueError(f"--text_include chooses among a folder's files, and {location} is no folder.")
    return text, held_out


def learned_tokenizer(options: TextOptions, text: Corpus, held_out: Corpus | None) -> PreTrainedTokenizerFast:
    share = 1 - options.validation_fraction if held_out is None else 1.0
    return learn_tokenizer(text, options.train_tokenizer or 0, share, options.text_max_tokens)


def cut_off_end(tokens: Tokens, options: TextOptions) -> tuple[Tokens, Tokens]:
    """The training part and the held-out end.

    A tokenizer is learned before there are tokens, so its run cuts by bytes. Fine-tuning cuts at the same place.
    """
    cut = int(len(tokens) * (1 - options.validation_fraction))
    if options.train_tokenizer or getattr(options, "init_from", None):
        learned_from = int(tokens.account.bytes * (1 - options.validation_fraction))
        cut = len(tokens) - tokens.last_within(tokens.account.bytes - learned_from)
    return tokens[:cut], tokens[cut:]


def _check_files_apart(text: Corpus, held_out: Corpus) -> None:
    if text.listing and held_out.listing:
        read = {x.resolve() for x in text.paths}
        if shared := next((x for x in held_out.paths if x.resolve() in read), None):
            found = f"The validation text {held_out.location} overlaps the training text {text.location}"
            raise ValueError(f"{found}: both hold {shared.name}. Keep them apart.")


@dataclass(frozen=True)
class Splits:
    training: Tokens
    held_out: Tokens
    first_held_out_byte: int | None  # in the text, if it is the text's end that is held out
    copied_share: float

    def account(self) -> dict[str, Any]:
        start = self.first_held_out_byte or 0
        return {
            "text": asdict(self.training.account),
            "validation_text": asdict(self.held_out.account) if self.first_held_out_byte is None else None,
            "training_tokens": len(self.training),
            "held_out_tokens": len(self.held_out),
            "held_out_digest": self.held_out.account.digest,
            "held_out_bytes": [start, start + self.held_out.text_bytes()],
            "copied_share": self.copied_share,
        }

    def describe(self) -> str:
        is_separate = self.first_held_out_byte is None
        lines = [self.training.account.describe(), *[self.held_out.account.describe()] * is_separate]
        origin = "" if is_separate else " from the text's end"
        lines.append(
            f"Training on {counted(len(self.training), 'token')}, with {len(self.held_out):,} held out{origin}."
        )
        if self.copied_share >= NOTABLE:
            lines.append(f"  About {self.copied_share:.0%} of the held-out text is also in the training text.")
        return "\n".join(lines)


def split_text(options: TextOptions, text: Corpus, other: Corpus | None, tokenizer: PreTrainedTokenizerFast) -> Splits:
    """Tokenise both parts, and refuse a held-out part that would be trained on."""
    first_byte = None
    if other is None:
        training, end = cut_off_end(read_corpus(text, tokenizer, options.text_max_tokens), options)
        held_out, first_byte = end[: options.validation_max_tokens], end.account.bytes - end.text_bytes()
    else:
        _check_files_apart(text, other)
        held_out = read_corpus(other, tokenizer, options.validation_max_tokens)  # first: its faults show sooner
        training = read_corpus(text, tokenizer, options.text_max_tokens)
    share = copied_share(held_out, training, tokenizer) if len(held_out) else 0.0
    if share > LARGELY:
        what = f"The validation text {other.location}" if other else f"The held-out end of {text.location}"
        remedy = "Name other text" if other else "Remove the repeats, or name other text"
        raise ValueError(
            f"{what} overlaps the training text: about {share:.0%} of it is a verbatim copy, so its score would "
            f"measure memorising. {remedy} with --validation_text."
        )
    return Splits(training, held_out, first_byte, share)
