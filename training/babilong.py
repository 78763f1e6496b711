"""Writes bAbI or BABILong as examples for `tricore train` and `tricore evaluate`: `python -m training.babilong`."""

import json
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path

from jsonargparse import auto_cli

from training.books import copy_works, works
from tricore_hf.data.babilong import Split, as_example, samples, training_samples
from tricore_hf.train.files import output_file

RENAMED = 50_000  # copies for each task, or a model learns the stories of qa2 and qa3 by heart


def write_examples(path: Path, rows: Iterable[dict[str, str]], overwrite: bool = False) -> None:
    with output_file(path, "babilong", overwrite) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(as_example(x), ensure_ascii=False) + "\n" for x in rows)


def write_training_data(
    babi: Path, tasks: Sequence[str], folder: Path, renamed: int = RENAMED, overwrite: bool = False
) -> None:
    """train.jsonl and validation.jsonl, without background. `tricore train --examples` takes the folder."""
    write_examples(
        folder / "train.jsonl", (x for task in tasks for x in training_samples(babi, task, renamed)), overwrite
    )
    # The tasks take turns, because a validation during training reads only the first rows.
    turns = zip_longest(*(samples(babi, task, "validation") for task in tasks))
    write_examples(folder / "validation.jsonl", (x for turn in turns for x in turn if x), overwrite)


def books(clone: Path, output_dir: Path) -> None:
    """Copy three sets of books that have no work in common, each of 70 to 90 MB, for backgrounds.

    Args:
        clone: A clone of https://github.com/mlschmitt/classic-books-markdown.
        output_dir: Gets the folders training-books, validation-books and test-books.
    """
    for quarter, name in enumerate(("training", "validation", "test")):
        copy_works(clone, works("train")[quarter::4], output_dir / f"{name}-books")


def training(babi: Path, output_dir: Path, tasks: list[str], renamed: int = RENAMED, overwrite: bool = False) -> None:
    """Write the training and validation examples. Training adds its own background.

    Args:
        babi: bAbI's folder `en-10k`.
        output_dir: The folder for train.jsonl and validation.jsonl.
        tasks: As in `[qa1,qa2]`.
        renamed: How many copies of training questions to add to each task, with people, places and things shuffled.
        overwrite: Whether to replace files that this command did not write.
    """
    write_training_data(babi, tasks, output_dir, renamed, overwrite)


def long(
    babi: Path,
    output: Path,
    task: str,
    background: str | None = None,
    tokens: int = 0,
    count: int | None = None,
    split: Split = "validation",
    seed: int = 0,
    overwrite: bool = False,
) -> None:
    """Write samples of any length, to score.

    Args:
        babi: bAbI's folder `en-10k`.
        output: A JSON Lines file.
        task: From qa1 to qa20.
        background: The text to hide the facts in, which training must not have read.
        tokens: The length of each sample, at four bytes a token.
        count: How many samples. By default one for each question.
        split: Whose questions to take.
        seed: Decides the order of the questions, the stretches of text and the facts' places.
        overwrite: Whether to replace a file that this command did not write.
    """
    write_examples(output, samples(babi, task, split, background, tokens, count, seed=seed), overwrite)


def main(arguments: list[str] | None = None) -> None:
    try:
        auto_cli([books, training, long], arguments)
    except (OSError, ValueError) as error:
        sys.exit(f"python -m training.babilong: error: {error}")


if __name__ == "__main__":
    main()
