"""ATen's operators in terms of a program's own. Each takes the program and the operator's arguments, as views."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tricore_hf.kernels.replay.program import Program, UnsupportedError, View, dense


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)


def _formula(name: str) -> Callable[..., View]:
    return lambda program, *operands: program.map(name, *operands)


def _sum_of(formula: str) -> Callable[..., View]:
    def lower(program: Program, x: View, y: Any, alpha: float = 1) -> View:
        return program.map(formula, x, program.map("mul", y, alpha))

    return lower


def _addcmul(program: Program, x: View, y: View, z: View, value: float = 1) -> View:
    return program.map("addcmul", x, y, program.map("mul", z, value))


def _clamp(program: Program, x: View, lowest: float) -> View:
    return program.map("clamp_min", x, lowest)


def _converted(program: Program, x: View, dtype: torch.dtype | None = None, **_: Any) -> View:
    return program.map("ne", x, 0) if dtype == torch.bool else x


def _summed(program: Program, x: View, axes: Sequence[int], keepdim: bool = False, dtype: Any = None) -> View:
    (axis,) = (a % len(x.shape) for a in axes)
    total = program.reduce("sum", x, axis)
    shape, strides = ([size for a, size in enumerate(y) if keepdim or a != axis] for y in (total.shape, total.strides))
    return View(total.buffer, total.offset, shape, strides)


def _mean(program: Program, x: View, axes: Sequence[int], keepdim: bool = False, dtype: Any = None) -> View:
    return program.map("div", _summed(program, x, axes, keepdim), x.shape[axes[0]])


def _layer_norm(program: Program, x: View, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> View:
    _require(len(shape) == 1, "a norm over several axes")
    centred = program.map("addcmul", x, program.reduce("sum", x), -1 / shape[0])
    variance = program.map("addcmul", eps, program.reduce("sum", program.map("mul", centred, centred)), 1 / shape[0])
    normed = program.map("mul", centred, program.map("rsqrt", variance))
    return normed if weight is None and bias is None else program.map("addcmul", bias or 0, normed, weight or 1)


def _softmax(program: Program, x: View, axis: int, half_to_float: bool) -> View:
    powers = program.map("exp", program.map("sub", x, program.reduce("max", x, axis)))
    return program.map("div", powers, program.reduce("sum", powers, axis))


def _concatenated(program: Program, parts: Sequence[View], axis: int = 0) -> View:
    if len(parts := [x for x in parts if 0 not in x.shape]) == 1:
        return parts[0]
    shape, start = list(parts[0].shape), 0
    shape[axis] = sum(x.shape[axis] for x in parts)
    out = dense(shape)
    for part in parts:
        program.map("copy", part, out=out.narrow(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return out


def _stacked(program: Program, parts: Sequence[View], axis: int = 0) -> View:
    axis %= len(parts[0].shape) + 1
    grown = [View(*x[:2], *([*y[:axis], 1, *y[axis:]] for y in x[2:])) for x in parts]
    return _concatenated(program, grown, axis)


def _product(program: Program, left: View, right: View) -> View:
    return program.linear(left, right.swap(-2, -1))


def _quantised_product(program: Program, x: View, weights: View, scales: View) -> View:
    if weights.buffer.dtype == torch.uint8:
        return program.linear(x, weights, scales)
    return program.map("mul", program.linear(x, weights), scales.swap(0, 1))


def _identity_if(condition: Callable[..., bool]) -> Callable[..., View]:
    """Along one token, the memory's sums, triangles and padding within a chunk change nothing."""

    def lower(program: Program, x: View, *arguments: Any) -> View:
        _require(condition(x, *arguments), "work along several tokens")
        return x

    return lower


_PLAIN = (
    "mul",
    "div",
    "lerp",
    "where",
    "eq",
    "ne",
    "lt",
    "bitwise_and",
    "abs",
    "rsqrt",
    "exp",
    "sigmoid",
    "silu",
    "gelu",
    "log_sigmoid",
)
# Of an operator's several results, only the first is made.
LOWERINGS: dict[str, Callable[..., View]] = {name: _formula(name) for name in _PLAIN} | {
    "add": _sum_of("add"),
    "sub": _sum_of("sub"),
    "rsub": lambda program, x, y: program.map("sub", y, x),
    "gt": lambda program, x, y: program.map("lt", y, x),
    "addcmul": _addcmul,
    "clamp": _clamp,
    "masked_fill": lambda program, x, mask, value: program.map("where", mask, value, x),
    "logical_not": lambda program, x: program.map("eq", x, 0),
    "log_sigmoid_forward": _formula("log_sigmoid"),
    "clone": lambda program, x, **_: x,
    "_to_copy": _converted,
    "sum": _summed,
    "mean": _mean,
    "native_layer_norm": _layer_norm,
    "_softmax": _softmax,
    "cat": _concatenated,
    "stack": _stacked,
    "mm": _product,
    "bmm": _product,
    "addmm": lambda program, bias, left, right: program.map("add", _product(program, left, right), bias),
    "quantised_product": _quantised_product,
    "embedding": lambda program, table, ids, *_: program.look_up(table, ids),
    "cumsum": _identity_if(lambda x, axis: x.shape[axis] == 1),
    "tril": _identity_if(lambda x: x.shape[-1] == 1),
    "constant_pad_nd": _identity_if(lambda x, widths, *_: not any(widths)),
}
