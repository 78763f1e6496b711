"""Fast implementations of the operators in `ops_tricore`: Numba for CPUs and Triton for GPUs."""

import importlib

import torch

from tricore_hf.ops_tricore import Operators

INTERFACE = 1


def automatic_choice(device: torch.device) -> str:
    """The backend that has passed the conformance suite on this kind of device."""
    if device.type == "cpu":
        return "numba"
    if device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0):
        return "triton"
    raise RuntimeError("no kernels have been checked on this kind of device")


def load(name: str, device: torch.device) -> Operators:
    """A backend's operators. Raises RuntimeError with the reason if they cannot run on this device."""
    try:
        backend = importlib.import_module(f"{__name__}.{name}_backend")
    except ImportError as error:
        raise RuntimeError(f"{name} does not import ({error})") from error
    backend.check_device(device)
    return backend.OPERATORS
