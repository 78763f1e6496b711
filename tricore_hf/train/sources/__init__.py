"""What a run trains and is scored on."""

from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.base import Source
from tricore_hf.train.sources.tasks import StoredTaskSource, TaskSource
from tricore_hf.train.sources.text import TextSource


def load_source(recipe: Recipe) -> Source:
    if recipe.is_text:
        return TextSource(recipe)
    return TaskSource(recipe) if recipe.dataset is None else StoredTaskSource(recipe)
