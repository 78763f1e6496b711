"""The memory for a single token, as in decoding: one launch, with F in registers."""

import triton
import triton.language as tl

from tricore_hf.kernels.triton_backend.chunks import load_matrix, matrix_rows
from tricore_hf.kernels.triton_backend.common import PAD, START, unit


@triton.jit
def _apply(matrix, vector):
    """Vectors are [1, d]."""
    return tl.sum(matrix * vector, 1)[None, :]


@triton.jit
def step(
    write_keys,
    values,
    read_keys,
    rates,
    log_decays,
    hops,
    hop_weights,
    initial_state,
    events,
    recalled,
    final_state,
    FORM: tl.constexpr,
):
    index = tl.program_id(0)
    row, head = index // FORM.heads, index % FORM.heads
    column = tl.arange(0, FORM.block)[None, :]
    in_vectors, real_column = index.to(tl.int64) * FORM.size + column, column < FORM.size
    key = tl.load(write_keys + in_vectors, real_column, 0).to(tl.float32)
    error = tl.load(values + in_vectors, real_column, 0).to(tl.float32)
    query = tl.load(read_keys + in_vectors, real_column, 0).to(tl.float32)
    event = tl.load(events + row)

    state = tl.where((event & START) != 0, 0, load_matrix(initial_state, index, FORM))
    if FORM.delta:
        error -= _apply(state, key)
    written = tl.exp(tl.load(log_decays + head)) * state + (tl.load(rates + index) * error).T * key
    state = tl.where((event & PAD) != 0, state, written)

    weights = hop_weights + row * (FORM.hops + 1)
    found = _apply(state, query)
    total = tl.load(weights) * found
    for hop in range(FORM.hops):
        found = _apply(state, unit(found + _apply(load_matrix(hops, hop * FORM.heads + head, FORM), found))[0])
        total += tl.load(weights + hop + 1) * found
    tl.store(recalled + in_vectors, total, real_column)
    pointers, mask = matrix_rows(final_state, index, 0, FORM.block, FORM)
    tl.store(pointers, state, mask)
