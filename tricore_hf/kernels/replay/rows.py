"""What one instruction does to one row of its operands. All arithmetic is in fp32, and a bool is 0 or 1.

A row function gets the instruction's variant, the row's length, and the address and the step in bytes of the output
and of up to three inputs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from tricore_hf.kernels.numba_backend.vectors import INT32, INT64, exp_fp32
from tricore_hf.kernels.replay.emitting import (
    FLOAT,
    LANES,
    VECTOR,
    Value,
    Variable,
    cases,
    loop,
    vector_of,
    vectors_of_row,
)

INT8, INT16 = ir.IntType(8), ir.IntType(16)


class Row(NamedTuple):
    address: Value
    step: Value


def _exp(x: Value) -> Value:
    return x.new(exp_fp32(x.builder, x.raw))


def _sigmoid(x: Value) -> Value:
    return (x < -87).where(x.like(0), x.like(1) / (_exp(x * -1) + 1))  # a role's gate must close exactly


def _erf(x: Value) -> Value:
    """Abramowitz and Stegun's 7.1.26, to 1.5e-7."""
    t, series = x.like(1) / (x.math("fabs") * 0.3275911 + 1), x.like(0)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    size = x.like(1) - series * _exp(x * x * -1)
    return (x < 0).where(size * -1, size)


def _log_sigmoid(x: Value) -> Value:
    small = _exp(x.math("fabs") * -1)
    near_one = small + 1  # the last term gives back what this sum rounds away
    return (x < 0).where(x, 0) - near_one.math("log") + (near_one - 1 - small) / near_one


def _bits(x: Value) -> Value:
    return x.cast("fptosi", INT32)


FORMULAS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "copy": lambda a, b, c: a,
    "add": lambda a, b, c: a + b,
    "sub": lambda a, b, c: a - b,
    "mul": lambda a, b, c: a * b,
    "div": lambda a, b, c: a / b,
    "addcmul": lambda a, b, c: a + b * c,
    "lerp": lambda a, b, c: (c < 0.5).where(a + c * (b - a), b - (b - a) * (c.like(1) - c)),
    "where": lambda a, b, c: (a != 0).where(b, c),
    "eq": lambda a, b, c: (a == b).cast("uitofp", FLOAT),
    "ne": lambda a, b, c: (a != b).cast("uitofp", FLOAT),
    "lt": lambda a, b, c: (a < b).cast("uitofp", FLOAT),
    "bitwise_and": lambda a, b, c: (_bits(a) & _bits(b)).cast("sitofp", FLOAT),
    "clamp_min": lambda a, b, c: (a < b).where(b, a),
    "abs": lambda a, b, c: a.math("fabs"),
    "rsqrt": lambda a, b, c: a.like(1) / a.math("sqrt"),
    "exp": lambda a, b, c: _exp(a),
    "sigmoid": lambda a, b, c: _sigmoid(a),
    "silu": lambda a, b, c: a * _sigmoid(a),
    "gelu": lambda a, b, c: a * 0.5 * (_erf(a * math.sqrt(0.5)) + 1),
    "log_sigmoid": lambda a, b, c: _log_sigmoid(a),
}


def pointwise(variant: Value, length: Value, rows: Sequence[Row]) -> None:
    """An input whose step is 0 is one number, which stands for the whole row."""
    out, *given = rows
    spread = [Variable(x.address.load(FLOAT).spread()) for x in given]
    inputs = [Row((x.step == 0).where(y.address, x.address), x.step) for x, y in zip(given, spread, strict=True)]
    for start, mask in vectors_of_row(length):
        operands = [(x.address + start * x.step).load_lanes(mask) for x in inputs]
        result = Variable(operands[0])
        for number in cases(variant, len(FORMULAS)):
            result.set(list(FORMULAS.values())[number](*operands))
        (out.address + start * 4).store_lanes(mask, result.get())


def folded(vectors: Sequence[Value], join: Callable[[Value, Value], Value]) -> Value:
    """One lane for each of 1 or 4 vectors, which joins all of its lanes. The vectors share their shuffles."""
    lanes = each = vectors[0].raw.type.count
    while each > 1:
        count = 2 * lanes if len(vectors) > 1 else lanes
        low, high = ([i for i in range(count) if i % each // (each // 2) == half] for half in (0, 1))
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [join(x.lanes(low, y), x.lanes(high, y)) for x, y in pairs]
        lanes, each = count // 2, each // 2
    return vectors[0]


REDUCTIONS: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, Value.__add__),
    "max": (-math.inf, lambda x, y: (x > y).where(x, y)),
}


def reduce(variant: Value, length: Value, rows: Sequence[Row]) -> None:
    for number in cases(variant, len(REDUCTIONS)):
        neutral, join = list(REDUCTIONS.values())[number]
        partial = Variable(length.new(VECTOR([neutral] * LANES)))
        for start, mask in vectors_of_row(length):
            partial.set(join(partial.get(), (rows[1].address + start * 4).load_lanes(mask, neutral)))
        rows[0].address.store(folded([partial.get()], join))


def from_bf16(bits: Value) -> Value:
    return (bits.cast("zext", INT32) << 16).cast("bitcast", FLOAT)


def _from_integer(x: Value) -> Value:
    return x.cast("sitofp", FLOAT)


STORED_TYPES: dict[torch.dtype, tuple[Any, Callable[[Value], Value]]] = {
    torch.float32: (FLOAT, lambda x: x),
    torch.bfloat16: (INT16, from_bf16),
    torch.int64: (INT64, _from_integer),
    torch.int32: (INT32, _from_integer),
    torch.int8: (INT8, _from_integer),
    torch.bool: (INT8, _from_integer),
}


def fetch(variant: Value, length: Value, rows: Sequence[Row]) -> None:
    """Convert a row to fp32. The second input holds its number in a table, and the third the table's last number.

    The step of the second input is that from one of the table's rows to the next.
    """
    out, table, choice, last = rows
    wanted, highest = choice.address.load(FLOAT), last.address.load(FLOAT)
    first = table.address + ((wanted >= 0) & (wanted <= highest)).where(wanted, 0).cast("fptosi", INT64) * choice.step
    for number in cases(variant, len(STORED_TYPES)):
        (dtype, (kind, convert)), whole = list(STORED_TYPES.items())[number], length & -LANES
        with loop(whole, step=LANES) as index:
            (out.address + index * 4).store(convert((first + index * dtype.itemsize).load(vector_of(kind))))
        with loop(length, whole) as index:
            (out.address + index * 4).store(convert((first + index * dtype.itemsize).load(kind)))
