"""The memory's forward kernels. A task takes one head of one row through time, with F in the output tensor."""

from tricore_hf.kernels.numba_backend import memory_chunks as chunks
from tricore_hf.kernels.numba_backend.arrays import Array, tile
from tricore_hf.kernels.numba_backend.launch import Events
from tricore_hf.kernels.numba_backend.memory_chunks import (
    CHUNK,
    TOKEN_TABLES,
    Hops,
    HopWeights,
    LogDecay,
    PerToken,
    Rate,
    State,
)
from tricore_hf.kernels.numba_backend.tiles import transpose
from tricore_hf.kernels.numba_backend.vectors import Vector, exp, jitted, total, unit
from tricore_hf.ops_tricore import PAD, START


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
    recalled: PerToken,
    last_state: State,
) -> None:
    row, head = task // len(log_decay), task % len(log_decay)
    size = state.lanes
    fast = last_state[row, head]
    keys, updates, rows = tile(fast, CHUNK, size), tile(fast, CHUNK, size), tile(fast, CHUNK, size)
    queries, found, mixture = tile(fast, size, CHUNK), tile(fast, size, CHUNK), tile(fast, size, CHUNK)
    scores, rates = tile(fast, CHUNK, CHUNK), tile(fast, 1, CHUNK)
    decays = chunks.Decays(tile(fast, TOKEN_TABLES, CHUNK), tile(fast, CHUNK, CHUNK), tile(fast, CHUNK, CHUNK))
    pattern = chunks.NO_PATTERN
    chunks.copy(fast, state[row, head])
    for chunk in range((events.shape[1] + CHUNK - 1) // CHUNK):
        span = chunks.span_of(events, row, chunk, head)
        pattern = chunks.update_decays(decays, pattern, events, span, log_decay[head])
        rates[0] = chunks.load_lanes(rate, span, head) * decays.by_token[chunks.LIVE]
        chunks.load_rows(keys, write_keys, span, 1)
        chunks.load_rows(rows, values, span, 1)
        chunks.solve_writes(updates, rows, scores, keys, rates, fast, decays, delta)

        chunks.load_rows(rows, read_keys, span, 1)
        transpose(queries, rows)
        for channel in range(size):
            mixture[channel] = 0
        for hop in range(len(hops) + 1):
            chunks.read(found, scores, queries, fast, updates, keys, decays)
            weight = chunks.load_lanes(hop_weights, span, hop)
            for channel in range(size):
                mixture[channel] += weight * found[channel]
            if hop < len(hops):
                chunks.follow_hop(queries, found, hops[hop, head])
        transpose(rows, mixture)
        chunks.store_rows(recalled, rows, span, 1)
        chunks.apply_writes(fast, updates, keys, decays)


@jitted
def _apply(matrix: Array, vector: Vector) -> Vector:
    result = tile(matrix, 1, matrix.lanes)
    for channel in range(len(matrix)):
        result[0, channel] = total(matrix[channel] * vector)
    return result[0]


@jitted
def by_tokens(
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
    recalled: PerToken,
    last_state: State,
) -> None:
    """The plain recurrence, for rows that would leave most of a chunk's lanes empty."""
    row, head = task // len(log_decay), task % len(log_decay)
    fast, decay = last_state[row, head], exp(log_decay[head])
    chunks.copy(fast, state[row, head])
    for t in range(events.shape[1]):
        if events[row, t] & START:
            for channel in range(len(fast)):
                fast[channel] = 0
        if not events[row, t] & PAD:
            key = write_keys[row, t, head]
            for channel in range(len(fast)):
                error = values[row, t, head, channel]
                if delta:
                    error -= total(fast[channel] * key)
                fast[channel] = decay * fast[channel] + rate[row, t, head] * error * key
        found = _apply(fast, read_keys[row, t, head])
        mixture = hop_weights[row, t, 0] * found
        for hop in range(len(hops)):
            found = _apply(fast, unit(found + _apply(hops[hop, head], found))[0])
            mixture += hop_weights[row, t, hop + 1] * found
        recalled[row, t, head] = mixture
