"""Launches the memory's kernels."""

from typing import Any

from torch import Tensor

from tricore_hf.kernels.numba_backend import memory_backward, memory_forward
from tricore_hf.kernels.numba_backend.launch import launch
from tricore_hf.kernels.numba_backend.memory_chunks import CHUNK
from tricore_hf.kernels.numba_backend.threads import thread_count

LONGEST_STEPPED_ROW = 3
# Rows share one gradient of the hops in groups. That fixes the order of sums, so it must not follow the threads.
FEWEST_BACKWARD_TASKS = 32
TOKENS_PER_GROUP = 1024


def _sizes_and_threads(values: Tensor, hops: Tensor) -> tuple[dict[str, int], int]:
    batch, length, heads, size = values.shape
    hop_count = hops.shape[0]
    sizes = {"batch": batch, "length": length, "heads": heads, "hops": hop_count, "reads": hop_count + 1, "SIZE": size}
    products = (2 * hop_count + 3) * size * (size + CHUNK)
    return sizes, thread_count(batch * heads * (length + CHUNK // 2) * products)


def forward(*arguments: Any) -> None:
    values, hops, state = arguments[1], arguments[5], arguments[7]
    sizes, threads = _sizes_and_threads(values, hops)
    kernel = memory_forward.by_tokens if sizes["length"] <= LONGEST_STEPPED_ROW else memory_forward.by_chunks
    launch(kernel, arguments[:10], arguments[10:], state.dtype, sizes, sizes["batch"] * sizes["heads"], threads)


def backward(*arguments: Any) -> None:
    values, hops, state = arguments[1], arguments[5], arguments[7]
    sizes, threads = _sizes_and_threads(values, hops)
    batch, length, heads, _size = values.shape
    groups = min(batch, max(-(-FEWEST_BACKWARD_TASKS // heads), batch * length // TOKENS_PER_GROUP))
    sizes |= {"groups": groups, "workers": min(threads, groups * heads), "chunks": -(-length // CHUNK), "CHUNK": CHUNK}
    inputs, grads = arguments[:10] + arguments[12:14], arguments[14:]  # the outputs are not needed
    launch(
        memory_backward.by_chunks,
        inputs,
        grads,
        state.dtype,
        sizes,
        groups * heads,
        threads,
        memory_backward.sum_shares,
    )
