"""Runs a compiled function on several threads at once: torch's own, wherever torch uses OpenMP."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# Multiply-adds, or work that takes as long, below which waking other threads costs more than it saves.
SMALLEST_SHARED_WORK = 1_000_000


def _find_openmp() -> Any:
    """The entry point for parallel regions in the runtime that torch is linked with.

    A second pool would compete for the cores with torch's threads, which spin for a while after each operator.
    """
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def _forget_openmp() -> None:
    global _openmp_parallel
    _openmp_parallel = None


_openmp_parallel = _find_openmp()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)  # a child would wait forever for its parent's OpenMP threads


def thread_count(work: int) -> int:
    # All or one: OpenMP ends the threads that a smaller team leaves out, and torch would have to start them again.
    return torch.get_num_threads() if work >= SMALLEST_SHARED_WORK else 1


def run_on_threads(function: Any, block: int, threads: int) -> None:
    """Call a `numba.cfunc` with the address `block` on each thread, without the GIL, and wait for them all."""
    if threads == 1:
        function.ctypes(block)
    elif _openmp_parallel:
        _openmp_parallel(function.address, block, threads, 0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:
            for _ in range(threads - 1):
                pool.submit(function.ctypes, block)
            function.ctypes(block)
