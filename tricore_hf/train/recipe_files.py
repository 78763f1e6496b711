"""The options of a run, as typed on a command line or written in a YAML file."""

from dataclasses import fields
from pathlib import Path

from jsonargparse import ArgumentError, ArgumentParser

from tricore_hf.data.corpus.options import TextOptions
from tricore_hf.data.examples.options import ExampleOptions
from tricore_hf.train.model_recipe import ModelRecipe
from tricore_hf.train.protocols import TEXT_MODEL, Settings
from tricore_hf.train.recipe import (
    HubOptions,
    OptimizerOptions,
    RunOptions,
    ScheduleOptions,
    SpeedOptions,
    TrackOptions,
)

SHIPPED_RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}
_GROUPS: tuple[type, ...] = (TextOptions, ExampleOptions, TrackOptions, ScheduleOptions, OptimizerOptions, SpeedOptions)
_GROUPS += (RunOptions, HubOptions)
_EVERYDAY = {"text", "train_tokenizer", "track", "init_from", "steps", "minutes", "resume", "overwrite", "device"}
_EVERYDAY |= {"examples"}


def add_options(parser: ArgumentParser) -> None:
    """The everyday options come first, and then the rest by group."""
    parser.add_argument("--output_dir", type=str, help="The folder for the model and its run record.")
    for group in _GROUPS:
        parser.add_class_arguments(
            group, skip={x.name for x in fields(group) if x.name not in _EVERYDAY}, as_group=False
        )
    for group in _GROUPS:
        parser.add_class_arguments(group, skip={*_EVERYDAY, "output_dir"})
    parser.add_class_arguments(ModelRecipe, "model", default=TEXT_MODEL)


def read_recipe_file(name: str | Path) -> Settings:
    """The options in a YAML file, or in the shipped recipe of that name."""
    path = Path(name).expanduser()
    if not path.exists() or path.is_dir():
        if (stem := str(name).removesuffix(".yaml")) not in SHIPPED_RECIPES:
            raise FileNotFoundError(f"No such recipe file: {name}. The package has {', '.join(SHIPPED_RECIPES)}.")
        path = SHIPPED_RECIPES[stem]
    parser = ArgumentParser(exit_on_error=False)
    add_options(parser)
    try:
        return parser.parse_string(path.read_text(encoding="utf-8-sig"), defaults=False).as_dict()
    except (ArgumentError, UnicodeDecodeError) as error:
        raise ValueError(f"Cannot read the recipe {name}: {str(error).splitlines()[0]}") from error
