"""A SIMD vector type for Numba, of any fixed length. LLVM splits it over whatever registers the CPU has.

Arithmetic and comparisons work lane by lane. Python numbers and one-lane vectors broadcast, and never widen the dtype.
Each `@intrinsic` here takes Numba types, and is called from a kernel without its first argument.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

from tricore_hf.ops_tricore import UNIT_EPS

Vector = Any  # in annotations: a value of VectorType
INT32, INT64 = ir.IntType(32), ir.IntType(64)
# Fused multiply-adds are the only liberty taken, so NaN, infinities and the order of sums stay as written.
CONTRACT = ("contract",)

intrinsic: Any = extending.intrinsic  # its own annotation makes callers pass the first argument
# Decorators for kernels and their helpers. Inlining the large ones would only slow compilation.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
jitted: Any = register_jitable(**_OPTIONS)
inlined: Any = register_jitable(**_OPTIONS, forceinline=True)


class VectorType(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lanes))


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes)))


def broadcast(context: Any, builder: Any, value: Any, source: Any, target: VectorType) -> Any:
    if not isinstance(source, VectorType):
        scalar = context.cast(builder, value, source, target.dtype)
        value = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
    return value if value.type.count == target.lanes else shuffle(builder, value, value, [0] * target.lanes)


def _common_type(*operands: Any) -> VectorType | None:
    vectors = [x for x in operands if isinstance(x, VectorType)]
    widest = max(vectors, key=lambda x: x.lanes, default=None)
    return widest if widest and all(x.dtype == widest.dtype and x.lanes in (1, widest.lanes) for x in vectors) else None


def _define_binary(function: Any, emit: Callable[..., Any], result_dtype: Any = None) -> None:
    def result_type(left: Any, right: Any) -> VectorType | None:
        common = _common_type(left, right)
        return common and VectorType(result_dtype or common.dtype, common.lanes)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        common = _common_type(*signature.args)
        assert common
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(broadcast(context, builder, value, source, common) for value, source in pairs))

    type_callable(function)(lambda _: result_type)
    for operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *operands)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _function in getattr(operator, _name), getattr(operator, f"i{_name}"):
        _define_binary(_function, lambda builder, x, y, name=_instruction: getattr(builder, name)(x, y, flags=CONTRACT))
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ge": ">=", "gt": ">"}.items():
    _define_binary(getattr(operator, _name), lambda b, x, y, op=_symbol: b.fcmp_ordered(op, x, y), types.boolean)
_define_binary(operator.and_, ir.IRBuilder.and_)


def _call_llvm(builder: Any, name: str, x: Any) -> Any:
    name = f"llvm.{name}.v{x.type.count}{x.type.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(x.type, [x.type]), name), [x])


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return x(x), lambda context, builder, signature, values: _call_llvm(builder, "sqrt", *values)


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return x(x), lambda context, builder, signature, values: _call_llvm(builder, "fabs", *values)


@intrinsic
def where(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Select by a mask or by one bool. At least one of the choices must be a vector."""
    common = _common_type(chosen, otherwise)
    assert common
    result = VectorType(common.dtype, max(common.lanes, getattr(condition, "lanes", 1)))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = (
            broadcast(context, builder, x, t, result) for x, t in zip(values[1:], signature.args[1:], strict=True)
        )
        return builder.select(values[0], *choices)

    return result(condition, chosen, otherwise), emit


@intrinsic(prefer_literal=True)
def lane_numbers(_: Any, like: Any, lanes: Any) -> Any:
    """0, 1, … in the dtype of the vector or array `like`."""
    result = VectorType(like.dtype, lanes.literal_value)
    numbers = [float(lane) for lane in range(result.lanes)]
    return result(like, lanes), lambda context, *_: context.get_value_type(result)(numbers)


@intrinsic(prefer_literal=True)
def zeros(_: Any, like: Any, lanes: Any) -> Any:
    result = VectorType(like.dtype, lanes.literal_value)
    return result(like, lanes), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes, as a one-lane vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (value,) = values
        while (lanes := value.type.count) > 1:
            half = 1 << (lanes - 1).bit_length() - 1
            low = shuffle(builder, value, value, range(half))
            high = shuffle(builder, value, value.type(None), [min(lane, lanes) for lane in range(half, 2 * half)])
            value = builder.fadd(low, high)
        return value

    return VectorType(x.dtype, 1)(x), emit


def exp_fp32(builder: Any, x: Any) -> Any:
    """2ⁿ·exp(r) with |r| ≤ ln(2)/2, to about one ulp. It is 0 below −88 and stops growing at 88."""
    integers = ir.VectorType(INT32, x.type.count)

    def constant(value: float, kind: Any = x.type) -> Any:
        return kind([value] * kind.count)

    def multiply_add(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=CONTRACT), c, flags=CONTRACT)

    for comparison, limit in ("<", constant(-88.0)), (">", constant(88.0)):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    rounder = constant(1.5 * 2**23 + 127)  # adding it leaves the biased exponent of 2ⁿ in the lowest bits
    shifted = multiply_add(x, constant(1 / math.log(2)), rounder)
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, integers), constant(23, integers)), x.type)
    n, short_ln2 = builder.fsub(shifted, rounder), 355 / 512  # n·short_ln2 is exact
    remainder = multiply_add(n, constant(short_ln2 - math.log(2)), multiply_add(n, constant(-short_ln2), x))
    series = constant(1 / math.factorial(7))
    for degree in reversed(range(7)):
        series = multiply_add(series, remainder, constant(1 / math.factorial(degree)))
    return builder.fmul(series, power, flags=CONTRACT)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return exp_fp32(builder, *values) if x.dtype == types.float32 else _call_llvm(builder, "exp", *values)

    return x(x), emit


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-1 * x))


@inlined
def inverse_norm(squared_norm: Vector) -> Vector:
    """The factor that `unit` scales by."""
    return where(squared_norm <= UNIT_EPS * UNIT_EPS, 0, 1 / sqrt(squared_norm))


@inlined
def unit(x: Vector) -> tuple[Vector, Vector]:
    """unit(x), and the factor that it was scaled by."""
    scale = inverse_norm(total(x * x))
    return x * scale, scale
