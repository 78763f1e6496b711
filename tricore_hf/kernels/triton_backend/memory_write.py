"""The memory's writes, and their gradients.

Token i of a chunk adds U[i] ⊗ P[i] to F, where P holds the write keys and (I + A)·U = η·(V − carry·P·F₀ᵀ). `prepare`
inverts I + A for all chunks at once, and `advance` then goes through a row's chunks in order. It works on transposes,
which keeps each result in registers as the left operand of the next product. That is why buffers of updates hold Uᵀ.
"""

import triton
import triton.language as tl

from tricore_hf.kernels.triton_backend.chunks import (
    left_after,
    load_scalars,
    load_tokens,
    locate,
    matmul,
    matmul_fine_left,
    matmul_fine_right,
    matrix_rows,
    overlap_decays,
    read_clock,
    scratch_tile,
    store_tokens,
    token_scalars,
)

# The rows of a chunk's table of factors, each with one number a token.
RATE = tl.constexpr(0)  # η, and 0 at a pad
CARRY = tl.constexpr(1)  # what is left of F₀ just before the token's write
LASTING = tl.constexpr(2)  # what is left of the token's write at the chunk's end
KEPT = tl.constexpr(3)  # what is left of F₀ at the chunk's end: the same for all tokens
FACTOR_COUNT = tl.constexpr(4)


@triton.jit
def _factor_row(factors, index, ROW: tl.constexpr, FORM: tl.constexpr):
    return factors + (tl.cast(index, tl.int64) * FACTOR_COUNT + ROW) * FORM.chunk


@triton.jit
def _factor(factors, index, ROW: tl.constexpr, FORM: tl.constexpr):
    return _factor_row(factors, index, ROW, FORM) + tl.arange(0, FORM.chunk)


@triton.jit
def _invert(overlap, FORM: tl.constexpr):
    """(I + overlap)⁻¹ for a strictly lower triangle, by doubling the size of the inverted diagonal blocks."""
    token = tl.arange(0, FORM.chunk)
    differing_bits = token[:, None] ^ token[None, :]
    inverse = tl.where(differing_bits == 0, 1.0, tl.where(differing_bits == 1, -overlap, 0))
    for level in tl.static_range(1, FORM.chunk.bit_length() - 1):
        corners = tl.where(differing_bits >> level == 1, -overlap, 0)
        # The entries are bounded because keys are no longer than 1.
        inverse = matmul(matmul(inverse, corners, FORM, BOUNDED=True), inverse, FORM, inverse, BOUNDED=True)
    return inverse


@triton.jit(do_not_specialize=["length"])
def prepare(write_keys, rates, log_decays, events, factors, inverses, length, FORM: tl.constexpr):
    index = tl.program_id(0)
    place = locate(index, length, FORM)
    head = place[0]
    log_decay = tl.load(log_decays + head)
    clock, live = read_clock(events, place, FORM)
    rate = tl.where(live, load_scalars(rates + head, place, FORM.heads, FORM), 0)
    end = tl.max(clock, 0)
    tl.store(_factor(factors, index, RATE, FORM), rate)
    tl.store(_factor(factors, index, CARRY, FORM), left_after(clock - 1, log_decay))
    tl.store(_factor(factors, index, LASTING, FORM), left_after(end - clock, log_decay))
    tl.store(_factor(factors, index, KEPT, FORM), left_after(end, log_decay))
    if FORM.delta:
        keys = load_tokens(write_keys, place, FORM)
        overlap = rate[:, None] * overlap_decays(clock, log_decay, FORM)[1] * matmul(keys, keys.T, FORM)
        tl.store(scratch_tile(inverses, index, FORM.chunk, FORM.chunk), _invert(overlap, FORM))


@triton.jit
def _locate_stripe(length, FORM: tl.constexpr):
    """The rows of F are independent, so a program carries one stripe of them through one head of one row."""
    stripes: tl.constexpr = FORM.block // FORM.value_block
    matrix, stripe = tl.program_id(0) // stripes, tl.program_id(0) % stripes
    return matrix, stripe, matrix // FORM.heads, matrix % FORM.heads, tl.cdiv(length, FORM.chunk)


@triton.jit
def _locate_chunk(row, head, chunk, length, FORM: tl.constexpr):
    """The inverse of `locate`: a chunk's index, with its place."""
    position = chunk * FORM.chunk
    index = (row * tl.cdiv(length, FORM.chunk) + chunk) * FORM.heads + head
    return index, (head, row.to(tl.int64) * length + position, length - position)


@triton.jit
def _stripe_tile(buffer, index, stripe, COLUMNS: tl.constexpr, FORM: tl.constexpr):
    return scratch_tile(buffer, index * (FORM.block // FORM.value_block) + stripe, FORM.value_block, COLUMNS)


@triton.jit
def _load_value_stripe(values, place, stripe, FORM: tl.constexpr):
    head, first_token, remaining = place
    token, row = tl.arange(0, FORM.chunk)[None, :], stripe * FORM.value_block + tl.arange(0, FORM.value_block)[:, None]
    pointers = values + (first_token * FORM.heads + head) * FORM.size + (token * (FORM.heads * FORM.size) + row)
    return tl.load(pointers, (token < remaining) & (row < FORM.size), 0)


@triton.jit(do_not_specialize=["length"])
def advance(
    write_keys, values, factors, inverses, initial_state, updates, start_states, final_state, length, FORM: tl.constexpr
):
    matrix, stripe, row, head, chunks = _locate_stripe(length, FORM)
    pointers, mask = matrix_rows(initial_state, matrix, stripe * FORM.value_block, FORM.value_block, FORM)
    state = tl.load(pointers, mask, 0)
    for chunk in range(chunks):
        index, place = _locate_chunk(row, head, chunk, length, FORM)
        keys = load_tokens(write_keys, place, FORM)
        update = _load_value_stripe(values, place, stripe, FORM).to(tl.float32)
        rate = tl.load(_factor(factors, index, RATE, FORM))[None, :]
        lasting = tl.load(_factor(factors, index, LASTING, FORM))[None, :]
        kept = tl.load(_factor_row(factors, index, KEPT, FORM))
        tl.store(_stripe_tile(start_states, index, stripe, FORM.block, FORM), state)
        if FORM.delta:
            carry = tl.load(_factor(factors, index, CARRY, FORM))[None, :]
            inverse = tl.load(scratch_tile(inverses, index, FORM.chunk, FORM.chunk))
            error = update - carry * matmul(state, keys.T, FORM)
            update = matmul_fine_right(rate * error, inverse.T, FORM)
        else:
            update *= rate
        tl.store(_stripe_tile(updates, index, stripe, FORM.chunk, FORM), update)
        # Added outside the tensor cores, whose sums round towards zero and would wear a long-lived state down.
        state = tl.fma(kept, state, matmul_fine_left(lasting * update, keys, FORM))
    pointers, mask = matrix_rows(final_state, matrix, stripe * FORM.value_block, FORM.value_block, FORM)
    tl.store(pointers, state, mask)


@triton.jit(do_not_specialize=["length"])
def advance_backward(
    write_keys,
    factors,
    inverses,
    update_grads,
    start_state_grads,
    final_state_grad,
    error_grads,
    end_state_grads,
    initial_state_grad,
    length,
    FORM: tl.constexpr,
):
    """From the reads' gradients for U and F₀, the whole gradients of each chunk's right-hand side and end state."""
    matrix, stripe, row, head, chunks = _locate_stripe(length, FORM)
    pointers, mask = matrix_rows(final_state_grad, matrix, stripe * FORM.value_block, FORM.value_block, FORM)
    state_grad = tl.load(pointers, mask, 0)
    for chunks_done in range(chunks):
        index, place = _locate_chunk(row, head, chunks - 1 - chunks_done, length, FORM)
        keys = load_tokens(write_keys, place, FORM)
        update_grad = tl.load(_stripe_tile(update_grads, index, stripe, FORM.chunk, FORM)).to(tl.float32)
        start_state_grad = tl.load(_stripe_tile(start_state_grads, index, stripe, FORM.block, FORM)).to(tl.float32)
        lasting = tl.load(_factor(factors, index, LASTING, FORM))[None, :]
        kept = tl.load(_factor_row(factors, index, KEPT, FORM))
        tl.store(_stripe_tile(end_state_grads, index, stripe, FORM.block, FORM), state_grad)
        error_grad = update_grad + lasting * matmul(state_grad, keys.T, FORM)
        if FORM.delta:
            erasure = tl.load(_factor(factors, index, RATE, FORM)) * tl.load(_factor(factors, index, CARRY, FORM))
            inverse = tl.load(scratch_tile(inverses, index, FORM.chunk, FORM.chunk))
            error_grad = matmul_fine_right(error_grad, inverse, FORM)
            start_state_grad = matmul(-erasure[None, :] * error_grad, keys, FORM, start_state_grad)
        tl.store(_stripe_tile(error_grads, index, stripe, FORM.chunk, FORM), error_grad)
        state_grad = tl.fma(kept, state_grad, start_state_grad)
    pointers, mask = matrix_rows(initial_state_grad, matrix, stripe * FORM.value_block, FORM.value_block, FORM)
    tl.store(pointers, state_grad, mask)


@triton.jit(do_not_specialize=["length"])
def prepare_backward(
    write_keys,
    values,
    log_decays,
    events,
    factors,
    updates,
    start_states,
    error_grads,
    end_state_grads,
    write_key_grads,
    value_grads,
    rate_grads,
    log_decay_grads,
    length,
    FORM: tl.constexpr,
):
    """The gradients of the writes' inputs. Those of the keys and the decay are added to what the reads left there."""
    index = tl.program_id(0)
    place = locate(index, length, FORM)
    head = place[0]
    clock, live = read_clock(events, place, FORM)
    end = tl.max(clock, 0)
    rate = tl.load(_factor(factors, index, RATE, FORM))
    keys = load_tokens(write_keys, place, FORM)
    update = tl.load(scratch_tile(updates, index, FORM.block, FORM.chunk))
    error_grad = tl.load(scratch_tile(error_grads, index, FORM.block, FORM.chunk)).T
    start_state = tl.load(scratch_tile(start_states, index, FORM.block, FORM.block))
    end_state_grad = tl.load(scratch_tile(end_state_grads, index, FORM.block, FORM.block))

    store_tokens(value_grads, rate[:, None] * error_grad.to(tl.float32), place, FORM)
    rate_grad = tl.sum(error_grad.to(tl.float32) * load_tokens(values, place, FORM).to(tl.float32), 1)
    kept_grad = tl.sum(end_state_grad.to(tl.float32) * start_state.to(tl.float32))
    key_grad = tl.load(_factor(factors, index, LASTING, FORM))[:, None] * matmul(update.T, end_state_grad, FORM)
    log_decay_grad = (end - clock) * tl.sum(key_grad * keys.to(tl.float32), 1)
    if FORM.delta:
        carried = tl.load(_factor(factors, index, CARRY, FORM))[:, None] * matmul(error_grad, start_state, FORM)
        key_grad -= rate[:, None] * carried
        carried_along_key = tl.sum(carried * keys.to(tl.float32), 1)

        ticks, decays = overlap_decays(clock, tl.load(log_decays + head), FORM)
        pull = decays * matmul(error_grad, update, FORM)
        pull_along_keys = pull * matmul(keys, keys.T, FORM)
        rate_grad -= carried_along_key + tl.sum(pull_along_keys, 1)
        log_decay_grad -= rate * ((clock - 1) * carried_along_key + tl.sum(ticks * pull_along_keys, 1))
        similarity_grad = -rate[:, None] * pull
        key_grad = matmul(similarity_grad, keys, FORM, key_grad)
        key_grad = matmul(similarity_grad.T, keys, FORM, key_grad)

    key_grad += load_tokens(write_key_grads, place, FORM).to(tl.float32)
    through_end_state = end * tl.load(_factor_row(factors, index, KEPT, FORM)) * kept_grad
    total = tl.load(log_decay_grads + index) + through_end_state + tl.sum(log_decay_grad, 0)
    tl.debug_barrier()  # every thread has read what is replaced here
    store_tokens(write_key_grads, key_grad, place, FORM)
    tl.store(log_decay_grads + index, total)
    pointers, mask = token_scalars(rate_grads + head, place, FORM.heads, FORM)
    tl.store(pointers, tl.where(live, rate_grad, 0), mask)
