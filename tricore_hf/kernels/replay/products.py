"""The row functions of a matrix product."""

import itertools
from collections.abc import Sequence

import torch

from tricore_hf.kernels.numba_backend.vectors import INT32
from tricore_hf.kernels.replay.emitting import (
    FLOAT,
    LANES,
    Value,
    Variable,
    cases,
    loop,
    vector_of,
    vectors_of_row,
)
from tricore_hf.kernels.replay.rows import INT8, INT16, STORED_TYPES, Row, folded, from_bf16

GROUP = 2 * LANES  # weights of 4 bits that share a scale. Byte j of a group holds weights j and j + 16, low half first.
# The weights' dtype, with uint8 for pairs of 4 bits, and how many rows of inputs and of weights one tile multiplies.
Tile = tuple[torch.dtype, int, int]
WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.int8, torch.uint8)
# For a batch, by the lanes of a register: the most rows of inputs whose sums still fit the registers.
TILE_HEIGHTS = {16: 4, 8: 3}
_PREFETCH_BYTES = 2048


def tiles(lanes: int) -> list[Tile]:
    return [(dtype, *shape) for dtype in WEIGHT_TYPES for shape in ((1, 1), (1, 4), (TILE_HEIGHTS[lanes], 4))]


def _prefetch(weights: Row, width: int, offset: Value, size: int) -> None:
    """Rows of weights follow one another, so this walks through a later tile at the pace of the sums."""
    for line in range(0, width * size, 64) if width > 1 else ():
        (weights.address + weights.step * width + _PREFETCH_BYTES + offset * width + line).prefetch()


def _int4_sums(tile: Tile, lanes: int, length: Value, rows: Sequence[Row]) -> list[list[Value]]:
    """One operation takes out each half of a byte, as a multiple of a power of two. The inputs make up for that."""
    (_, height, width), (_, inputs, weights, scales), kind = tile, rows, vector_of(FLOAT, lanes)
    sums = [[Variable(length.new(kind(None))) for _ in range(width)] for _ in range(height)]
    with loop(length, step=GROUP) as start:
        _prefetch(weights, width, start >> 1, GROUP // 2)
        for j in range(width):
            first, parts = weights.address + weights.step * j + (start >> 1), []
            bits = (scales.address + scales.step * j + (start >> 4)).load(INT16)
            scale = from_bf16(bits.spread().lanes(range(lanes)))
            for lane in range(0, LANES, lanes):
                pairs = (first + lane).load(vector_of(INT8, lanes)).cast("sext", INT32)
                parts += [(lane, 2.0**-28, pairs << 28), (lane + LANES, 2.0**-4, pairs & -16)]
            for i in range(height):
                given = inputs.address + inputs.step * i + start * 4
                term, *more = ((given + 4 * x).load(kind) * y * z.cast("sitofp", FLOAT) for x, y, z in parts)
                sums[i][j].set(sums[i][j].get() + sum(more, term) * scale)
    return [[x.get() for x in row] for row in sums]


def _plain_sums(tile: Tile, lanes: int, length: Value, rows: Sequence[Row]) -> list[list[Value]]:
    (dtype, height, width), (_, inputs, weights, _) = tile, rows
    kind, convert = STORED_TYPES[dtype]
    lanes = lanes if height > 1 else LANES  # one row needs more sums, to hide their latency
    sums = [[Variable(length.new(vector_of(FLOAT, lanes)(None))) for _ in range(width)] for _ in range(height)]

    def accumulate(start: Value, mask: Value | None) -> None:
        _prefetch(weights, width, start * dtype.itemsize, LANES * dtype.itemsize)
        places = [weights.address + weights.step * j + start * dtype.itemsize for j in range(width)]
        vectors = [x.load_lanes(mask) if dtype == torch.float32 else convert(x.load(vector_of(kind))) for x in places]
        for lane in range(0, LANES, lanes):
            picks = range(lane, lane + lanes)
            given = [
                (inputs.address + start * 4 + inputs.step * i).load_lanes(mask).lanes(picks) for i in range(height)
            ]
            for j, i in itertools.product(range(width), range(height)):
                sums[i][j].set(sums[i][j].get() + given[i] * vectors[j].lanes(picks))

    if dtype == torch.float32:
        for start, mask in vectors_of_row(length):
            accumulate(start, mask)
    else:
        with loop(length, step=LANES) as start:
            accumulate(start, None)
    return [[x.get() for x in row] for row in sums]


def product(lanes: int, variant: Value, length: Value, rows: Sequence[Row]) -> None:
    """One tile of inputs @ weights.T. Here a step leads to the tile's next row, and only fp32 rows may be ragged."""
    known, out = tiles(lanes), rows[0]
    for number in cases(variant, len(known)):
        find_sums = _int4_sums if known[number][0] == torch.uint8 else _plain_sums
        for i, sums in enumerate(find_sums(known[number], lanes, length, rows)):
            (out.address + out.step * i).store(folded(sums, Value.__add__))
