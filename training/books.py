"""Trains tricore-books: `python -m training.books CLONE`, for a clone of mlschmitt/classic-books-markdown."""

import csv
import shutil
from pathlib import Path

import torch
from jsonargparse import auto_cli

from tricore_hf.loading import load_tokenizer, load_weights
from tricore_hf.train.presets import load_recipe
from tricore_hf.train.recipe import Recipe, RunOptions
from tricore_hf.train.run import train

# Validation chooses the size and the learning rate, and the test works are scored last. Shakespeare's plays are unused,
# so that fine-tuning on them is a fair test.
WORKS = Path(__file__).with_suffix(".tsv")
SPLITS = ("train", "validation", "test")


def works(split: str) -> list[str]:
    with WORKS.open(encoding="utf-8", newline="") as file:
        return [x["work"] for x in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if x["split"] == split]


def copy_works(clone: Path, names: list[str], folder: Path) -> None:
    for name in names:
        source, copy = (x / f"{name}.md" for x in (clone, folder))
        if not source.is_file():
            raise FileNotFoundError(f"{clone} is not a whole clone of classic-books-markdown: it lacks {name}.")
        if not copy.exists() or copy.stat().st_size != source.stat().st_size:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)


def arrange(clone: Path, folder: Path, every: int = 1) -> None:
    """Copy the listed works into the folders of their splits. Of the training works, take one in `every`."""
    for split in SPLITS:
        copy_works(clone, works(split)[:: every if split == "train" else 1], folder / split)


def books_recipe(folder: Path) -> Recipe:
    return load_recipe("books", text=str(folder / "train"), validation_text=str(folder / "validation"))


def save_compact(run: Path, folder: Path) -> None:
    """Store the matrices in fp16, which halves the file. The model still loads in fp32."""
    model = load_weights(str(run), torch.float32)
    weights = {name: x.detach().half() if x.ndim > 1 else x.detach() for name, x in model.named_parameters()}
    model.save_pretrained(folder, state_dict=weights)
    load_tokenizer(str(run)).save_pretrained(folder)


def main(clone: Path, output_dir: Path = Path("runs/books")) -> None:
    """Train the checkpoint, or go on with its training.

    Args:
        clone: A clone of https://github.com/mlschmitt/classic-books-markdown.
        output_dir: Gets the works in `text`, the run in `run` and the checkpoint in `tricore-books`.
    """
    arrange(clone, output_dir / "text")
    record = train(books_recipe(output_dir / "text"), RunOptions(str(output_dir / "run"), resume=True), say=print)
    save_compact(output_dir / "run", output_dir / "tricore-books")
    print(f"Saved {output_dir / 'tricore-books'}: {record['metrics']['bits_per_byte']:.3f} bits a byte in validation.")


if __name__ == "__main__":
    auto_cli(main)
