"""Triton kernels for NVIDIA GPUs. docs/triton.md says how they work."""

import torch
from torch import Tensor

from tricore_hf import ops_tricore
from tricore_hf.kernels.custom_ops import define_operators
from tricore_hf.kernels.triton_backend import memory, surprise, trace
from tricore_hf.kernels.triton_backend.common import INTERPRETED

_FUSED = define_operators("triton", surprise.KERNEL, trace.KERNEL, memory.KERNEL)


def _memory(write_keys: Tensor, *arguments: Tensor | bool) -> tuple[Tensor, ...]:
    fits = write_keys.shape[-1] <= memory.largest_head(write_keys.dtype, write_keys.device)
    return (_FUSED if fits else ops_tricore.TORCH_OPERATORS).memory(write_keys, *arguments)


OPERATORS = _FUSED._replace(memory=_memory)


def check_device(device: torch.device) -> None:
    if device.type != "cuda" and not INTERPRETED:
        raise RuntimeError("the Triton kernels need a CUDA device, or TRITON_INTERPRET=1 set before Triton is imported")
