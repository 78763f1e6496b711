"""The memory's backward kernel. A task takes one head of a group of rows.

The forward pass saves nothing. For each row, the task replays the writes to get F at the start of every chunk, into
scratch space that its thread uses again for the next row. Then it walks the chunks backwards and redoes their reads.
"""

from typing import Annotated, NamedTuple

from tricore_hf.kernels.numba_backend import memory_chunks as chunks
from tricore_hf.kernels.numba_backend.arrays import Array, tile
from tricore_hf.kernels.numba_backend.launch import Events
from tricore_hf.kernels.numba_backend.memory_chunks import (
    AGE,
    CARRY,
    CARRY_BEFORE,
    CHUNK,
    LASTING,
    LIVE,
    TOKEN_TABLES,
    Decays,
    Hops,
    HopWeights,
    LogDecay,
    PerToken,
    Rate,
    State,
)
from tricore_hf.kernels.numba_backend.tiles import multiply, multiply_add, transpose
from tricore_hf.kernels.numba_backend.vectors import Vector, inlined, jitted, total, zeros

LogDecayShares = Annotated[Array, "groups heads 1"]
HopsShares = Annotated[Array, "groups hops heads SIZE SIZE"]
HopWeightsShares = Annotated[Array, "batch heads chunks reads CHUNK"]


class Writes(NamedTuple):
    """A chunk's start state, keys and updates, or their gradients."""

    fast: Array
    keys: Array
    updates: Array


@inlined
def _dot(left: Array, right: Array) -> Vector:
    """The sum over the rows of left ⊙ right."""
    result = zeros(left, left.lanes)
    for i in range(len(left)):
        result += left[i] * right[i]
    return result


# Each of the next three functions undoes its namesake, and returns its term of the gradient of log λ. Every decay is
# λ to the power of a token count, so that term is a sum of count · product · the product's gradient.


@jitted
def _apply_writes_grad(grads: Writes, writes: Writes, by_token: Array) -> Vector:
    """Start the gradients of the keys and updates, and take that of F from the chunk's end to its start."""
    (fast, keys, updates) = writes
    size = writes.fast.lanes
    key_columns, columns = tile(fast, size, CHUNK), tile(fast, size, CHUNK)
    transpose(key_columns, keys)
    multiply(columns, grads.fast, key_columns)
    transpose(grads.updates, columns)
    multiply(grads.keys, updates, grads.fast)
    for channel in range(size):
        grads.fast[channel] *= by_token[CARRY, CHUNK - 1]
    aging = by_token[AGE, CHUNK - 1] * _dot(grads.fast, fast)
    for j in range(CHUNK):
        grads.updates[j] *= by_token[LASTING, j]
        grads.keys[j] *= by_token[LASTING, j]
        aging += (by_token[AGE, CHUNK - 1] - by_token[AGE, j]) * grads.keys[j] * keys[j]
    return total(aging)


@jitted
def _read_grad(
    queries_grad: Array, grads: Writes, found_grad: Array, scores: Array, queries: Array, writes: Writes, decays: Decays
) -> Vector:
    """Fill `queries_grad` and add to `grads`. It overwrites `found_grad`."""
    (fast, keys, updates), by_token = writes, decays.by_token
    rows, scores_grad = tile(fast, CHUNK, fast.lanes), tile(fast, CHUNK, CHUNK)
    transpose(rows, found_grad)
    multiply(scores_grad, updates, found_grad)
    multiply_add(grads.updates, scores, rows, 1)
    for channel in range(len(fast)):
        found_grad[channel] *= by_token[CARRY]
    transpose(rows, queries)
    multiply(queries_grad, fast.T, found_grad)
    multiply_add(grads.fast, found_grad, rows, 1)
    aging = by_token[AGE] * _dot(queries_grad, queries)
    for j in range(CHUNK):
        aging += (by_token[AGE] - by_token[AGE, j]) * scores[j] * scores_grad[j]
        scores_grad[j] *= decays.reach[j]
    multiply_add(queries_grad, keys.T, scores_grad, 1)
    multiply_add(grads.keys, scores_grad, rows, 1)
    return total(aging)


@jitted
def _solve_writes_grad(
    errors_grad: Array, grads: Writes, overlap: Array, rates: Array, writes: Writes, decays: Decays
) -> Vector:
    """For the delta rule: fill `errors_grad`, and add to `grads` what flows through the erasures."""
    (fast, keys, updates), by_token = writes, decays.by_token
    size = writes.fast.lanes
    for j in range(CHUNK - 1, -1, -1):
        update_grad = grads.updates[j]
        for i in range(CHUNK - 1, j, -1):
            update_grad -= overlap[j, i] * errors_grad[i]
        grads.updates[j], errors_grad[j] = update_grad, rates[0, j] * update_grad

    columns, rows = tile(fast, size, CHUNK), tile(fast, CHUNK, size)
    overlap_grad, mirrored = tile(fast, CHUNK, CHUNK), tile(fast, CHUNK, CHUNK)
    transpose(columns, errors_grad)
    multiply(overlap_grad, updates, columns)
    overlap_aging = zeros(fast, CHUNK)
    for j in range(CHUNK):
        overlap_aging -= (by_token[AGE] - 1 - by_token[AGE, j]) * overlap[j] * overlap_grad[j]
        overlap_grad[j] *= -1 * decays.reach_before[j]
    transpose(mirrored, overlap_grad)
    for j in range(CHUNK):
        overlap_grad[j] += mirrored[j]
    multiply_add(grads.keys, overlap_grad, keys, 1)

    for channel in range(size):
        columns[channel] *= -1 * by_token[CARRY_BEFORE]
    multiply_add(grads.fast, columns, keys, 1)
    multiply(rows, columns.T, fast)
    aging = zeros(fast, size)
    for i in range(CHUNK):
        grads.keys[i] += rows[i]
        aging += (by_token[AGE, i] - 1) * rows[i] * keys[i]
    return total(aging) + total(overlap_aging)


@jitted
def _follow_hop_grad(
    found_grad: Array, hop_grad: Array, queries_grad: Array, queries: Array, scale: Vector, found: Array, hop: Array
) -> None:
    """Fill `found_grad` and add to `hop_grad`. It overwrites `queries_grad`."""
    rows, along = tile(hop, CHUNK, hop.lanes), _dot(queries_grad, queries)
    transpose(rows, found)
    for channel in range(len(hop)):
        found_grad[channel] = queries_grad[channel] = (queries_grad[channel] - along * queries[channel]) * scale
    multiply_add(found_grad, hop.T, queries_grad, 1)
    multiply_add(hop_grad, queries_grad, rows, 1)


@jitted
def by_chunks(
    task: int,
    worker: int,
    write_keys: PerToken,
    values: PerToken,
    read_keys: PerToken,
    rate: Rate,
    log_decay: LogDecay,
    hops: Hops,
    hop_weights: HopWeights,
    state: State,
    events: Events,
    delta: int,
    recalled_grad: PerToken,
    last_state_grad: State,
    write_keys_grad: PerToken,
    values_grad: PerToken,
    read_keys_grad: PerToken,
    rate_grad: Rate,
    log_decay_grad: LogDecay,
    hops_grad: Hops,
    hop_weights_grad: HopWeights,
    state_grad: State,
    log_decay_shares: LogDecayShares,
    hops_shares: HopsShares,
    hop_weights_shares: HopWeightsShares,
    start_states: Annotated[Array, "workers chunks SIZE SIZE"],
    errors: Annotated[Array, "workers chunks CHUNK SIZE"],
    overlaps: Annotated[Array, "workers chunks CHUNK CHUNK"],
    queries: Annotated[Array, "workers reads SIZE CHUNK"],
    found: Annotated[Array, "workers reads SIZE CHUNK"],
    scores: Annotated[Array, "workers reads CHUNK CHUNK"],
    scales: Annotated[Array, "workers reads CHUNK"],
) -> None:
    group, head = task // len(log_decay), task % len(log_decay)
    size = state.lanes
    chunk_count, hop_count = errors.shape[1], len(hops)
    keys, updates, rows = tile(state, CHUNK, size), tile(state, CHUNK, size), tile(state, CHUNK, size)
    keys_grad, updates_grad, rates = tile(state, CHUNK, size), tile(state, CHUNK, size), tile(state, 1, CHUNK)
    queries_grad, found_grad, mixture_grad = (
        tile(state, size, CHUNK),
        tile(state, size, CHUNK),
        tile(state, size, CHUNK),
    )
    decays = Decays(tile(state, TOKEN_TABLES, CHUNK), tile(state, CHUNK, CHUNK), tile(state, CHUNK, CHUNK))
    pattern, aging = chunks.NO_PATTERN, zeros(state, 1)
    for hop in range(hop_count):
        for channel in range(size):
            hops_shares[group, hop, head, channel] = 0

    for row in range(group, len(state), len(hops_shares)):
        for chunk in range(chunk_count):
            fast = start_states[worker, chunk]
            if chunk:
                chunks.copy(fast, start_states[worker, chunk - 1])
                chunks.apply_writes(fast, updates, keys, decays)
            else:
                chunks.copy(fast, state[row, head])
            span = chunks.span_of(events, row, chunk, head)
            pattern = chunks.update_decays(decays, pattern, events, span, log_decay[head])
            rates[0] = chunks.load_lanes(rate, span, head) * decays.by_token[LIVE]
            chunks.load_rows(keys, write_keys, span, 1)
            chunks.load_rows(errors[worker, chunk], values, span, 1)
            chunks.solve_writes(
                updates, errors[worker, chunk], overlaps[worker, chunk], keys, rates, fast, decays, delta
            )

        grads = Writes(state_grad[row, head], keys_grad, updates_grad)
        chunks.copy(grads.fast, last_state_grad[row, head])
        for chunk in range(chunk_count - 1, -1, -1):
            span, fast = chunks.span_of(events, row, chunk, head), start_states[worker, chunk]
            pattern = chunks.update_decays(decays, pattern, events, span, log_decay[head])
            rates[0] = chunks.load_lanes(rate, span, head) * decays.by_token[LIVE]
            chunks.load_rows(keys, write_keys, span, -1)
            for i in range(CHUNK):
                updates[i] = rates[0, i] * errors[worker, chunk, i]
            chunks.load_rows(rows, read_keys, span, -1)
            transpose(queries[worker, 0], rows)
            for hop in range(hop_count + 1):
                chunks.read(found[worker, hop], scores[worker, hop], queries[worker, hop], fast, updates, keys, decays)
                if hop < hop_count:
                    scales[worker, hop] = chunks.follow_hop(
                        queries[worker, hop + 1], found[worker, hop], hops[hop, head]
                    )

            writes = Writes(fast, keys, updates)
            aging += _apply_writes_grad(grads, writes, decays.by_token)
            chunks.load_rows(rows, recalled_grad, span, -1)
            transpose(mixture_grad, rows)
            for hop in range(hop_count, -1, -1):
                if hop < hop_count:
                    _follow_hop_grad(
                        found_grad,
                        hops_shares[group, hop, head],
                        queries_grad,
                        queries[worker, hop + 1],
                        scales[worker, hop],
                        found[worker, hop],
                        hops[hop, head],
                    )
                else:
                    for channel in range(size):
                        found_grad[channel] = 0
                weight = chunks.load_lanes(hop_weights, span, hop)
                for channel in range(size):
                    found_grad[channel] += weight * mixture_grad[channel]
                hop_weights_shares[row, head, chunk, hop] = _dot(mixture_grad, found[worker, hop])
                aging += _read_grad(
                    queries_grad, grads, found_grad, scores[worker, hop], queries[worker, hop], writes, decays
                )
            transpose(rows, queries_grad)
            chunks.store_rows(read_keys_grad, rows, span, -1)

            if delta:
                aging += _solve_writes_grad(rows, grads, overlaps[worker, chunk], rates, writes, decays)
            else:
                for i in range(CHUNK):
                    rows[i] = rates[0, i] * updates_grad[i]
            chunks.store_rows(values_grad, rows, span, -1)
            chunks.store_rows(write_keys_grad, keys_grad, span, -1)
            for i in range(span.tokens):
                error_grad = total(updates_grad[i] * errors[worker, chunk, i])
                rate_grad[row, span.start + i, head] = decays.by_token[LIVE, i] * error_grad
    log_decay_shares[group, head] = aging


@jitted
def sum_shares(
    log_decay_grad: LogDecay,
    hops_grad: Hops,
    hop_weights_grad: HopWeights,
    log_decay_shares: LogDecayShares,
    hops_shares: HopsShares,
    hop_weights_shares: HopWeightsShares,
) -> None:
    groups, hop_count, heads, size, _ = hops_shares.shape
    for head in range(heads):
        log_decay_grad[head] = 0
        for group in range(groups):
            log_decay_grad[head] += log_decay_shares[group, head]
        for hop in range(hop_count):
            chunks.copy(hops_grad[hop, head], hops_shares[0, hop, head])
            for group in range(1, groups):
                for channel in range(size):
                    hops_grad[hop, head, channel] += hops_shares[group, hop, head, channel]
    for row in range(len(hop_weights_grad)):
        for t in range(hop_weights_grad.shape[1]):
            for hop in range(hop_count + 1):
                weight_grad = zeros(hops_grad, 1)
                for head in range(heads):
                    weight_grad += hop_weights_shares[row, head, t // CHUNK, hop, t % CHUNK]
                hop_weights_grad[row, t, hop] = weight_grad
