"""The run-time choice of operators: TRICORE_BACKEND=auto|torch|numba|triton."""

import os

import torch
from transformers.utils import logging

from .ops_tricore import TORCH_OPERATORS, Operators

logger = logging.get_logger("transformers.tricore")

BACKENDS = ("auto", "torch", "numba", "triton")
# Checkpoints freeze a copy of this file, so it must recognise installed kernels whose signatures have moved on.
KERNEL_INTERFACE = 1

_operators: dict[str, Operators] = {"torch": TORCH_OPERATORS}
_resolved: dict[tuple[str, torch.device], str] = {}
_failed: set[str] = set()  # becomes the kernels' own record of the backends that stopped working


def _load_kernels(requested: str, device: torch.device) -> str:
    """Load a kernel backend and return its name, or raise RuntimeError with the reason that it cannot run."""
    global _failed
    try:
        from tricore_hf import kernels
    except ImportError as error:
        raise RuntimeError(f"the kernels come with the tricore_hf package ({error})") from error
    if kernels.INTERFACE != KERNEL_INTERFACE:
        raise RuntimeError(
            f"this model's code needs kernel interface {KERNEL_INTERFACE}, and tricore_hf has {kernels.INTERFACE}; "
            "import tricore_hf before loading the model to use the installed code"
        )
    name = kernels.automatic_choice(device) if requested == "auto" else requested
    _operators[name] = kernels.load(name, device)
    _failed = getattr(kernels, "FAILED", _failed)
    return name


def _resolve(requested: str, device: torch.device) -> str:
    if requested not in BACKENDS:
        raise ValueError(f"TRICORE_BACKEND is {requested!r}, and must be one of {', '.join(BACKENDS)}.")
    if requested == "torch":
        return requested
    try:
        return _load_kernels(requested, device)
    except RuntimeError as error:
        if requested != "auto":
            raise RuntimeError(f"TRICORE_BACKEND={requested} cannot run on {device}: {error}.") from error
        logger.warning(f"TriCore falls back to its slower torch operators on {device}: {error}.")
        return "torch"


@torch.compiler.assume_constant_result
def backend_name(device: torch.device) -> str:
    """The backend that runs tensors on this device. A compiled model keeps the one that it was traced with."""
    key = (os.environ.get("TRICORE_BACKEND") or "auto", device)
    if key not in _resolved:
        _resolved[key] = _resolve(*key)
    return "torch" if _resolved[key] in _failed and key[0] == "auto" else _resolved[key]


def operators_for(device: torch.device) -> Operators:
    return _operators[backend_name(device)]
