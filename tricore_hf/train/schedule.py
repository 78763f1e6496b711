"""How many steps a run takes, and the learning rate of each."""

import math

from tricore_hf.train.recipe import Recipe


def decay_start(recipe: Recipe, total: int) -> int:
    """The first step at which the learning rate may be below its peak again."""
    warmup = int(recipe.warmup_fraction * total)
    return warmup if recipe.schedule == "cosine" else max(warmup, total - round(recipe.decay_fraction * total))


def learning_rate(recipe: Recipe, step: int, total: int) -> float:
    """A linear warm-up, and then a cosine down to 0, or the peak held and a line down to 0. Steps count from 0."""
    warmup, start = int(recipe.warmup_fraction * total), decay_start(recipe, total)
    if step < warmup:
        return recipe.learning_rate * (step + 1) / warmup
    if step < start:
        return recipe.learning_rate
    if recipe.schedule == "hold":
        return recipe.learning_rate * (total - step) / (total - start)
    return recipe.learning_rate * (1 + math.cos(math.pi * (step - start) / (total - start))) / 2


def steps_within_epochs(recipe: Recipe, steps: int, training_tokens: int | None) -> int:
    """`steps`, or fewer if they would read the text more often than the recipe allows."""
    if recipe.max_epochs is None or training_tokens is None:
        return steps
    return min(steps, math.ceil(recipe.max_epochs * training_tokens / (recipe.batch_size * recipe.context)))


def validations_due(recipe: Recipe, step: int, total: int) -> int:
    """How many of the evenly spread validations fall within this many steps."""
    return max(0, ((step + 1) * recipe.evaluations - 1) // total)
