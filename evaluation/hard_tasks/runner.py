"""Trains one recipe at several seeds, and stores a record as each run ends."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from evaluation.records import Row, add_row, read_rows, thinned
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe


def _train(recipe: Recipe) -> Row:
    row = Training(recipe).run()
    return row | {"history": thinned(row["history"])}


def run_experiment(path: Path, name: str, recipe: Recipe, seeds: Sequence[int]) -> None:
    """Skips the runs that `path` already holds."""
    recipe = recipe.changed(evaluations=0, mixed_precision=recipe.mixed_precision or "no")
    done = [Recipe.from_dict(row["recipe"]) for row in read_rows(path)]
    # In a process of its own, since accelerate allows a process only one precision.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        for seed in seeds:
            if (seeded := recipe.changed(seed=seed)) not in done:
                row = process.submit(_train, seeded).result()
                add_row(path, {"name": name, **row})
                print(f"{name} seed {seed}: {row['metrics']['accuracy']:.2%} in {row['train_seconds']} s", flush=True)
