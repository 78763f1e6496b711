"""A contiguous array type for Numba whose rows are SIMD vectors.

Indexing every axis gives a one-lane vector, indexing all but the last gives the row as a vector, and fewer indices give
a view. Assignments broadcast. Integer arrays give plain integers. Nothing checks bounds: `launch` checks the sizes.

A "wide" array is one of fp32 that may be stored as bf16. Which it is is known only at run time, so that training in
bf16 and scoring in fp32 share one compilation.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_builtin, lower_getattr, models, register_model, type_callable

from tricore_hf.kernels.numba_backend.vectors import INT32, INT64, VectorType, broadcast, intrinsic

Array = Any  # in annotations: a value of ArrayType
CACHE_LINE = 64


class ArrayType(types.Type):
    """`shape` has None for each size that is known only at run time. Only `tiles` understands `transposed`."""

    def __init__(self, dtype: Any, shape: tuple[Any, ...], transposed: bool = False, wide: bool = False) -> None:
        self.dtype, self.shape, self.transposed, self.wide = dtype, shape, transposed, wide
        self.field_count = len(shape) + wide  # after the pointer: the sizes, then a wide array's bytes per number
        super().__init__(f"Array({dtype}, {shape}, {transposed}, {wide})")


@register_model(ArrayType)
class _ArrayModel(models.PrimitiveModel):
    def __init__(self, manager: Any, array: ArrayType) -> None:
        pointer = manager[array.dtype].get_value_type().as_pointer()
        super().__init__(manager, array, ir.LiteralStructType([pointer] + [INT64] * array.field_count))


def make_array(builder: Any, pointer: Any, fields: list[Any]) -> Any:
    return cgutils.make_anonymous_struct(builder, [pointer, *fields])


def _sizes(builder: Any, kind: ArrayType, array: Any) -> list[Any]:
    return [builder.extract_value(array, 1 + axis) if n is None else INT64(n) for axis, n in enumerate(kind.shape)]


def _item_size(builder: Any, kind: ArrayType, array: Any) -> Any:
    return builder.extract_value(array, kind.field_count)


def address(builder: Any, kind: ArrayType, array: Any, indices: list[Any]) -> Any:
    offset = INT64(0)
    for axis, size in enumerate(_sizes(builder, kind, array)):
        offset = builder.mul(offset, size, flags=["nsw"])
        if axis < len(indices):
            offset = builder.add(offset, indices[axis], flags=["nsw"])
    start = builder.extract_value(array, 0)
    if not kind.wide:
        return builder.gep(start, [offset])
    offset = builder.mul(offset, _item_size(builder, kind, array), flags=["nsw"])
    return builder.bitcast(builder.gep(builder.bitcast(start, cgutils.voidptr_t), [offset]), start.type)


def load(builder: Any, pointer: Any, lanes: int) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer()), align=4)


def store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)


def _bits(lanes: int, width: int) -> Any:
    return ir.VectorType(ir.IntType(width), lanes)


def _load_bf16(builder: Any, pointer: Any, lanes: int) -> Any:
    short, long = _bits(lanes, 16), _bits(lanes, 32)
    bits = builder.zext(builder.load(builder.bitcast(pointer, short.as_pointer()), align=2), long)
    return builder.bitcast(builder.shl(bits, long([16] * lanes)), ir.VectorType(ir.FloatType(), lanes))


def _store_bf16(builder: Any, pointer: Any, vector: Any) -> None:
    """Round to the nearest, and ties to even, as torch does."""
    lanes = vector.type.count
    short, long = _bits(lanes, 16), _bits(lanes, 32)
    bits, sixteen = builder.bitcast(vector, long), long([16] * lanes)
    is_odd = builder.and_(builder.lshr(bits, sixteen), long([1] * lanes))
    rounded = builder.add(builder.add(bits, long([0x7FFF] * lanes)), is_odd)
    # Rounding would carry some NaNs over into zero.
    rounded = builder.select(builder.fcmp_unordered("uno", vector, vector), long([-1] * lanes), rounded)
    builder.store(builder.trunc(builder.lshr(rounded, sixteen), short), builder.bitcast(pointer, short.as_pointer()), 2)


def _if_bf16(builder: Any, kind: ArrayType, array: Any) -> Any:
    return builder.if_else(builder.icmp_signed("==", _item_size(builder, kind, array), INT64(2)))


def _item_type(array: Any, index: Any) -> Any:
    if not isinstance(array, ArrayType) or array.transposed:
        return None
    rest = array.shape[len(index) if isinstance(index, types.BaseTuple) else 1 :]
    if len(rest) > 1:
        return ArrayType(array.dtype, rest, wide=array.wide)
    return array.dtype if isinstance(array.dtype, types.Integer) else VectorType(array.dtype, rest[0] if rest else 1)


def _item_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    (kind, index_type), (array, index) = signature.args[:2], values[:2]
    pairs: Any = [(index, index_type)]
    if isinstance(index_type, types.BaseTuple):
        pairs = zip(cgutils.unpack_tuple(builder, index), signature.args[1], strict=True)
    return address(builder, kind, array, [context.cast(builder, x, source, types.int64) for x, source in pairs])


type_callable(operator.getitem)(lambda _: _item_type)
type_callable(operator.setitem)(lambda _: lambda array, index, value: _item_type(array, index) and types.none)
type_callable(len)(lambda _: lambda array: types.int64 if isinstance(array, ArrayType) else None)


@lower_builtin(operator.getitem, ArrayType, types.Any)
def _get_item(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer, item = _item_address(context, builder, signature, values), signature.return_type
    kind, array = signature.args[0], values[0]
    if isinstance(item, ArrayType):
        sizes = _sizes(builder, kind, array)[-len(item.shape) :]
        return make_array(builder, pointer, [*sizes, _item_size(builder, kind, array)] if kind.wide else sizes)
    if not kind.wide:
        return load(builder, pointer, item.lanes) if isinstance(item, VectorType) else builder.load(pointer)
    result = cgutils.alloca_once(builder, context.get_value_type(item))
    with _if_bf16(builder, kind, array) as branches:
        for branch, read in zip(branches, (_load_bf16, load), strict=True):
            with branch:
                builder.store(read(builder, pointer, item.lanes), result)
    return builder.load(result)


@lower_builtin(operator.setitem, ArrayType, types.Any, types.Any)
def _set_item(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    vector = broadcast(context, builder, values[2], signature.args[2], _item_type(*signature.args[:2]))
    pointer = _item_address(context, builder, signature, values)
    if signature.args[0].wide:
        with _if_bf16(builder, signature.args[0], values[0]) as branches:
            for branch, write in zip(branches, (_store_bf16, store), strict=True):
                with branch:
                    write(builder, pointer, vector)
    else:
        store(builder, pointer, vector)
    return context.get_dummy_value()


@lower_builtin(len, ArrayType)
def _length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _sizes(builder, signature.args[0], values[0])[0]


@infer_getattr
class _ArrayAttributes(AttributeTemplate):
    key = ArrayType

    def resolve_lanes(self, array: ArrayType) -> Any:
        """The last size, as a compile-time constant."""
        return types.literal(array.shape[-1])

    def resolve_shape(self, array: ArrayType) -> Any:
        return types.UniTuple(types.int64, len(array.shape))

    def resolve_T(self, array: ArrayType) -> ArrayType:
        return ArrayType(array.dtype, array.shape, not array.transposed, array.wide)


lower_getattr(ArrayType, "lanes")(lambda context, builder, kind, array: INT64(kind.shape[-1]))
lower_getattr(ArrayType, "shape")(lambda _, builder, kind, x: cgutils.pack_array(builder, _sizes(builder, kind, x)))
lower_getattr(ArrayType, "T")(lambda context, builder, kind, array: array)


@intrinsic(prefer_literal=True)
def tile(_: Any, like: Any, rows: Any, lanes: Any) -> Any:
    """An uninitialised matrix on the stack, in the dtype of `like`. It must not outlive the function that made it."""
    shape = rows.literal_value, lanes.literal_value

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        pointer = cgutils.alloca_once(builder, context.get_value_type(like.dtype), size=shape[0] * shape[1])
        pointer.align = CACHE_LINE
        return make_array(builder, pointer, [INT64(n) for n in shape])

    return ArrayType(like.dtype, shape)(like, rows, lanes), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching a row into the cache. The index may be out of range."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        row = builder.bitcast(_item_address(context, builder, signature, values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [row.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, array.shape[-1] * array.dtype.bitwidth // 8, CACHE_LINE):
            builder.call(function, [builder.gep(row, [INT64(offset)]), INT32(0), INT32(3), INT32(1)])

    return types.none(array, index), emit
