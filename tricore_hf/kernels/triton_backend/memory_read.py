"""The memory's reads, and their gradients. Given U and F₀, chunks are independent and all hops share one load."""

import triton
import triton.language as tl

from tricore_hf.kernels.triton_backend.chunks import (
    left_after,
    load_matrix,
    load_scalars,
    load_tokens,
    locate,
    matmul,
    matrix_rows,
    read_clock,
    scratch_tile,
    store_tokens,
    token_scalars,
)
from tricore_hf.kernels.triton_backend.common import unit, unit_backward


@triton.jit
def _reach(clock, log_decay, READER_AXIS: tl.constexpr, FORM: tl.constexpr):
    """For each pair of tokens: the ticks from the one's write to the other's read, and what is left of it by then."""
    token = tl.arange(0, FORM.chunk)
    ticks = tl.expand_dims(clock, 1 - READER_AXIS) - tl.expand_dims(clock, READER_AXIS)
    visible = tl.expand_dims(token, 1 - READER_AXIS) >= tl.expand_dims(token, READER_AXIS)
    return ticks, tl.where(visible, left_after(ticks, log_decay), 0)


@triton.jit
def _load_chunk(write_keys, updates, start_states, clock, log_decay, index, place, FORM: tl.constexpr):
    return (
        load_tokens(write_keys, place, FORM),
        tl.load(scratch_tile(updates, index, FORM.block, FORM.chunk)),
        tl.load(scratch_tile(start_states, index, FORM.block, FORM.block)),
        left_after(clock, log_decay)[:, None],
        _reach(clock, log_decay, 0, FORM)[1],
    )


@triton.jit
def _look_up(query, chunk, FORM: tl.constexpr):
    keys, update, start_state, carry, reach = chunk
    carried = carry * matmul(query, start_state.T, FORM)
    return matmul(reach * matmul(query, keys.T, FORM), update.T, FORM, carried)


@triton.jit
def _next_query(found, hops, hop, head, FORM: tl.constexpr):
    return unit(matmul(found, load_matrix(hops, hop * FORM.heads + head, FORM).T, FORM, found))


@triton.jit
def _weight(hop_weights, hop, place, FORM: tl.constexpr):
    return load_scalars(hop_weights + hop, place, FORM.hops + 1, FORM)[:, None]


@triton.jit(do_not_specialize=["length"])
def read(
    write_keys,
    read_keys,
    log_decays,
    hops,
    hop_weights,
    events,
    updates,
    start_states,
    recalled,
    length,
    FORM: tl.constexpr,
):
    index = tl.program_id(0)
    place = locate(index, length, FORM)
    head = place[0]
    query = load_tokens(read_keys, place, FORM)
    clock = read_clock(events, place, FORM)[0]
    chunk = _load_chunk(write_keys, updates, start_states, clock, tl.load(log_decays + head), index, place, FORM)
    found = _look_up(query, chunk, FORM)
    total = _weight(hop_weights, 0, place, FORM) * found
    for hop in range(FORM.hops):
        found = _look_up(_next_query(found, hops, hop, head, FORM)[0], chunk, FORM)
        total += _weight(hop_weights, hop + 1, place, FORM) * found
    store_tokens(recalled, total, place, FORM)


# A program's notes hold these three tiles for each read of the chunk in hand.
QUERY = tl.constexpr(0)
FOUND = tl.constexpr(1)
FOUND_GRAD = tl.constexpr(2)
NOTE_COUNT = tl.constexpr(3)


@triton.jit
def _note(notes, hop, KIND: tl.constexpr, FORM: tl.constexpr):
    return scratch_tile(notes, (tl.program_id(0) * (FORM.hops + 1) + hop) * NOTE_COUNT + KIND, FORM.chunk, FORM.block)


@triton.jit
def _unit_factor_note(unit_factors, hop, FORM: tl.constexpr):
    return scratch_tile(unit_factors, tl.program_id(0) * FORM.hops + hop, FORM.chunk, 1)


@triton.jit
def _store_weight_grad(weight_grads, hop, found, recalled_grad, place, FORM: tl.constexpr):
    reads: tl.constexpr = FORM.hops + 1
    pointers, mask = token_scalars(weight_grads + (place[0] * reads + hop), place, FORM.heads * reads, FORM)
    tl.store(pointers, tl.sum(found * recalled_grad.to(tl.float32), 1), mask)


@triton.jit
def _look_up_backward(found_grad, query, chunk, FORM: tl.constexpr):
    """The query's gradient, and each token's gradient for the logarithm of `carry`."""
    keys, update, start_state, carry, reach = chunk
    carried = carry * matmul(found_grad, start_state, FORM)
    log_carry_grad = tl.sum(carried * query.to(tl.float32), 1)
    return matmul(reach * matmul(found_grad, update, FORM), keys, FORM, carried), log_carry_grad


@triton.jit(do_not_specialize=["length", "chunk_count"])
def read_backward(
    write_keys,
    read_keys,
    log_decays,
    hops,
    hop_weights,
    events,
    updates,
    start_states,
    recalled_grads,
    notes,
    unit_factors,
    write_key_grads,
    read_key_grads,
    log_decay_grads,
    hop_grads,
    weight_grads,
    update_grads,
    start_state_grads,
    length,
    chunk_count,
    FORM: tl.constexpr,
):
    """A program takes every n-th chunk of one head, so that its notes stay in cache and its hop gradients add up.

    Registers cannot hold the hops' chain and the sums over the hops at once. So there are three passes over the hops,
    which talk through the notes.
    """
    CHUNK: tl.constexpr = FORM.chunk
    BLOCK: tl.constexpr = FORM.block
    # Hoisting the tiles' addresses out of this loop would spill registers.
    for index in tl.range(tl.program_id(0), chunk_count, tl.num_programs(0), disable_licm=True):
        place = locate(index, length, FORM)
        head = place[0]
        first_query = load_tokens(read_keys, place, FORM)
        recalled_grad = load_tokens(recalled_grads, place, FORM)
        log_decay = tl.load(log_decays + head)
        clock = read_clock(events, place, FORM)[0]
        chunk = _load_chunk(write_keys, updates, start_states, clock, log_decay, index, place, FORM)
        keys, update, _start_state, carry, _reach_by_reader = chunk

        # Replay the reads.
        tl.store(_note(notes, 0, QUERY, FORM), first_query)
        found = _look_up(first_query, chunk, FORM)
        _store_weight_grad(weight_grads, 0, found, recalled_grad, place, FORM)
        for hop in range(FORM.hops):
            query, unit_factor = _next_query(found, hops, hop, head, FORM)
            tl.store(_note(notes, hop, FOUND, FORM), found)
            tl.store(_note(notes, hop + 1, QUERY, FORM), query)
            tl.store(_unit_factor_note(unit_factors, hop, FORM), unit_factor)
            found = _look_up(query, chunk, FORM)
            _store_weight_grad(weight_grads, hop + 1, found, recalled_grad, place, FORM)
        tl.debug_barrier()

        # Go back along the chain.
        found_grad = _weight(hop_weights, FORM.hops, place, FORM) * recalled_grad.to(tl.float32)
        log_carry_grad = tl.zeros((CHUNK,), tl.float32)
        for hops_done in range(FORM.hops):
            hop = FORM.hops - 1 - hops_done
            query = tl.load(_note(notes, hop + 1, QUERY, FORM))
            unit_factor = tl.load(_unit_factor_note(unit_factors, hop, FORM))
            earlier_found = tl.load(_note(notes, hop, FOUND, FORM))
            hop_matrix = load_matrix(hops, hop * FORM.heads + head, FORM)
            tl.store(_note(notes, hop + 1, FOUND_GRAD, FORM), found_grad)
            query_grad, log_carry_term = _look_up_backward(found_grad, query, chunk, FORM)
            log_carry_grad += log_carry_term
            hopped_grad = unit_backward(query_grad, query.to(tl.float32), unit_factor)
            pointers, mask = matrix_rows(hop_grads, tl.program_id(0) * FORM.hops + hop, 0, FORM.block, FORM)
            hop_grad = matmul(hopped_grad.T, earlier_found, FORM)
            # No other program adds here, so the order of the sum is fixed. An atomic just saves waiting for a load.
            tl.atomic_add(pointers, hop_grad, mask, sem="relaxed")
            found_grad = hopped_grad + _weight(hop_weights, hop, place, FORM) * recalled_grad.to(tl.float32)
            found_grad = matmul(hopped_grad, hop_matrix, FORM, found_grad)
        tl.store(_note(notes, 0, FOUND_GRAD, FORM), found_grad)
        query_grad, log_carry_term = _look_up_backward(found_grad, first_query, chunk, FORM)
        store_tokens(read_key_grads, query_grad, place, FORM)
        log_decay_grad = tl.sum(clock * (log_carry_grad + log_carry_term), 0)
        tl.debug_barrier()

        # Sum over the hops what each gives to the keys, U and F₀.
        ticks, reach = _reach(clock, log_decay, 1, FORM)
        key_grad = tl.zeros((CHUNK, BLOCK), tl.float32)
        update_grad = tl.zeros((CHUNK, BLOCK), tl.float32)
        log_reach_grad = tl.zeros((CHUNK,), tl.float32)
        for hop in range(FORM.hops + 1):
            query = tl.load(_note(notes, hop, QUERY, FORM))
            noted_grad = tl.load(_note(notes, hop, FOUND_GRAD, FORM))
            score = reach * matmul(keys, query.T, FORM)
            score_grad = matmul(update.T, noted_grad.T, FORM)
            log_reach_grad += tl.sum(ticks * score * score_grad, 1)
            update_grad = matmul(score, noted_grad, FORM, update_grad)
            key_grad = matmul(reach * score_grad, query, FORM, key_grad)
        store_tokens(write_key_grads, key_grad, place, FORM)
        tl.store(scratch_tile(update_grads, index, FORM.block, FORM.chunk), update_grad.T)
        tl.store(log_decay_grads + index, log_decay_grad + tl.sum(log_reach_grad, 0))
        start_state_grad = tl.zeros((BLOCK, BLOCK), tl.float32)
        for hop in range(FORM.hops + 1):
            carried_grad = carry * tl.load(_note(notes, hop, FOUND_GRAD, FORM)).to(tl.float32)
            query = tl.load(_note(notes, hop, QUERY, FORM))
            start_state_grad = matmul(carried_grad.T, query, FORM, start_state_grad)
        tl.store(scratch_tile(start_state_grads, index, FORM.block, FORM.block), start_state_grad)
        tl.debug_barrier()
