"""What all the kernels share: the constants of `ops_tricore`, `unit` and its gradient, and the launch."""

from typing import Any

import torch
import triton
import triton.language as tl

from tricore_hf import ops_tricore

INTERPRETED = triton.knobs.runtime.interpret

PAD = tl.constexpr(ops_tricore.PAD)
START = tl.constexpr(ops_tricore.START)
RESET_TRACE = tl.constexpr(ops_tricore.RESET_TRACE)
OFFSET_SCALE = tl.constexpr(ops_tricore.OFFSET_SCALE)
SQUARED_UNIT_EPS = tl.constexpr(ops_tricore.UNIT_EPS**2)


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any) -> None:
    """Grids have one axis, because CUDA allows only 65,535 programs along the others."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)


@triton.jit
def unit(x):
    """Each row over its norm, and the column of factors that did it."""
    squared_norm = tl.sum(x * x, 1, keep_dims=True)
    factor = tl.rsqrt(tl.where(squared_norm > SQUARED_UNIT_EPS, squared_norm, float("inf")))
    return x * factor, factor


@triton.jit
def unit_backward(grad, result, factor):
    return factor * (grad - result * tl.sum(result * grad, 1, keep_dims=True))
