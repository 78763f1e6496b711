"""Divides examples into those to train on and those that are held out. No prompt is ever on both sides."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np

from tricore_hf.data.corpus.account import counted
from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.options import TextOptions
from tricore_hf.data.corpus.overlap import LARGELY
from tricore_hf.data.corpus.splits import corpora
from tricore_hf.data.examples.options import ExampleOptions
from tricore_hf.data.examples.rows import Example
from tricore_hf.data.examples.store import Examples, load_examples

_MOST_HELD_OUT = 2000  # prompts by default, which give a score to within about two points


@dataclass(frozen=True)
class Split:
    examples: Examples
    places: np.ndarray

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Example]:
        return self.examples.each(self.places)

    @property
    def prompts(self) -> np.ndarray:
        return self.examples.prompts[self.places]

    @property
    def digest(self) -> str:
        """Of the content, whatever the file's format and the tokenizer."""
        return hashlib.sha256(self.examples.numbers[self.places].tobytes()).hexdigest()


@dataclass(frozen=True)
class ExampleSplits:
    training: Split
    held_out: Split  # in the order of their hashes, so that the first few are a fair sample

    @property
    def is_separate(self) -> bool:
        return self.training.examples is not self.held_out.examples

    @property
    def repeated(self) -> int:
        """How many of the separate validation examples are not scored, because their prompts are trained on."""
        return len(self.held_out.examples) - len(self.held_out) if self.is_separate else 0

    def describe(self) -> str:
        read = [self.training, *[self.held_out] * self.is_separate]
        lines = [x.examples.account.describe("example") for x in read]
        if self.repeated:
            lines.append(f"  Skipped {counted(self.repeated, 'row')} (the prompt is also in the training examples)")
        held_out = f"{len(self.held_out):,} held out{' from the second' * self.is_separate}"
        lines.append(f"Training on {counted(len(self.training), 'example')}, with {held_out}.")
        return "\n".join(lines)


def example_corpora(options: ExampleOptions, reading: TextOptions) -> tuple[Corpus, Corpus | None]:
    """The examples are found as a text would be, with its options for configs, splits and files."""
    shared = {x.name: getattr(reading, x.name) for x in fields(TextOptions)}
    return corpora(replace(TextOptions(**shared), text=options.examples, validation_text=options.validation_examples))


def _by_hash(examples: Examples, chosen: np.ndarray) -> Split:
    places = np.flatnonzero(chosen)
    return Split(examples, places[np.argsort(examples.prompts[places], kind="stable")])


def split_examples(options: ExampleOptions, reading: TextOptions) -> ExampleSplits:
    """The prompts with the smallest hashes are held out, so the choice does not depend on the rows' order or a seed."""
    corpus, other = example_corpora(options, reading)
    examples = load_examples(corpus, options.columns)
    if other is None:
        prompts = np.unique(examples.prompts)
        if len(prompts) < 2:
            raise ValueError(f"{corpus.location} has only one distinct prompt, and one must be held out. Add more.")
        is_default = reading.validation_fraction == TextOptions.validation_fraction
        count = min(round(reading.validation_fraction * len(prompts)), _MOST_HELD_OUT if is_default else len(prompts))
        is_held_out = examples.prompts < prompts[np.clip(count, 1, len(prompts) - 1)]
        return ExampleSplits(Split(examples, np.flatnonzero(~is_held_out)), _by_hash(examples, is_held_out))
    held_out = load_examples(other, options.columns)
    if held_out.is_chat != examples.is_chat:
        raise ValueError(f"One of {corpus.location} and {other.location} holds conversations, and one plain prompts.")
    is_repeated = np.isin(held_out.prompts, examples.prompts)
    if is_repeated.mean() > LARGELY:
        raise ValueError(
            f"The validation examples {other.location} overlap the training examples: {is_repeated.mean():.0%} of "
            "their prompts are there too, so the score would measure memorising. Name other --validation_examples."
        )
    return ExampleSplits(Split(examples, np.arange(len(examples))), _by_hash(held_out, ~is_repeated))
