"""Fast implementations of the operators in `ops_tricore`: Numba for CPUs and Triton for GPUs."""

import importlib
from importlib import metadata

import torch
from packaging.specifiers import SpecifierSet

from tricore_hf.kernels.custom_ops import FAILED
from tricore_hf.ops_tricore import Operators

__all__ = ["FAILED", "INTERFACE", "automatic_choice", "load"]

INTERFACE = 1
# The SIMD layer builds on `numba.core`, which any release may change. pyproject.toml has the same range.
TESTED_NUMBA = ">=0.68,<0.69"


def automatic_choice(device: torch.device) -> str:
    """The backend that has passed the conformance suite on this kind of device."""
    if device.type == "cpu":
        try:
            version = metadata.version("numba")
        except metadata.PackageNotFoundError as error:
            raise RuntimeError("numba is not installed") from error
        if not SpecifierSet(TESTED_NUMBA).contains(version, prereleases=True):
            raise RuntimeError(f"the kernels have been checked with numba{TESTED_NUMBA}, and this is {version}")
        return "numba"
    if device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0):
        return "triton"
    raise RuntimeError("no kernels have been checked on this kind of device")


def load(name: str, device: torch.device) -> Operators:
    """A backend's operators. Raises RuntimeError with the reason if they cannot run on this device."""
    try:
        backend = importlib.import_module(f"{__name__}.{name}_backend")
    except Exception as error:  # a library that has changed can fail in any way
        raise RuntimeError(f"{name} does not import ({error!r})") from error
    backend.check_device(device)
    return backend.OPERATORS
