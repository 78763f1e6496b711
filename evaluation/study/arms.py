"""The arms of the study: which recipes run on which tracks."""

from typing import Any

from evaluation.study import published
from tricore_hf.configuration_tricore import REFERENCE_SETTINGS
from tricore_hf.data.tasks.tracks import TRACKS
from tricore_hf.train.recipe import Recipe

SEEDS = (42, 100, 2026, 1, 2)
STUDIED_TRACKS = [name for name in TRACKS if name != "mqar"]  # which has its own measure and peers
ABLATIONS: dict[str, dict[str, Any]] = {
    "no_engine_1": {"enable_surprise_gate": False},
    "no_engine_2": {"enable_fast_weight": False},
    "no_engine_3": {"enable_adaptive_loop": False},
    "hebbian": {"enable_delta_rule": False},
    "max_loops_1": {"max_loops": 1},
    "max_loops_2": {"max_loops": 2},
}
LABELS = {
    "default": "Our defaults",
    "no_roles": "Ours without roles",
    "reference": "Reference's settings",
    "no_engine_1": "No Engine I",
    "no_engine_2": "No Engine II",
    "no_engine_3": "No Engine III",
    "hebbian": "Hebbian write",
    "max_loops_1": "max_loops=1",
    "max_loops_2": "max_loops=2",
    "capacity": "Ours, trained at each size",
    "gpt2": "GPT-2",
    "gpt2_long": "GPT-2, longer run",
}


def arms_of(track: str) -> list[str]:
    """In the order of running: GPT-2's longer run is sized by the default arm's time."""
    without_roles = ["no_roles"] if TRACKS[track] else []
    ablations = [arm for arm in published.ACCURACY.get(track, ()) if arm in ABLATIONS]
    return ["default", *without_roles, "reference", *ablations, "gpt2", "gpt2_long"]


def capacity_recipes() -> list[Recipe]:
    """The mutation track's model and protocol on ever more variables, with as many names as each needs."""
    tasks = ({"variables": count, "tier_size": max(16, count)} for count in (4, 8, 16, 24, 32, 48))
    return [Recipe.for_track("mutation").changed(task=task) for task in tasks]


def tricore_recipe(track: str, arm: str) -> Recipe:
    recipe = Recipe.for_track(track)
    if arm == "default":
        return recipe
    if arm == "no_roles":
        return recipe.changed({"discover_roles": False})
    settings = REFERENCE_SETTINGS | {"use_token_gate_table": True} | ({} if arm == "reference" else ABLATIONS[arm])
    return recipe.changed(settings, decay_all_weights=True)
