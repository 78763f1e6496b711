"""What a run trains and is scored on."""

from tricore_hf.train.parent import with_parents_tokenizer
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.base import Source
from tricore_hf.train.sources.examples import ExampleSource
from tricore_hf.train.sources.tasks import StoredTaskSource, TaskSource
from tricore_hf.train.sources.text import TextSource


def open_source(recipe: Recipe) -> Source:
    """A source that knows its shapes, and has not read its data yet."""
    if recipe.examples is not None:
        return ExampleSource(with_parents_tokenizer(recipe))
    if recipe.is_text:
        return TextSource(with_parents_tokenizer(recipe))
    return TaskSource(recipe) if recipe.dataset is None else StoredTaskSource(recipe)


def load_source(recipe: Recipe) -> Source:
    source = open_source(recipe)
    source.load()
    return source
