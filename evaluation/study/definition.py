"""The tracks' study: which recipes run on which track."""

from functools import partial
from typing import Any

from evaluation.comparison import SEEDS, Arm, Study, Sweep
from evaluation.study import published
from evaluation.study.probes import RECALL_LENGTHS, train_and_probe
from tricore_hf.configuration_tricore import REFERENCE_SETTINGS
from tricore_hf.data.tasks.tracks import TRACKS
from tricore_hf.train.recipe import Recipe

STUDIED_TRACKS = [name for name in TRACKS if name != "mqar"]  # which has its own measure and baselines
ABLATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "no_engine_1": ("No gates", {"enable_surprise_gate": False}),
    "no_engine_2": ("No memory", {"enable_fast_weight": False}),
    "no_engine_3": ("No extra hops or MLP", {"enable_adaptive_loop": False}),
    "hebbian": ("Hebbian write", {"enable_delta_rule": False}),
    "max_loops_1": ("max_loops=1", {"max_loops": 1}),
    "max_loops_2": ("max_loops=2", {"max_loops": 2}),
}
LABELS = {
    "default": "TriCore",
    "no_roles": "TriCore without roles",
    "reference": "TriCore, the reference's settings",
    "gpt2": "GPT-2",
    "gpt2_long": "GPT-2, 4× the steps",
} | {name: label for name, (label, _) in ABLATIONS.items()}


def arms(track: str, longest_recall: int = RECALL_LENGTHS[-1]) -> dict[str, Arm]:
    ours, gpt2 = (Recipe.for_track(track, x).changed(evaluations=0, mixed_precision="no") for x in ("tricore", "gpt2"))
    theirs = ours.changed(REFERENCE_SETTINGS | {"use_token_gate_table": True}, decay_all_weights=True)
    recipes = {"default": ours, "no_roles": ours.changed({"discover_roles": False}), "reference": theirs}
    recipes |= {x: theirs.changed(ABLATIONS[x][1]) for x in published.ACCURACY.get(track, ()) if x in ABLATIONS}
    if ours.is_text:
        del recipes["no_roles"]
    probe = partial(train_and_probe, longest_recall=longest_recall)
    found = {name: Arm(LABELS[name], x, SEEDS, probe=partial(probe, arm=name)) for name, x in recipes.items()}
    found["gpt2"] = Arm(LABELS["gpt2"], gpt2, SEEDS, sweep := Sweep(gpt2, 3.0))
    found["gpt2_long"] = Arm(LABELS["gpt2_long"], gpt2.changed(steps=4 * gpt2.steps), sweep=sweep)
    for variables in (4, 8, 16, 24, 32, 48) if track == "mutation" else ():  # each is two facts
        crowded = ours.changed(task={"variables": variables, "tier_size": max(16, variables)})
        found[f"capacity:{2 * variables}"] = Arm("TriCore, trained at each size", crowded)
    return found


STUDY = Study("tracks", arms)
