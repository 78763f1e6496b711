"""The operators as SIMD kernels for CPUs, compiled by Numba. docs/numba.md explains how they work."""

import numba
import torch

from tricore_hf.kernels.custom_ops import Kernel, define_operators
from tricore_hf.kernels.numba_backend import memory, surprise_scan, trace_scan

OPERATORS = define_operators(
    "numba", *(Kernel(module.forward, module.backward) for module in (surprise_scan, trace_scan, memory))
)


def check_device(device: torch.device) -> None:
    if device.type != "cpu":
        raise RuntimeError("the Numba kernels run only on CPUs")
    if getattr(numba.config, "DISABLE_JIT", False):
        raise RuntimeError("NUMBA_DISABLE_JIT is set, and the Numba kernels cannot be interpreted")
