"""The tasks by name: those of the built-in tracks, and users' own."""

import importlib
import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

from tricore_hf.data.tasks.chains import Chains
from tricore_hf.data.tasks.mqar import Mqar
from tricore_hf.data.tasks.programs import Bytecode, Infix, Mutation
from tricore_hf.data.tasks.task import Task

SOURCE_CODE_CONTEXT = 96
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
    return replace(task, **parameters or {})
