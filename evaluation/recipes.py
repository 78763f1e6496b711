"""The project's own recipes, read as `tricore train` reads them."""

from evaluation.records import ROOT
from tricore_hf.commands.parser import Parser
from tricore_hf.commands.train import parse
from tricore_hf.train.recipe import Recipe

RECIPES = ROOT / "training" / "recipes"


def read_recipe(name: str, *options: str) -> Recipe:
    return parse(Parser(), ["--config", str(RECIPES / f"{name}.yaml"), *options])[0]
