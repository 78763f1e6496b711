"""The models that are trained for each task, and the lengths that each is scored at."""

import hashlib
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from evaluation.comparison import SEEDS, Arm, Study, Sweep
from evaluation.records import Row
from tricore_hf.train.card import ARCHITECTURE_NAMES
from tricore_hf.train.card_text import without_paths
from tricore_hf.train.loop import Training
from tricore_hf.train.presets import load_recipe
from tricore_hf.train.recipe import Recipe, RunOptions
from tricore_hf.train.run import train

TASKS = [f"qa{number}" for number in range(1, 6)]
PLAIN_TASKS = [f"qa{number}" for number in range(1, 21)]
READER = "reader"  # one model for all of TASKS
SHIPPED_READER = "tricore-reader"
_WITH_BASELINES, _WITH_ABLATIONS = ("qa1", "qa2"), "qa2"
TUNED = "tuned"  # the arm of a task's own model, which starts from the shipped reader
FROM_SCRATCH = "qa2"  # but for this task, on which the tuned reader did worse in validation
# The reader's 55 minutes and the tuning make an hour. Models that are compared from scratch get less.
MINUTES = {TUNED: 5, FROM_SCRATCH: 30, "compared": 12, "trial": 3, "plain": 5}
_TUNING: Row = {
    "init_from": SHIPPED_READER,
    "train_tokenizer": None,
    "background_tokens": [64, 256, 256, 768, 768],
    "learning_rate": 0.002,
    "keep_best": False,
    "evaluations": 0,
}


class Length(NamedTuple):
    tokens: int
    samples: int


LENGTHS = {
    "0K": Length(0, 500),
    "1K": Length(1000, 200),
    "16K": Length(16_000, 200),
    "128K": Length(128_000, 100),
    "1M": Length(1_000_000, 50),
    "10M": Length(10_000_000, 20),
}
# GPT-2 has no positions past its training, and Transformers' Gated DeltaNet must hold a whole sample at once.
_LONGEST = {"gpt2": "1K", "gated_deltanet": "128K", "mamba2": "1M", "tricore": "1M", TUNED: "10M"}
# Means over qa1 to qa5, in percent, from the figure in Kuratov et al. (2024), arXiv 2406.10149.
PUBLISHED: dict[str, dict[str, float]] = {
    "ARMT, 137M, fine-tuned": {"0K": 99, "16K": 98, "128K": 97, "1M": 93, "10M": 77},
    "Mamba, 130M, fine-tuned": {"0K": 98, "16K": 98, "128K": 93},
    "RMT, 137M, fine-tuned": {"0K": 99, "16K": 86, "128K": 59, "1M": 43, "10M": 34},
    "GPT-4, prompted": {"0K": 87, "16K": 64, "128K": 36},
}
ABLATIONS: dict[str, tuple[str, Row]] = {
    "no_threshold": ("Without the threshold", {"model": {"write_threshold": 0.0}}),
    "no_penalty": ("Without the penalty", {"model": {"write_penalty": 0.0}, "background_penalty": 1.0}),
    "even_penalty": ("Without the higher penalty in the background", {"background_penalty": 1.0}),
    "lasting_first_layer": (
        "With a first layer that does not decay",
        {"model": {"layer_decay_init": None, "fixed_decay_layers": None}},
    ),
    "no_lookalikes": ("Without lookalikes in the background", {"background_lookalikes": 0.0}),
    "no_splices": ("Without splices among the lookalikes", {"background_splices": 0.0}),
    "no_hops": ("Without the extra hop", {"model": {"max_loops": 0}}),
    "two_hops": ("With two extra hops", {"model": {"max_loops": 2}}),
}
# At the recipe's width and depth. Mamba-2 has no MLPs, so it gets twice the layers.
_BASELINES: dict[str, Row] = {"gated_deltanet": {}, "mamba2": {"head_dim": 32, "num_hidden_layers": 8}, "gpt2": {}}


def tasks_of(setup: Row) -> list[str]:
    return TASKS if setup["task"] == READER else [setup["task"]]


def lengths_of(setup: Row, arm: str) -> list[str]:
    names = list(LENGTHS)
    longest = _LONGEST.get(arm, "128K")  # for an ablation
    return names[: names.index(longest) + 1] if setup["background"] else names[:1]


def run_folder(data: Path, recipe: Recipe) -> Path:
    """Beside the folder of the examples, and named after everything that decides the run."""
    settings = asdict(recipe) | {"mixed_precision": None, "cuda_graph": None}
    digest = hashlib.sha256(json.dumps(without_paths(settings), sort_keys=True).encode()).hexdigest()
    return data.parent.parent / "models" / f"{data.name}-{recipe.model.architecture}-{recipe.seed}-{digest[:10]}"


def train_and_keep(training: Training) -> Row:
    """As `tricore train --resume` does, since a run takes an hour, and its weights are scored for hours more."""
    folder = run_folder(Path(str(training.recipe.examples)), training.recipe)
    record = train(training.recipe, RunOptions(str(folder), resume=True, progress=False))
    accuracy = record["metrics"].get("buried_exact_match", record["metrics"]["exact_match"])
    kept = {name: x for name, x in record.items() if name not in ("files", "file_digests")}
    return kept | {"validation": {"accuracy": accuracy}, "folder": folder.name}


def arms(task: str, examples: str, background: str | None) -> dict[str, Arm]:
    """Without a background this is plain bAbI."""

    def recipe(**changes: Any) -> Recipe:
        return load_recipe("babilong", examples=examples, background=background, mixed_precision="no", **changes)

    arm = partial(Arm, probe=train_and_keep)
    if background is None:
        plain = recipe(background_tokens=None, background_penalty=1.0, background_splices=0.0, minutes=MINUTES["plain"])
        return {"tricore": arm("TriCore", plain, priority=3)}
    if task == READER:
        return {"tricore": arm("TriCore", recipe(background_splices=0.0))}
    own = recipe(minutes=MINUTES[task]) if task == FROM_SCRATCH else recipe(**_TUNING, minutes=MINUTES[TUNED])
    found = {TUNED: arm("TriCore", own)}
    ours = recipe(minutes=MINUTES["compared"])
    if task in _WITH_BASELINES:
        found["tricore"] = arm("TriCore", ours, SEEDS[: 3 if task == _WITH_ABLATIONS else 1], priority=1)
        for name, shape in _BASELINES.items():
            theirs = recipe(minutes=ours.minutes, model=shape | {"architecture": name})
            sweep = Sweep(theirs.changed(minutes=MINUTES["trial"]), 3.0, train_and_keep)
            found[name] = arm(ARCHITECTURE_NAMES[name], theirs, sweep=sweep, priority=2)
    for name, (label, changes) in ABLATIONS.items() if task == _WITH_ABLATIONS else ():
        found[f"ablation:{name}"] = arm(label, ours.changed(**changes), priority=2.5)
    return found


STUDY = Study("babilong", arms)
