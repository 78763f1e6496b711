"""The recipes that are run, and their seeds."""

from evaluation.recipes import read_recipe
from evaluation.study.arms import SEEDS
from tricore_hf.train.recipe import Recipe

WITHOUT_ROLES = ("two_hop", "four_hop", "infix", "mutation")
MQAR_HEAD_SIZES = {64: SEEDS[:3], 90: SEEDS[:1], 128: SEEDS[:1]}


def experiments() -> dict[str, tuple[Recipe, tuple[int, ...]]]:
    found = {f"no_roles_{track}": (read_recipe(f"no_roles_{track}"), SEEDS) for track in WITHOUT_ROLES}
    mqar = Recipe.for_track("mqar").changed(mixed_precision="bf16")
    return {
        **found,
        "sixteen_hop": (read_recipe("sixteen_hop"), SEEDS[:3]),
        **{f"mqar_{size}": (mqar.changed({"head_dim": size}), seeds) for size, seeds in MQAR_HEAD_SIZES.items()},
        "mqar_long": (read_recipe("mqar_long").changed(mixed_precision="bf16"), SEEDS[:1]),
    }
