"""The run record: what was trained, on what, and how it scored."""

import json
import os
import platform
import subprocess
import tomllib
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from tricore_hf.backends_tricore import backend_name
from tricore_hf.cache_tricore import layer_state_shapes
from tricore_hf.run_files import RECORD_NAME, check_not_stopped

Record = dict[str, Any]
_CHECKOUT = Path(__file__).resolve().parents[2]
# What can change a result. A study adds to its own records as it goes, and that must not mark the later ones.
_CODE = ("tricore_hf", "training", "evaluation", "pyproject.toml", ":(exclude)evaluation/results")


def commit() -> str | None:
    """The commit of this package's checkout, ending in -dirty if the code differs from it. None outside a checkout.

    TRICORE_COMMIT overrides it, for a copy of the tree that has no .git.
    """
    return os.environ.get("TRICORE_COMMIT") or _commit_of(_CHECKOUT)


@cache  # the code that runs is the code that was imported, whatever is committed later
def _commit_of(root: Path) -> str | None:
    def git(*arguments: str) -> str:
        # Named outright, or git would search the folders above, and find a project that holds the environment.
        command = ["git", "--no-optional-locks", f"--git-dir={root / '.git'}", f"--work-tree={root}", *arguments]
        return subprocess.check_output(command, cwd=root, text=True, errors="replace", stderr=subprocess.DEVNULL)

    try:
        if tomllib.loads(git("show", "HEAD:pyproject.toml"))["project"]["name"] != "tricore-hf":
            return None
        is_dirty = bool(git("status", "--porcelain", "--untracked-files=normal", "--", *_CODE))
        return git("rev-parse", "--short=12", "HEAD").strip() + "-dirty" * is_dirty
    except (OSError, subprocess.CalledProcessError, tomllib.TOMLDecodeError, KeyError):
        return None


def versions(*more_packages: str) -> dict[str, str]:
    import tricore_hf

    found = {"python": platform.python_version(), "tricore_hf": tricore_hf.__version__}
    for package in ("torch", "transformers", "accelerate", "numba", "triton", *more_packages):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    vectors = torch.backends.cpu.get_cpu_capability()  # virtual machines give one name to very different processors
    return f"{torch.cpu.get_capabilities()['cpu_name']} with {vectors}, {torch.get_num_threads()} threads"


def describe_model(model: PreTrainedModel) -> Record:
    """Its size; for TriCore also the backend, and the bytes of one sequence's state."""
    description: Record = {"parameters": model.num_parameters(), "backend": None, "state_bytes": None}
    if model.config.model_type == "tricore":
        numbers = sum(torch.Size(shape).numel() for shape in layer_state_shapes(model.config, 1))
        description["backend"] = backend_name(model.device)
        description["state_bytes"] = 4 * numbers * model.config.num_hidden_layers
    return description


def steps_taken(record: Record) -> int:
    """A budget of minutes or epochs sets them in the place of the recipe. Version 0.1 had no such budgets."""
    return record.get("steps") or record["recipe"]["steps"]


def read_record(run: str | Path) -> Record:
    run = os.path.expanduser(run)
    check_not_stopped(run)
    path = Path(run, RECORD_NAME)
    if not os.path.isdir(run):
        raise FileNotFoundError(f"No such folder: {run}. Name a run on this machine, since the Hub has no run records.")
    if not path.is_file():
        raise FileNotFoundError(f"{run} is not a finished training run: it has no {RECORD_NAME}.")
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    if not (isinstance(record, dict) and record.keys() >= {"recipe", "metrics", "files"}):
        raise ValueError(f"{path} is not the record of a TriCore training run.")
    return record
