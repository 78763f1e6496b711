"""Runs the sweep that chooses the size of tricore-books."""

from pathlib import Path
from typing import Any

from evaluation.books.definition import STUDY
from evaluation.command import run_command
from evaluation.runner import Runner
from training.books import arrange


def main(clone: Path, output_dir: Path = Path("runs/books"), **options: Any) -> None:
    """Run the sweep. Runs that the records already hold are skipped.

    Args:
        clone: A clone of https://github.com/mlschmitt/classic-books-markdown.
        output_dir: The folder for the works and the records.
    """
    arrange(clone, output_dir / "quarter", every=4)
    Runner(STUDY, [{"text": str((output_dir / "quarter").absolute())}], output_dir, **options).train()


if __name__ == "__main__":
    run_command("books", main)
