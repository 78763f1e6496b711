"""Builds BABILong (Kuratov et al., 2024): the facts of a bAbI story (Weston et al., 2015), hidden in running text.

It only makes rows. The model and the training know nothing of it.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.files import naming_errors, open_text
from tricore_hf.data.examples.background import Background, bury
from tricore_hf.data.tasks.task import stream_seed

Split = Literal["train", "validation", "test"]
BYTES_PER_TOKEN = 4  # the benchmark's lengths count GPT-2's tokens, which are about this long in prose
_VALIDATION_SHARE = 0.1  # of the training file's stories, at its end
# Words that can be swapped within their kind in tasks 1 to 5, which have no pronouns.
_KINDS = (
    ("Mary", "John", "Sandra", "Daniel", "Fred", "Bill", "Jeff"),
    ("bathroom", "bedroom", "garden", "hallway", "kitchen", "office"),
    ("apple", "football", "milk"),
)
_RENAMED_TASKS = ("qa1", "qa2", "qa3", "qa4", "qa5")
_WORD = re.compile(r"\w+")


class Question(NamedTuple):
    facts: tuple[str, ...]  # all of the story's before it, without its earlier questions
    question: str
    target: str


def _stories(folder: Path, task: str, part: str) -> list[list[Question]]:
    """Which facts support an answer is in the file too, and is not read."""
    if len(paths := list(folder.glob(f"{task}_*{part}.txt*"))) != 1:
        found = f"{folder} has {len(paths)} files named like {task}_{part}.txt"
        raise FileNotFoundError(f"{found}. Name bAbI's folder en-10k, and a task from qa1 to qa20.")
    stories: list[list[Question]] = []
    facts: list[str] = []
    with naming_errors(paths[0]), open_text(paths[0]) as file:
        for place, line in enumerate(filter(str.strip, file), 1):
            number, _, text = line.strip().partition(" ")
            if not (number.isdigit() and text and (stories or number == "1")):
                raise ValueError(f"line {place} is not one of bAbI's, which are numbered from 1 in each story.")
            if number == "1":
                stories.append([])
                facts = []
            if "\t" in text:
                stories[-1].append(Question(tuple(facts), *(x.strip() for x in text.split("\t")[:2])))
            else:
                facts.append(text)
    return stories


def questions(folder: str | Path, task: str, split: Split) -> list[Question]:
    """A task's questions. Validation has the last stories of the training file, and training none of its questions."""
    stories = _stories(Path(folder).expanduser(), task, "test" if split == "test" else "train")
    cut = 0 if split == "test" else len(stories) - max(1, round(_VALIDATION_SHARE * len(stories)))
    held_out = [x for story in stories[cut:] for x in story]
    taken = set(held_out)
    return [x for story in stories[:cut] for x in story if x not in taken] if split == "train" else held_out


def _renamed(given: Sequence[Question], random: np.random.Generator) -> Iterator[Question]:
    """Each question with the task's people, places and things shuffled anew."""
    used = {word for x in given for word in _WORD.findall(" ".join(x.facts))}
    kinds = [[word for word in kind if word in used] for kind in _KINDS]
    for facts, question, target in given:
        new = {
            old: kind[place] for kind in kinds for old, place in zip(kind, random.permutation(len(kind)), strict=True)
        }
        parts = re.split(r"(\w+)", "\n".join([*facts, question, target]))
        *lines, question, target = "".join(new.get(x) or x for x in parts).split("\n")
        yield Question(tuple(lines), question, target)


def as_example(sample: dict[str, str]) -> dict[str, str]:
    """A sample as a prompt and a completion."""
    return {"prompt": f"{sample['input']}\n{sample['question']}", "completion": f" {sample['target']}"}


def _sample(question: Question, text: str | None = None) -> dict[str, str]:
    return {"input": text or " ".join(question.facts), "question": question.question, "target": question.target}


def training_samples(folder: str | Path, task: str, renamed: int = 0, seed: int = 0) -> Iterator[dict[str, str]]:
    """The training questions without background and, for tasks 1 to 5, this many renamed copies of some of them.

    A question is copied the more often the fewer facts it has, because a model first learns a task from short stories.
    """
    given, held_out = questions(folder, task, "train"), set(questions(folder, task, "validation"))
    yield from map(_sample, given)
    if task in _RENAMED_TASKS:
        random = np.random.default_rng(stream_seed(seed, task))
        weights = np.array([len(x.facts) for x in given]) ** -0.5
        chosen = [given[x] for x in random.choice(len(given), renamed, p=weights / weights.sum())]
        yield from (_sample(x) for x in _renamed(chosen, random) if x not in held_out)


def samples(
    folder: str | Path,
    task: str,
    split: Split,
    background: str | Background | None = None,
    tokens: int = 0,
    count: int | None = None,
    first: int = 0,
    seed: int = 0,
) -> Iterator[dict[str, str]]:
    """Rows with the official sets' columns `input`, `question` and `target`, made one at a time.

    Args:
        folder: bAbI's files, as in its folder `en-10k`. They may be compressed.
        task: From qa1 to qa20.
        split: Whose questions to take. Their order is random, and the same at every length.
        background: The text to hide the facts in: anything that `--text` takes.
        tokens: The length of each input, at four bytes a token. No text repeats within it. 0 gives the facts alone.
        count: Stop at this many samples, counted from the very first. By default at the last question.
        first: Leave out this many, which changes none of the others.
        seed: Decides the order of the questions, the stretches of text and the facts' places.
    """
    if tokens < 0 or (tokens and background is None):
        raise ValueError(f"A length must be 0, or come with a background, got {tokens} tokens.")
    every, size = questions(folder, task, split), tokens * BYTES_PER_TOKEN
    text = Background.read(Corpus(background)) if isinstance(background, str) else background
    if text is not None and size > len(text):
        found = f"{text.account.location} has {len(text):,} bytes, and {tokens:,} tokens need {size:,}"
        raise ValueError(f"{found}. Name more text, so that none repeats within a sample.")
    order = np.random.default_rng(stream_seed(seed, f"{task} {split}")).permutation(len(every))
    for place in islice(order.tolist(), first, count):
        question, random = every[place], np.random.default_rng(stream_seed(seed, f"{task} {split} {tokens}", place))
        if text is None or (room := size - sum(len(x) + 1 for x in question.facts)) <= 0:
            yield _sample(question)
        else:
            sentences = list(text.sentences(int(random.integers(len(text))), room))
            yield _sample(question, bury(question.facts, sentences, random).text)
