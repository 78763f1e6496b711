"""A run's whole state in one safetensors file, from which it goes on exactly. Nothing in it is pickled."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tricore_hf.configuration_tricore import FORMAT_VERSION, check_format_version
from tricore_hf.train.files import staging
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import Record
from tricore_hf.train.step import Stepper

_HEADER = "tricore_training"


@dataclass
class Progress:
    """The schedule and the position in the data both follow from `step`."""

    step: int = 0
    seconds: float = 0.0
    history: list[Record] = field(default_factory=list)


def whole(tensor: Tensor) -> Tensor:
    """On the CPU, and gathered if FSDP has sharded it. Every process must call this."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().contiguous()


def _placed_like(parameter: Any, tensor: Tensor) -> Tensor:
    tensor = tensor.to(parameter.device, copy=True)  # a copy, so that nothing keeps the file mapped
    if not hasattr(parameter, "full_tensor") or tensor.ndim == 0:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements)


def _generators(device: torch.device) -> dict[str, Any]:
    return {"cpu": torch} | ({} if device.type == "cpu" else {device.type: torch.get_device_module(device)})


def save_checkpoint(path: Path, stepper: Stepper, progress: Progress, data_fingerprint: str) -> None:
    """Every process calls this, and the first one writes. The last checkpoint stays unless this one is whole."""
    accelerator, tensors = stepper.accelerator, {}
    for name, parameter in accelerator.unwrap_model(stepper.model).named_parameters():
        tensors[f"model/{name}"] = whole(parameter)
        for key, value in stepper.optimizer.state.get(parameter, {}).items():
            tensors[f"optimizer/{name}/{key}"] = whole(value)
    if not all(x.isfinite().all() for x in tensors.values()):
        raise FloatingPointError(f"The weights or the optimizer's state are not finite after step {progress.step}.")
    for kind, module in _generators(accelerator.device).items():
        tensors[f"random/{kind}"] = accelerator.gather(module.get_rng_state()[None].to(accelerator.device)).cpu()
    header = {
        "format_version": FORMAT_VERSION,
        "recipe": asdict(stepper.recipe),
        "data_fingerprint": data_fingerprint,
        "progress": asdict(progress),
        "scaler": None if accelerator.scaler is None else accelerator.scaler.state_dict(),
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


def load_checkpoint(path: Path, stepper: Stepper, data_fingerprint: str) -> Progress:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            check_format_version(header["format_version"], f"The checkpoint {path}")
            stepper.recipe.check_continues(Recipe.from_dict(header["recipe"]))
            if header["data_fingerprint"] != data_fingerprint:
                raise ValueError(f"Cannot resume: the training data has changed since {path} was written.")
            _restore({name: file.get_tensor(name) for name in file.keys()}, stepper)  # noqa: SIM118
    except (SafetensorError, KeyError) as error:
        raise ValueError(f"The checkpoint {path} is truncated or damaged: {error!r}") from error
    if stepper.accelerator.scaler is not None:
        stepper.accelerator.scaler.load_state_dict(header["scaler"])
    return Progress(**header["progress"])


@torch.no_grad()
def _restore(tensors: dict[str, Tensor], stepper: Stepper) -> None:
    accelerator = stepper.accelerator
    for name, parameter in accelerator.unwrap_model(stepper.model).named_parameters():
        parameter.copy_(_placed_like(parameter, tensors[f"model/{name}"]))
        prefix = f"optimizer/{name}/"
        stepper.optimizer.state[parameter] = {
            key.removeprefix(prefix): _placed_like(parameter, x) for key, x in tensors.items() if key.startswith(prefix)
        }
    for kind, module in _generators(accelerator.device).items():
        states = tensors.get(f"random/{kind}", ())
        if accelerator.process_index < len(states):  # a run may go on with more processes, or on another device
            module.set_rng_state(states[accelerator.process_index].clone())
