"""Turns operations on strided views into the machine's instructions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tricore_hf.kernels.replay import products, rows
from tricore_hf.kernels.replay.emitting import LANES

_LONGEST_ROW = 4096  # longer ones are not formed by merging axes, or threads would have nothing to divide
Shape = Sequence[int]


class UnsupportedError(Exception):
    """The function does something that a program cannot."""


@dataclass(eq=False)
class Buffer:
    """A weight or a constant at its address, or else an input or fp32 numbers that are placed later."""

    size: int = 0
    dtype: torch.dtype = torch.float32
    address: int | None = None
    owner: Tensor | None = None  # keeps a constant alive
    uniform: float | None = None  # the value of all its numbers, if that is known


class View(NamedTuple):
    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    def expand(self, shape: Shape) -> "View":
        strides = [0 if size == 1 else x for size, x in zip(self.shape, self.strides, strict=True)]
        return View(self.buffer, self.offset, shape, [0] * (len(shape) - len(strides)) + strides)

    def swap(self, first: int, second: int) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        for x in shape, strides:
            x[first], x[second] = x[second], x[first]
        return View(self.buffer, self.offset, shape, strides)

    def narrow(self, axis: int, start: int, size: int) -> "View":
        shape = list(self.shape)
        shape[axis] = size
        return View(self.buffer, self.offset + start * self.strides[axis], shape, self.strides)

    def has_strides(self, strides: Shape) -> bool:
        return all(size == 1 or x == y for size, x, y in zip(self.shape, self.strides, strides, strict=True))


def dense(shape: Shape) -> View:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return View(Buffer(math.prod(shape)), 0, shape, strides)


def constant(tensor: Tensor) -> View:
    numbers = tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    values = set(numbers.flatten().tolist())
    buffer = Buffer(address=numbers.data_ptr(), owner=numbers, uniform=values.pop() if len(values) == 1 else None)
    return View(buffer, 0, numbers.shape, numbers.stride())


@functools.cache
def _number(value: float) -> View:
    return constant(torch.tensor(value, dtype=torch.float32, device="cpu"))


class Operand(NamedTuple):
    """The step and the strides of the outer axes count elements."""

    view: View
    step: float
    strides: Shape


class Instruction(NamedTuple):
    kind: str
    variant: int
    length: int
    counts: Shape
    operands: list[Operand]  # the output first
    work: int  # in numbers read


def _merged(shape: Shape, all_strides: Sequence[Shape], longest: float = math.inf) -> tuple[list[int], list[list[int]]]:
    """The same walk through each operand with as few axes as possible."""
    sizes: list[int] = []
    axes: list[Shape] = []
    for size, strides in zip(reversed(shape), zip(*map(reversed, all_strides), strict=True), strict=True):
        is_short = len(sizes) > 1 or math.prod(sizes) * size <= longest
        if sizes and is_short and all(x == sizes[0] * y for x, y in zip(strides, axes[0], strict=True)):
            sizes[0] *= size
        elif size != 1:
            sizes.insert(0, size)
            axes.insert(0, strides)
    return sizes, [[x[place] for x in axes] for place in range(len(all_strides))]


def _broadcast(views: Sequence[View]) -> list[int]:
    ndim = max(len(x.shape) for x in views)
    return [max(sizes) for sizes in zip(*([1] * (ndim - len(x.shape)) + list(x.shape) for x in views), strict=True)]


class Program:
    """Each method adds instructions, and returns the view that will hold their result."""

    def __init__(self, lanes: int) -> None:
        self.instructions: list[Instruction] = []
        self._tile_height, self._tiles = products.TILE_HEIGHTS[lanes], products.tiles(lanes)

    def _add(self, kind: str, variant: int, length: int, shape: Shape, operands: list[Operand], cost: int = 1) -> None:
        counts, strides = _merged(shape, [x.strides for x in operands])
        operands = [Operand(x.view, x.step, y) for x, y in zip(operands, strides, strict=True)]
        if len(counts) > 3:  # more axes than an instruction has
            for i in range(counts[0]):
                parts = [Operand(x._replace(offset=x.offset + i * y[0]), step, y[1:]) for x, step, y in operands]
                self._add(kind, variant, length, counts[1:], parts, cost)
        elif work := cost * length * math.prod(counts):
            self.instructions.append(Instruction(kind, variant, length, counts, operands, work))

    def in_fp32(self, x: View | float) -> View:
        if not isinstance(x, View):
            return _number(x)
        return x if x.buffer.dtype == torch.float32 else self.look_up(x.expand([1, *x.shape]), _number(0))

    def look_up(self, table: View, ids: View) -> View:
        """table[ids]. An id outside the table counts as 0."""
        if table.buffer.dtype not in rows.STORED_TYPES:
            raise UnsupportedError(f"it reads a tensor of {table.buffer.dtype}")
        ids, (count, *shape), (spacing, *strides) = self.in_fp32(ids), table.shape, table.strides
        out, axes = dense([*ids.shape, *shape]), len(ids.shape) + len(shape)
        axes -= (is_contiguous := bool(shape) and strides[-1] == 1)
        itemsizes = table.buffer.dtype.itemsize / 4  # the ids' step is a step through the table
        walks = [out.strides, [0] * len(ids.shape) + strides, [*ids.strides] + [0] * len(shape), [0] * axes]
        views, steps = (out, table, ids, _number(count - 1)), (1, 1, spacing * itemsizes, 0)
        operands = [Operand(x, step, walk[:axes]) for x, step, walk in zip(views, steps, walks, strict=True)]
        variant = list(rows.STORED_TYPES).index(table.buffer.dtype)
        self._add("fetch", variant, shape[-1] if is_contiguous else 1, out.shape[:axes], operands)
        return out

    def map(self, formula: str, *given: View | float, out: View | None = None) -> View:
        inputs = [self.in_fp32(x) for x in given]
        shape, first = _broadcast(inputs) if out is None else out.shape, inputs[0].buffer.uniform
        # Without pads and document starts, the operators' masks are constants that change nothing.
        if out is None and formula == "where" and first is not None:
            return inputs[1 if first else 2].expand(shape)
        if out is None and formula == "mul" and 1 in (first, inputs[1].buffer.uniform):
            return inputs[first == 1].expand(shape)
        views = [out or dense(shape), *(x.expand(shape) for x in inputs)]
        sizes, strides = _merged(shape, [x.strides for x in views], _LONGEST_ROW)
        steps = [x[-1] if sizes else 0 for x in strides]
        if steps[0] != 1 or max(steps) > 1:  # no contiguous rows, so one number at a time
            sizes, strides, steps = [*sizes, 1], [[*x, 0] for x in strides], [0] * len(steps)
        operands = [Operand(x, step, y[:-1]) for x, step, y in zip(views, steps, strides, strict=True)]
        self._add("pointwise", list(rows.FORMULAS).index(formula), sizes[-1], sizes[:-1], operands)
        return views[0]

    def _with_contiguous_rows(self, x: View) -> View:
        return x if x.shape[-1] == 1 or x.strides[-1] == 1 else self.map("copy", x)

    def reduce(self, name: str, x: View, axis: int = -1) -> View:
        """The axis stays, with the size 1."""
        x = self._with_contiguous_rows(self.in_fp32(x).swap(axis, -1))
        out = dense([*x.shape[:-1], 1])
        operands = [Operand(y, 1, y.strides[:-1]) for y in (out, x)]
        self._add("reduce", list(rows.REDUCTIONS).index(name), x.shape[-1], x.shape[:-1], operands)
        return out.swap(axis, -1)

    def linear(self, x: View, weights: View, scales: View | None = None) -> View:
        """x [..., M, K] times the transpose of weights [..., N, K], which with `scales` are pairs of 4 bits."""
        (*batch, count, length), columns = x.shape, weights.shape[-2]
        if length == 1:
            return self.map("mul", x, weights.swap(-2, -1))
        if weights.strides[-1] != 1 or length % LANES or weights.buffer.dtype not in products.WEIGHT_TYPES:
            weights = self._with_contiguous_rows(self.in_fp32(weights))
        height = 1 if count == 1 else self._tile_height
        padded = count + -count % height
        if padded > count:  # the spare rows hold anything, and their results are not looked at
            x = self.map("copy", x, out=dense([*batch, padded, length]).narrow(-2, 0, count))
        x, out = self._with_contiguous_rows(self.in_fp32(x)), dense([*batch, padded, columns])
        whole = columns - columns % 4
        for start, stop, tall, wide in (0, whole, height, 4), (whole, columns, 1, 1):
            operands = [
                Operand(out.narrow(-1, start, 0), columns, [*out.strides[:-2], wide, tall * columns]),
                Operand(x, x.strides[-2], [*x.strides[:-2], 0, tall * x.strides[-2]]),
            ]
            for y in (weights, scales) if scales else (weights,):
                operands.append(
                    Operand(y.narrow(-2, start, 0), y.strides[-2], [*y.strides[:-2], wide * y.strides[-2], 0])
                )
            variant = self._tiles.index((weights.buffer.dtype, tall, wide))
            self._add("product", variant, length, [*batch, (stop - start) // wide, padded // tall], operands, wide)
        return out.narrow(-2, 0, count)
