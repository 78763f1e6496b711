"""A run's whole state in one safetensors file, from which it goes on exactly. Nothing in it is pickled."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from tricore_hf.configuration_tricore import check_format_version
from tricore_hf.train.files import staging
from tricore_hf.train.pieces import random_modules
from tricore_hf.train.record import Record
from tricore_hf.train.sharding import placed_like, whole
from tricore_hf.train.step import Stepper

CHECKPOINT_VERSION = 3
_HEADER = "tricore_training"


@dataclass
class Progress:
    """The schedule and the position in the data both follow from `step`."""

    step: int = 0
    seconds: float = 0.0
    tokens: int = 0  # that were read, where steps differ in them
    history: list[Record] = field(default_factory=list)
    first_loss: float = 0.0
    parent: Record | None = None  # the name and the digest of the model that the run started from
    branch_step: int | None = None  # where the hold schedule began to fall
    best: Record | None = None  # the step and the error of the best validation, if the recipe keeps it
    best_weights: dict[str, Tensor] = field(default_factory=dict)


def save_checkpoint(path: Path, stepper: Stepper, progress: Progress, data_fingerprint: str) -> None:
    """Every process calls this, and the first one writes. The last checkpoint stays unless this one is whole."""
    accelerator, tensors = stepper.accelerator, {f"best/{name}": x for name, x in progress.best_weights.items()}
    for name, parameter in accelerator.unwrap_model(stepper.model).named_parameters():
        tensors[f"model/{name}"] = whole(parameter)
        for key, value in stepper.optimizer.state.get(parameter, {}).items():
            tensors[f"optimizer/{name}/{key}"] = whole(value)
    if not all(x.isfinite().all() for x in tensors.values()):
        raise FloatingPointError(f"The run diverged: its weights or moments are not finite after step {progress.step}.")
    for place, state in enumerate(stepper.carried or ()):
        tensors[f"carried/{place}"] = accelerator.gather(state).cpu()
    for kind, module in random_modules(accelerator.device).items():
        tensors[f"random/{kind}"] = accelerator.gather(module.get_rng_state()[None].to(accelerator.device)).cpu()
    header = {
        "format_version": CHECKPOINT_VERSION,
        "recipe": asdict(stepper.recipe),
        "data_fingerprint": data_fingerprint,
        "progress": asdict(replace(progress, best_weights={})),
        "scaler": stepper.scaler.state_dict(),
    }
    if accelerator.is_main_process:
        with staging(path.parent) as scratch:
            save_file(tensors, scratch / path.name, {_HEADER: json.dumps(header)})


def is_foreign(path: Path) -> bool:
    """Whether it is a sound safetensors file, but no checkpoint of ours."""
    try:
        with safe_open(path, "pt") as file:
            return _HEADER not in (file.metadata() or {})
    except SafetensorError:
        return False


def read_header(path: Path) -> Record:
    """A checkpoint's recipe, data fingerprint and progress."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"The checkpoint {path} is truncated or damaged: {error!r}") from error
    check_format_version(header["format_version"], f"The checkpoint {path}", CHECKPOINT_VERSION)
    return header


def load_checkpoint(path: Path, stepper: Stepper, data_fingerprint: str) -> Progress:
    """Put a checkpoint's state into the stepper. The caller has checked that their recipes belong together."""
    header = read_header(path)
    if header["data_fingerprint"] != data_fingerprint:
        raise ValueError(f"Cannot resume: the training data has changed since {path} was written.")
    tensors = load_file(path)
    try:
        _restore(tensors, stepper)
    except KeyError as error:
        raise ValueError(f"The checkpoint {path} is truncated or damaged: {error!r}") from error
    if header["scaler"]:
        stepper.scaler.load_state_dict(header["scaler"])
    best_weights = {name: x.clone() for name, x in _under("best/", tensors).items()}
    return Progress(**header["progress"] | {"best_weights": best_weights})


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _restore(tensors: dict[str, Tensor], stepper: Stepper) -> None:
    accelerator = stepper.accelerator
    stepper.set_weights(_under("model/", tensors))
    for name, parameter in accelerator.unwrap_model(stepper.model).named_parameters():
        state = _under(f"optimizer/{name}/", tensors)
        stepper.optimizer.state[parameter] = {key: placed_like(parameter, x) for key, x in state.items()}
    if carried := _under("carried/", tensors):
        rows = (
            carried[str(i)].chunk(accelerator.num_processes)[accelerator.process_index] for i in range(len(carried))
        )
        stepper.carried = [x.to(accelerator.device, copy=True) for x in rows]
    for kind, module in random_modules(accelerator.device).items():
        states = tensors.get(f"random/{kind}", ())
        if accelerator.process_index < len(states):  # a run may go on with more processes, or on another device
            module.set_rng_state(states[accelerator.process_index].clone())
