"""Makes a run longer. A run on the hold schedule keeps its state from just before the learning rate falls."""

import math
from dataclasses import replace
from pathlib import Path

from tricore_hf.train.checkpoint import is_foreign, read_header
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.run_folder import RunFolder

BRANCH_POINT_NAME = "before_decay.safetensors"


def _with_length_of(stored: Recipe, recipe: Recipe) -> Recipe:
    return replace(recipe, steps=stored.steps, minutes=stored.minutes, max_epochs=stored.max_epochs)


def is_extension(recipe: Recipe, stored: Recipe) -> bool:
    """Whether the recipe asks for another length. Raises unless it goes on with the stored run, or extends it."""
    if _with_length_of(stored, recipe) == recipe:
        recipe.check_continues(stored)
        return False
    if stored.schedule != "hold":
        advice = " Only a run with --schedule hold can be extended. To train a finished model further, use --init_from."
        recipe.check_continues(stored, advice)
    _with_length_of(stored, recipe).check_continues(stored)
    return True


def _check_is_of(stored: Recipe, path: Path) -> None:
    """An --overwrite that was given up may have left its own branch point beside the earlier run."""
    branch = Recipe.from_dict(read_header(path)["recipe"])
    try:
        _with_length_of(stored, branch).check_continues(stored)
    except ValueError as error:
        raise ValueError(f"Cannot extend the run: {path} is another run's. Use --init_from instead.") from error


def checkpoint_to_extend(recipe: Recipe, stored: Recipe, folder: RunFolder) -> Path:
    """The run's latest checkpoint at the peak learning rate."""
    if folder.is_unfinished:
        progress = read_header(folder.checkpoint)["progress"]
        path = folder.checkpoint if progress["branch_step"] is None else folder.path / BRANCH_POINT_NAME
    else:
        progress, path = (folder.record or {})["history"][-1], folder.path / BRANCH_POINT_NAME
    steps = progress["step"] if stored.minutes or stored.max_epochs else stored.steps
    minutes = stored.minutes or progress["seconds"] / 60
    if recipe.steps <= steps if recipe.minutes is None else recipe.minutes <= minutes:
        raise ValueError(f"A run can only be made longer, and this one has {steps:,} steps in {minutes:.3g} minutes.")
    if recipe.max_epochs is not None and recipe.max_epochs <= (stored.max_epochs or math.inf):
        raise ValueError(f"--max_epochs {recipe.max_epochs:g} limits this run. To extend it, raise that or give null.")
    if not path.exists():
        raise FileNotFoundError(f"Cannot extend the run: {path} is gone. Name the run in --init_from instead.")
    _check_is_of(stored, path)
    return path


def check_branch_point_is_ours(folder: Path) -> None:
    if (path := folder / BRANCH_POINT_NAME).exists() and is_foreign(path):
        raise FileExistsError(f"{path} is not a run's, and the hold schedule needs that name. Move it away.")


def remove_branch_point(folder: Path) -> None:
    """For a run that replaces one on the hold schedule."""
    if (path := folder / BRANCH_POINT_NAME).exists() and not is_foreign(path):
        path.unlink()
