"""Makes a whole recipe from the few options that a user gives, and finds those options again."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tricore_hf.train.model_recipe import RETUNABLE, ModelRecipe, settings_of
from tricore_hf.train.protocols import (
    FINE_TUNING,
    RECALL_MODEL,
    RECALL_TOKENIZER,
    RECALL_TRAINING,
    TEXT_MODEL,
    Settings,
)
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.recipe_files import read_recipe_file

_RECIPE_FIELDS = {x.name for x in fields(Recipe)}


def overridden(earlier: Settings, later: Settings) -> Settings:
    """One set of options on top of another, less the earlier ones that the later ones make meaningless."""
    model, later_model = earlier.get("model", {}), later.get("model", {})
    if later_model.get("architecture") not in (None, model.get("architecture", "tricore")):
        model = {name: x for name, x in model.items() if name in settings_of(later_model["architecture"])}
    merged = earlier | later | {"model": model | later_model}
    if "task" in earlier and "task" in later:
        merged["task"] = earlier["task"] | later["task"]
    if "steps" in later and "minutes" not in later:
        merged.pop("minutes", None)
    return merged


def _defaults(given: Settings) -> Recipe:
    """The recipe that the choice of data, architecture and parent implies."""
    architecture, parent = given.get("model", {}).get("architecture", "tricore"), given.get("init_from")
    if given.get("track") is not None:
        recipe = Recipe.for_track(given["track"], architecture)
    else:
        shape = TEXT_MODEL
        training: Settings = {name: given.get(name) for name in ("text", "examples")}
        if training["examples"] is not None:
            shape, training = RECALL_MODEL, training | RECALL_TRAINING
            if parent is None and given.get("tokenizer") is None:
                training["train_tokenizer"] = RECALL_TOKENIZER
        model = {name: x for name, x in shape.items() if name in settings_of(architecture)}
        recipe = Recipe(**training, model=ModelRecipe(**model, architecture=architecture))
    if parent is None:
        return recipe
    tuning = FINE_TUNING if recipe.text else {name: FINE_TUNING[name] for name in ("learning_rate", "keep_best")}
    if given.keys() & {"steps", "minutes"}:  # the user has chosen the length
        tuning = tuning | {"max_epochs": None}
    return recipe.changed(**tuning)


def make_recipe(stored: Recipe | None = None, **given: Any) -> Recipe:
    """The recipe that `tricore train` makes of these options. Those of the model come as one dict, `model`.

    Options that are not given come from `stored`, the recipe of a run that is being resumed, or else from the defaults.
    """
    recipe = stored or _defaults(given)
    if given.get("init_from") is not None and stored is None:
        from tricore_hf.train.parent import inherit_shape

        recipe = inherit_shape(recipe, given["init_from"], given.get("model", {}))
    if stored is None:
        return recipe.changed(**given)
    if "steps" in given:
        given.setdefault("minutes", None)
    # What differs from the stored run is refused by `train`, which names it.
    given["model"] = replace(stored.model, **given.get("model", {}))
    return replace(stored, **given)


def load_recipe(name: str | Path, **changes: Any) -> Recipe:
    """The recipe of a YAML file or a shipped recipe, with some options changed."""
    given = overridden(read_recipe_file(name), changes)
    return make_recipe(**{name: value for name, value in given.items() if name in _RECIPE_FIELDS})


def options_of(recipe: Recipe) -> dict[str, Any]:
    """The options, by name, that make `tricore train` use this recipe: those in which it differs from the defaults."""
    values, architecture = recipe.options(), recipe.model.architecture
    chosen = {name: values[name] for name in ("track", "text", "examples", "init_from") if values[name] is not None}
    if recipe.examples is not None and recipe.tokenizer is not None:
        chosen["tokenizer"] = recipe.tokenizer
    if recipe.init_from is not None and recipe.max_epochs is None and recipe.minutes is None:
        chosen["steps"] = recipe.steps
    defaults = _defaults(chosen | {"model": {"architecture": architecture}}).options()
    defaults |= {"model.architecture": "tricore"}
    if recipe.init_from is not None and (recipe.minutes is not None or recipe.steps != defaults["steps"]):
        defaults["max_epochs"] = None
    if recipe.minutes is not None:
        del values["steps"]
    if recipe.is_task:
        defaults["mixed_precision"] = recipe.mixed_precision and "no"
    settable = {f"model.{x}" for x in (RETUNABLE if recipe.init_from else settings_of(architecture))}
    names = [name for name in values if name in settable or not name.startswith("model.")]
    return chosen | {name: values[name] for name in names if values[name] != defaults[name]}
