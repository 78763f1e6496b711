"""Products and transposes of small matrices with compile-time shapes, blocked for the CPU's vector registers."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tricore_hf.kernels.numba_backend.arrays import address, load, store
from tricore_hf.kernels.numba_backend.vectors import CONTRACT, INT64, VectorType, broadcast, intrinsic, shuffle


def _registers(context: Any, dtype: Any) -> tuple[int, int]:
    """The lanes in a vector register, and how many registers a product may fill with sums."""
    triple, _cpu, features = context.codegen().magic_tuple()
    bits = 512 if "+avx512f" in features else 256 if "+avx" in features else 128
    return bits // dtype.bitwidth, 16 if bits == 512 or not triple.startswith("x86") else 8


def _blocks(builder: Any, size: int, step: int) -> Iterator[tuple[Any, int]]:
    """Yields (start, size) once inside an emitted loop over the whole blocks, and once for what is left."""
    if size >= step:
        before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        start = builder.phi(INT64)
        yield start, step
        following = builder.add(start, INT64(step), flags=["nsw"])
        start.add_incoming(INT64(0), before)
        start.add_incoming(following, builder.block)
        latch = builder.cbranch(builder.icmp_signed("<=", following, INT64(size - step)), body, after)
        # A block is as large as the registers allow. Unrolling further only slows compilation.
        loop = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
        loop.operands = loop, builder.module.add_metadata(["llvm.loop.unroll.disable"])
        latch.set_metadata("llvm.loop", loop)
        builder.position_at_end(after)
    if size % step:
        yield INT64(size - size % step), size % step


def _strips(builder: Any, size: int, step: int) -> Iterator[tuple[Any, int]]:
    """As `_blocks`, with what is left cut into powers of two: LLVM makes other vector widths ten times slower."""
    start = size - size % step
    yield from _blocks(builder, start, step)
    while start < size:
        width = 1 << (size - start).bit_length() - 1
        yield INT64(start), width
        start += width


def _emit_product(context: Any, builder: Any, signature: Any, values: Any) -> None:
    (out_type, left_type, right_type, *keep_type), (out, left, right, *keep) = signature.args, values
    (rows, columns), depth = out_type.shape, right_type.shape[0]
    lanes, budget = _registers(context, out_type.dtype)
    for column, width in _strips(builder, columns, budget // 4 * lanes):
        vector = VectorType(out_type.dtype, width)
        for first_row, height in _blocks(builder, rows, budget // -(-width // lanes)):
            block_rows = [builder.add(first_row, INT64(i)) for i in range(height)]
            targets = [address(builder, out_type, out, [row, column]) for row in block_rows]
            sums = [cgutils.alloca_once_value(builder, context.get_value_type(vector)(None)) for _ in targets]
            for k, _ in _blocks(builder, depth, 1):
                right_row = load(builder, address(builder, right_type, right, [k, column]), width)
                for row, partial in zip(block_rows, sums, strict=True):
                    index = [k, row] if left_type.transposed else [row, k]
                    factor = load(builder, address(builder, left_type, left, index), 1)
                    term = builder.fmul(shuffle(builder, factor, factor, [0] * width), right_row, flags=CONTRACT)
                    builder.store(builder.fadd(builder.load(partial), term, flags=CONTRACT), partial)
            for target, partial in zip(targets, sums, strict=True):
                result = builder.load(partial)
                if keep:
                    kept = broadcast(context, builder, keep[0], keep_type[0], vector)
                    old = builder.fmul(load(builder, target, width), kept, flags=CONTRACT)
                    result = builder.fadd(result, old, flags=CONTRACT)
                store(builder, target, result)


def _check_product(out: Any, left: Any, right: Any) -> None:
    rows, depth = left.shape[:: -1 if left.transposed else 1]
    assert (out.shape, depth) == ((rows, right.shape[1]), right.shape[0])
    assert not out.transposed
    assert not right.transposed
    assert not any(x.wide for x in (out, left, right))


@intrinsic
def multiply(_: Any, out: Any, left: Any, right: Any) -> Any:
    """out ← left @ right. Only `left` may be a `.T`, and `out` must not overlap the others."""
    _check_product(out, left, right)
    return types.none(out, left, right), _emit_product


@intrinsic
def multiply_add(_: Any, out: Any, left: Any, right: Any, keep: Any) -> Any:
    """out ← left @ right + keep·out, for one number `keep`."""
    _check_product(out, left, right)
    return types.none(out, left, right, keep), _emit_product


@intrinsic
def transpose(_: Any, out: Any, source: Any) -> Any:
    """out ← sourceᵀ."""
    assert out.shape == source.shape[::-1]
    assert not any(x.wide for x in (out, source))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        lanes, _budget = _registers(context, out.dtype)
        half = lanes // 2
        zips = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
        for row, height in _blocks(builder, source.shape[0], lanes):
            for column, width in _blocks(builder, source.shape[1], lanes):
                block = []
                for i in range(lanes):  # a short or narrow block repeats its edge to fill the square
                    index = [builder.add(row, INT64(min(i, height - 1))), column]
                    loaded = load(builder, address(builder, source, values[1], index), width)
                    block.append(shuffle(builder, loaded, loaded, [min(j, width - 1) for j in range(lanes)]))
                for _ in range(half.bit_length()):
                    block = [shuffle(builder, block[i], block[i + half], order) for i in range(half) for order in zips]
                for i in range(width):
                    target = address(builder, out, values[0], [builder.add(column, INT64(i)), row])
                    store(builder, target, shuffle(builder, block[i], block[i], range(height)))

    return types.none(out, source), emit
