"""Muon (Jordan and others, 2024), with all matrices of one shape orthogonalised as one batch.

`torch.optim.Muon` takes them one at a time and always in bf16, and reads its learning rate on the host. For a small
model that is hundreds of tiny products a step, which are very slow on a CPU without bf16 and cannot join a CUDA graph.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tricore_hf.train.sharding import applied_to_whole

MOMENTUM = 0.95
_POLYNOMIAL = (3.4445, -4.775, 2.0315)  # five rounds of it bring all but the least singular values near 1
# How many rounds in turn share one Gram matrix. Each multiplies its rounding error by 12: three can diverge in bf16.
_SHARED_ROUNDS = {torch.float32: (5,), torch.bfloat16: (2, 1, 2)}
_SEPARATE_ROUNDS = (1, 1, 1, 1, 1)


def _rounds_as_one_matrix(gram: Tensor, rounds: int) -> Tensor:
    """Q such that those rounds take X to Q·X, from the Gram matrix X·Xᵀ alone."""
    linear, cubic, quintic = _POLYNOMIAL
    factor = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    return factor if rounds == 1 else _rounds_as_one_matrix(factor @ gram @ factor.mT, rounds - 1) @ factor


def orthogonalised(matrices: Tensor) -> Tensor:
    """[count, rows, columns] with singular values near 1, by Newton-Schulz iteration."""
    _count, rows, columns = matrices.shape
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    # Sharing a Gram matrix trades two products along the long side for three small square ones.
    for rounds in _SHARED_ROUNDS[x.dtype] if 2 * max(rows, columns) > 3 * min(rows, columns) else _SEPARATE_ROUNDS:
        if rows > columns:
            x = x @ _rounds_as_one_matrix(x.mT @ x, rounds).mT
        else:
            x = _rounds_as_one_matrix(x @ x.mT, rounds) @ x
    return x


class Muon(Optimizer):
    """Its updates are scaled to the size of AdamW's, so that the two can share a learning rate and a weight decay."""

    def __init__(self, matrices: Sequence[Tensor], lr: float | Tensor, weight_decay: float, dtype: torch.dtype) -> None:
        shapes = dict.fromkeys(x.shape for x in matrices)
        groups = [{"params": [x for x in matrices if x.shape == shape]} for shape in shapes]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if weights := [x for x in group["params"] if x.grad is not None]:
                self._update(weights, group["lr"], group["weight_decay"])

    def _update(self, weights: list[Any], rate: Any, weight_decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        gradients, averages = [x.grad for x in weights], [self.state[x]["momentum_buffer"] for x in weights]
        torch._foreach_lerp_(averages, gradients, 1 - MOMENTUM)
        directions = torch.stack(torch._foreach_lerp(gradients, averages, MOMENTUM))  # Nesterov's look ahead
        updates = applied_to_whole(orthogonalised, directions.to(self.dtype)).to(directions.dtype)
        updates *= rate * 0.2 * math.sqrt(max(weights[0].shape))
        torch._foreach_mul_(weights, 1 - rate * weight_decay)
        torch._foreach_sub_(weights, updates.unbind())
