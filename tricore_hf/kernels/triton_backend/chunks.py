"""How the memory's kernels see one head of one chunk of tokens: its tiles, its decays and its matrix products."""

from dataclasses import dataclass

import triton
import triton.language as tl

from tricore_hf.kernels.triton_backend.common import PAD, START

# A chunk's clock advances by 1 at every live token, and by DOCUMENT more where a document starts. The difference of two
# readings is therefore an exact count of decays, and reaches DOCUMENT just when the state was zeroed in between.
DOCUMENT = tl.constexpr(256)


@dataclass(frozen=True)
class Form:
    """What the memory's kernels are compiled for."""

    heads: int
    size: int
    hops: int
    delta: bool
    narrow: bool  # whether matrix products have 16-bit operands
    chunk: int
    block: int  # the head size, padded to a tile's side
    value_block: int  # how many rows of F one program carries from chunk to chunk


@triton.jit
def locate(index, length, FORM: tl.constexpr):
    """For the index-th of [batch, chunks, heads]: its head, its first token, and how many tokens its row has left."""
    chunks = tl.cdiv(length, FORM.chunk)
    row, position = index // FORM.heads // chunks, index // FORM.heads % chunks * FORM.chunk
    return index % FORM.heads, row.to(tl.int64) * length + position, length - position


@triton.jit
def token_tile(tensor, place, FORM: tl.constexpr):
    """Pointers and mask for a chunk of a [B, T, H, d] tensor."""
    head, first_token, remaining = place
    token, column = tl.arange(0, FORM.chunk)[:, None], tl.arange(0, FORM.block)[None, :]
    pointers = tensor + (first_token * FORM.heads + head) * FORM.size + (token * (FORM.heads * FORM.size) + column)
    return pointers, (token < remaining) & (column < FORM.size)


@triton.jit
def load_tokens(tensor, place, FORM: tl.constexpr):
    pointers, mask = token_tile(tensor, place, FORM)
    return tl.load(pointers, mask, 0)


@triton.jit
def store_tokens(tensor, tile, place, FORM: tl.constexpr):
    pointers, mask = token_tile(tensor, place, FORM)
    tl.store(pointers, tile, mask)


@triton.jit
def token_scalars(tensor, place, STRIDE: tl.constexpr, FORM: tl.constexpr):
    """Pointers and mask for one number a token, in a [B, T, STRIDE] tensor."""
    _head, first_token, remaining = place
    token = tl.arange(0, FORM.chunk)
    return tensor + first_token * STRIDE + token * STRIDE, token < remaining


@triton.jit
def load_scalars(tensor, place, STRIDE: tl.constexpr, FORM: tl.constexpr):
    pointers, mask = token_scalars(tensor, place, STRIDE, FORM)
    return tl.load(pointers, mask, 0)


@triton.jit
def matrix_rows(tensor, index, first_row, ROWS: tl.constexpr, FORM: tl.constexpr):
    """Pointers and mask for some rows of the index-th matrix in a [..., d, d] tensor."""
    row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, FORM.block)[None, :]
    pointers = tensor + tl.cast(index, tl.int64) * (FORM.size * FORM.size) + (row * FORM.size + column)
    return pointers, (row < FORM.size) & (column < FORM.size)


@triton.jit
def load_matrix(tensor, index, FORM: tl.constexpr):
    pointers, mask = matrix_rows(tensor, index, 0, FORM.block, FORM)
    return tl.load(pointers, mask, 0)


@triton.jit
def scratch_tile(buffer, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers to the index-th tile of a buffer that holds whole tiles, and so needs no mask."""
    within = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return buffer + tl.cast(index, tl.int64) * (ROWS * COLUMNS) + within


@triton.jit
def read_clock(events, place, FORM: tl.constexpr):
    """The clock after each token, and which tokens are live."""
    pointers, mask = token_scalars(events, place, 1, FORM)
    event = tl.load(pointers, mask, PAD).to(tl.int32)
    live = (event & PAD) == 0
    return tl.cumsum(live.to(tl.int32) + tl.where((event & START) != 0, DOCUMENT, 0), 0), live


@triton.jit
def left_after(ticks, log_decay):
    """What is left of a write after this many ticks of the clock."""
    return tl.where(ticks < DOCUMENT, tl.exp(log_decay * tl.maximum(ticks, 0).to(tl.float32)), 0)


@triton.jit
def overlap_decays(clock, log_decay, FORM: tl.constexpr):
    """[i, j]: the ticks from token j's write until just before token i's, and what is left of it by then."""
    token = tl.arange(0, FORM.chunk)
    ticks = clock[:, None] - clock[None, :] - 1
    return ticks, tl.where(token[:, None] > token[None, :], left_after(ticks, log_decay), 0)


@triton.jit
def matmul(left, right, FORM: tl.constexpr, addend=None, BOUNDED: tl.constexpr = False):
    """left·right + addend, summed in fp32. BOUNDED operands are of order 1, so they can have fp16's finer steps."""
    if FORM.narrow:
        dtype: tl.constexpr = tl.float16 if BOUNDED else tl.bfloat16
        product = tl.dot(left.to(dtype), right.to(dtype), addend)
    else:
        product = tl.dot(left.to(tl.float32), right.to(tl.float32), addend, input_precision="tf32x3")
    return product


@triton.jit
def _bf16_remainder(x):
    return x.to(tl.float32) - x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def matmul_fine_left(left, right, FORM: tl.constexpr, addend=None):
    """`matmul`, with a second pass for what bf16 drops of `left`.

    Where a key repeats, each write undoes the one before, and only their rounding errors add up over the chunk.
    """
    if FORM.narrow:
        addend = matmul(_bf16_remainder(left), right, FORM, addend)
    return matmul(left, right, FORM, addend)


@triton.jit
def matmul_fine_right(left, right, FORM: tl.constexpr, addend=None):
    if FORM.narrow:
        addend = matmul(left, _bf16_remainder(right), FORM, addend)
    return matmul(left, right, FORM, addend)
