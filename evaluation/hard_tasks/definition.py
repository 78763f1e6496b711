"""The recipes that are run, and their seeds. Each is a setup with one arm."""

from evaluation.comparison import SEEDS, Arm, Study
from tricore_hf.train.presets import load_recipe
from tricore_hf.train.recipe import Recipe

WITHOUT_ROLES = [f"no_roles_{track}" for track in ("two_hop", "four_hop", "infix", "mutation")]
MQAR = ["mqar_64", "mqar_90", "mqar_128", "mqar_long"]
EXPERIMENTS = [*WITHOUT_ROLES, "sixteen_hop", *MQAR]
_SEED_COUNTS = dict.fromkeys(WITHOUT_ROLES, 5) | {"sixteen_hop": 3, "mqar_64": 3}


def arms(name: str) -> dict[str, Arm]:
    head_dim = name.removeprefix("mqar_")
    recipe = Recipe.for_track("mqar").changed({"head_dim": int(head_dim)}) if head_dim.isdigit() else load_recipe(name)
    recipe = recipe.changed(evaluations=0, mixed_precision="bf16" if name in MQAR else "no")
    return {"tricore": Arm("TriCore", recipe, SEEDS[: _SEED_COUNTS.get(name, 1)])}


STUDY = Study("hard_tasks", arms)
