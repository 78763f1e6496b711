"""The tasks by name: those of the built-in tracks, and users' own."""

import importlib
import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

import torch
from torch import Tensor

from tricore_hf.data.tasks.chains import Chains
from tricore_hf.data.tasks.mqar import Mqar
from tricore_hf.data.tasks.programs import Bytecode, Infix, Mutation
from tricore_hf.data.tasks.task import Task
from tricore_hf.loss_tricore import IGNORED_LABEL

SOURCE_CODE_CONTEXT = 96
_CHECKED_SAMPLES = 64
TRACKS: dict[str, Task | None] = {
    "two_hop": Chains(hops=2, chains=6, gap=16, tier_size=20),
    "bytecode": Bytecode(),
    "three_hop": Chains(hops=3, tier_size=15),
    "source_code": None,  # which is text
    "two_hop_small": Chains(hops=2, gap=8, tier_size=20),
    "infix": Infix(),
    "four_hop": Chains(hops=4, tier_size=19),
    "mutation": Mutation(),
    "eight_hop": Chains(hops=8, tier_size=16),
    "mqar": Mqar(),
}


def _users_task(name: str) -> Task:
    """`module:Class`, where the module is installed or is a file in the working directory."""
    module, _, class_name = name.partition(":")
    # A run names its task, and a run from a stranger must not get the code in its own folder imported.
    beside_us = [str(Path.cwd())] if module.isidentifier() and not Path("run.json").exists() else []
    sys.path += beside_us
    try:
        kind = getattr(importlib.import_module(module), class_name)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(
            f"Cannot import the task {name}: {error}. Name it as module:Class, where the module is installed or is a "
            ".py file in the working directory."
        ) from error
    finally:
        for folder in beside_us:
            sys.path.remove(folder)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise ValueError(f"{name} is not a subclass of tricore_hf.data.tasks.task.Task.")
    try:
        return kind()
    except TypeError as error:
        raise ValueError(f"Cannot make the task {name} with its default parameters: {error}") from error


def _check_samples(task: Task) -> None:
    """A mistake in a user's generator would otherwise surface deep in training, or as a wrong score."""
    samples = task.sample(_CHECKED_SAMPLES, 0)
    ids, targets = (samples.get(name) if isinstance(samples, Mapping) else None for name in ("input_ids", "targets"))
    if not (isinstance(ids, Tensor) and isinstance(targets, Tensor) and ids.dtype == targets.dtype == torch.long):
        raise ValueError(f"{task} must generate a dict with the int64 tensors input_ids and targets.")
    if ids.ndim != 2 or len(ids) != _CHECKED_SAMPLES or targets.shape != ids.shape:
        raise ValueError(
            f"{task} must generate input_ids and targets of one shape, [draws.count, length]. "
            f"For {_CHECKED_SAMPLES} samples it gave {list(ids.shape)} and {list(targets.shape)}."
        )
    is_scored, known = targets != IGNORED_LABEL, len(task.token_names())
    if len(counts := is_scored.sum(1).unique().tolist()) > 1 or counts == [0]:
        raise ValueError(f"{task} must give every sample the same number of targets, at least one. It gave {counts}.")
    if outside := [x for x in torch.cat([ids.flatten(), targets[is_scored]]).unique().tolist() if not 0 <= x < known]:
        raise ValueError(f"{task} generates the id {outside[0]}, but its token_names has only ids 0 to {known - 1}.")


def track_task(name: str) -> Task | None:
    if ":" in name:
        return _users_task(name)
    if name not in TRACKS:
        raise ValueError(f"There is no track {name!r}. The tracks are {', '.join(TRACKS)}, or your own module:Class.")
    return TRACKS[name]


def get_task(name: str, parameters: Mapping[str, int] | None = None) -> Task:
    """A synthetic track's task, with some of its parameters changed."""
    task = track_task(name)
    if task is None:
        raise ValueError(f"The {name} track is text, and has no task parameters.")
    known = [parameter.name for parameter in fields(task)]
    if unknown := sorted(set(parameters or ()) - set(known)):
        raise ValueError(f"The {name} track has no parameter {unknown[0]!r}. It has {', '.join(known)}.")
    task = replace(task, **parameters or {})
    if name not in TRACKS:
        _check_samples(task)
    return task
