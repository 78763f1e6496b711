"""Hands torch tensors to a kernel.

A kernel is a function `(task, worker, *arguments)` that is called once for each task, in any order and on any thread.
`worker` numbers the threads that got a task. Each argument is an int or an `Annotated[Array, layout]`, where the layout
names the axes. Sizes in capitals, and numbers, are compiled in. After the layout may come a dtype, or `WIDE` for an
array that may be bf16. An optional `finish` runs once after all tasks, on the arguments that it names: sums across
tasks happen there, in a fixed order.
"""

import array
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from torch import Tensor

from tricore_hf.kernels.numba_backend.arrays import Array, ArrayType
from tricore_hf.kernels.numba_backend.compiler import HEADER, TASK_COUNT, compile_kernel
from tricore_hf.kernels.numba_backend.threads import run_on_threads
from tricore_hf.kernels.numba_backend.vectors import jitted

Events = Annotated[Array, "batch length", torch.uint8]
WIDE = "wide"
CPU = torch.device("cpu")
NUMBA_TYPES = {torch.float32: types.float32, torch.float64: types.float64, torch.uint8: types.uint8}


@jitted
def _nothing() -> None:
    pass


class _Slot(NamedTuple):
    """One argument's place in the block. An int has no dtype."""

    name: str
    position: int
    dtype: torch.dtype | None
    shape: list[int]
    elements: int
    wide: bool


@functools.lru_cache(maxsize=256)
def _prepare(
    run: Callable[..., None], finish: Callable[..., None], dtype: torch.dtype, **sizes: int
) -> tuple[Any, array.array, list[_Slot]]:
    """The compiled kernel, a block with the sizes filled in, and the slots of its arguments."""
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"The state must be float32 or float64, not {dtype}.")
    block = array.array("q", [0] * len(HEADER))
    parameters, slots = [], []
    for name, annotation in list(run.__annotations__.items())[2:-1]:  # all but task, worker and the result
        kind: Any = types.int64
        element: Any = None
        shape, wide = [], False
        if annotation is not int:
            layout, *marks = annotation.__metadata__
            axes, element = layout.split(), next((x for x in marks if isinstance(x, torch.dtype)), dtype)
            wide = WIDE in marks and dtype is torch.float32
            shape = [int(axis) if axis.isdigit() else sizes[axis] for axis in axes]
            compiled_in = tuple(None if axis.islower() else size for axis, size in zip(axes, shape, strict=True))
            kind = ArrayType(NUMBA_TYPES[element], compiled_in, wide=wide)
        parameters.append((name, kind))
        slots.append(_Slot(name, len(block), element, shape, math.prod(shape), wide))
        block.extend([0, *shape] + [dtype.itemsize] * wide)
    with global_compiler_lock:
        return compile_kernel(run, finish, tuple(parameters)), block, slots


def launch(
    run: Callable[..., None],
    inputs: tuple[Any, ...],
    outputs: tuple[Tensor, ...],
    dtype: torch.dtype,
    sizes: dict[str, int],
    tasks: int,
    threads: int,
    finish: Callable[..., None] = _nothing,
) -> None:
    """Run a kernel in `dtype` on contiguous tensors. Those of a dtype that it cannot take go through a copy.

    The kernel's arguments are the inputs, then the outputs, then any scratch arrays, which are allocated here.
    """
    function, template, slots = _prepare(run, finish, dtype, **sizes)
    block, arguments, copies = template[:], inputs + outputs, []
    block[TASK_COUNT] = tasks
    for slot in slots[len(arguments) :]:
        arguments += (torch.empty(slot.elements, dtype=dtype, device=CPU),)
    for argument, (name, position, element, shape, elements, wide) in zip(arguments, slots, strict=True):
        if element is None:
            block[position] = argument
            continue
        if argument.numel() != elements or not argument.is_cpu:
            raise ValueError(f"{name} is {list(argument.shape)} on {argument.device}, and must be {shape} on the CPU.")
        if wide and argument.dtype is torch.bfloat16:
            block[position + 1 + len(shape)] = torch.bfloat16.itemsize
        elif argument.dtype is not element:
            is_output = position >= slots[len(inputs)].position
            copy = torch.empty_like(argument, dtype=element) if is_output else argument.to(element)
            copies.append((argument, copy, is_output))
            argument = copy
        block[position] = argument.data_ptr()
    if not tasks:  # an empty batch: sums over it are zero
        for output in outputs:
            output.zero_()
        return
    run_on_threads(function, block.buffer_info()[0], threads)
    for original, copy, is_output in copies:
        if is_output:
            original.copy_(copy)
