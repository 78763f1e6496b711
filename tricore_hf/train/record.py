"""The run record: what was trained, on what, and how it scored."""

import json
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from tricore_hf.backends_tricore import backend_name
from tricore_hf.cache_tricore import layer_state_shapes

RECORD_NAME = "run.json"
CHECKPOINT_NAME = "checkpoint.safetensors"
Record = dict[str, Any]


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
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"


def describe_model(model: PreTrainedModel) -> Record:
    """Its size; for TriCore also the backend, and the bytes of one sequence's state."""
    description: Record = {"parameters": model.num_parameters(), "backend": None, "state_bytes": None}
    if model.config.model_type == "tricore":
        numbers = sum(torch.Size(shape).numel() for shape in layer_state_shapes(model.config, 1))
        description["backend"] = backend_name(model.device)
        description["state_bytes"] = 4 * numbers * model.config.num_hidden_layers
    return description


def check_not_stopped(run: str | Path) -> None:
    if Path(run, CHECKPOINT_NAME).exists() and not Path(run, RECORD_NAME).exists():
        raise FileNotFoundError(f"The run in {run} has not finished. Go on with it: tricore train … --resume.")


def read_record(run: str | Path) -> Record:
    check_not_stopped(run)
    path = Path(run, RECORD_NAME)
    if not path.is_file():
        raise FileNotFoundError(f"{run} is not a finished training run: it has no {RECORD_NAME}.")
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    if not (isinstance(record, dict) and record.keys() >= {"recipe", "metrics", "files"}):
        raise ValueError(f"{path} is not the record of a TriCore training run.")
    return record
