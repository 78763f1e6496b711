"""The least time for a token: that of reading its weights from memory."""

from functools import cache, partial

import torch
from torch import nn

from evaluation.timing import Call, SelfTimed, seconds_of

NAME = "memory's limit"
_BYTES = 2**29  # far more than the processor's caches hold


def bytes_per_token(model: nn.Module) -> int:
    """A token needs only one row of an embedding table. A head that is tied to it still counts."""
    modules = [x for x in model.modules() if not isinstance(x, nn.Embedding)]
    return sum(x.nbytes for x in {y for x in modules for y in (*x.parameters(False), *x.buffers(False))})


@cache
def _reads() -> list[Call]:
    matrix = torch.ones(_BYTES // 4096, 1024)
    flat = matrix.flatten()
    return [flat.sum, flat.amax, partial(flat.dot, flat), partial(matrix.mv, matrix[0])]


def limit(model: nn.Module, device: torch.device) -> SelfTimed:
    share = bytes_per_token(model) / _BYTES
    return SelfTimed(lambda: share * min(seconds_of(read, device) for read in _reads()))
