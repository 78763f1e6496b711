"""What the memory's kernels share: their layouts, and the algebra of one head's chunk of 16 tokens.

"Rows" are [CHUNK, d] tiles, as in the tensors. "Columns" are [d, CHUNK] tiles, with a token in each lane, so that norms
and per-token factors need no sums across lanes. In a [CHUNK, CHUNK] tile, row j and lane i say what token j's write
means to token i.
"""

from typing import Annotated, NamedTuple

from tricore_hf.kernels.numba_backend.arrays import Array, prefetch, tile
from tricore_hf.kernels.numba_backend.launch import WIDE
from tricore_hf.kernels.numba_backend.tiles import multiply, multiply_add, transpose
from tricore_hf.kernels.numba_backend.vectors import (
    Vector,
    exp,
    inlined,
    inverse_norm,
    jitted,
    lane_numbers,
    where,
    zeros,
)
from tricore_hf.ops_tricore import PAD, START

CHUNK = 16

PerToken = Annotated[Array, "batch length heads SIZE", WIDE]
Rate = Annotated[Array, "batch length heads"]
LogDecay = Annotated[Array, "heads 1"]
Hops = Annotated[Array, "hops heads SIZE SIZE"]
HopWeights = Annotated[Array, "batch length reads"]
State = Annotated[Array, "batch heads SIZE SIZE"]

# The rows of `Decays.by_token`.
LIVE = 0  # 1 except at pads
AGE = 1  # how many live tokens the chunk has had, this one included
CARRY = 2  # what is left of the chunk's start state after this token
CARRY_BEFORE = 3  # and before it
LASTING = 4  # what is left of this token's write at the end of the chunk
DOCUMENT = 5  # how many documents have started
TOKEN_TABLES = 6
NO_PATTERN = -1


class Span(NamedTuple):
    """One chunk's place in the tensors."""

    row: int
    start: int
    tokens: int
    head: int


class Decays(NamedTuple):
    by_token: Array
    reach: Array  # what is left of write j after token i; 0 for j > i
    reach_before: Array  # and before token i; 0 for j ≥ i


@inlined
def span_of(events: Array, row: int, chunk: int, head: int) -> Span:
    return Span(row, chunk * CHUNK, min(CHUNK, events.shape[1] - chunk * CHUNK), head)


@jitted
def copy(out: Array, source: Array) -> None:
    for i in range(len(out)):
        out[i] = source[i]


@jitted
def load_rows(rows: Array, tensor: Array, span: Span, next_step: int) -> None:
    """Copy a chunk, with zeros after the row's end, and start fetching the chunk `next_step` away."""
    row, start, tokens, head = span
    for i in range(tokens):
        rows[i] = tensor[row, start + i, head]
        prefetch(tensor, (row, start + i + next_step * CHUNK, head))
    for i in range(tokens, CHUNK):
        rows[i] = 0


@jitted
def store_rows(tensor: Array, rows: Array, span: Span, next_step: int) -> None:
    row, start, tokens, head = span
    for i in range(tokens):
        tensor[row, start + i, head] = rows[i]
        prefetch(tensor, (row, start + i + next_step * CHUNK, head))


@inlined
def load_lanes(tensor: Array, span: Span, column: int) -> Vector:
    """A chunk of tensor[row, :, column], with a token in each lane."""
    lanes = zeros(tensor, CHUNK)
    for i in range(span.tokens):
        lanes = where(lane_numbers(tensor, CHUNK) == i, tensor[span.row, span.start + i, column], lanes)
    return lanes


@jitted
def update_decays(decays: Decays, known_pattern: int, events: Array, span: Span, log_decay: Vector) -> int:
    """Fill the tables unless they already hold this pattern of pads and document starts. Returns the pattern."""
    pattern = 0
    for i in range(CHUNK):
        pattern |= (events[span.row, span.start + i] & (PAD | START) if i < span.tokens else PAD) << 2 * i
    if pattern == known_pattern:
        return pattern
    by_token, reach, reach_before = decays
    token = lane_numbers(reach, CHUNK)
    live = age = document = zeros(reach, CHUNK)
    for i in range(CHUNK):
        if not pattern >> 2 * i & PAD:
            live, age = where(token == i, 1, live), where(token >= i, age + 1, age)
        if pattern >> 2 * i & START:
            document = where(token >= i, document + 1, document)
    by_token[LIVE], by_token[AGE], by_token[DOCUMENT] = live, age, document
    by_token[CARRY] = where(document == 0, exp(log_decay * age), 0)
    by_token[CARRY_BEFORE] = where(document == 0, exp(log_decay * (age - live)), 0)
    for j in range(CHUNK):
        gap, same_document = age - by_token[AGE, j], document == by_token[DOCUMENT, j]
        reach[j] = where(same_document & (token >= j), exp(log_decay * gap), 0)
        reach_before[j] = where(same_document & (token > j), exp(log_decay * (gap - live)), 0)
        by_token[LASTING, j] = reach[j, CHUNK - 1]
    return pattern


@jitted
def solve_writes(
    updates: Array, errors: Array, overlap: Array, keys: Array, rates: Array, fast: Array, decays: Decays, delta: int
) -> None:
    """Find the rows of `updates`, such that token i adds updates[i] ⊗ keys[i] to F.

    `errors` comes in as the values. The delta rule takes away what F held under each key, and fills `overlap`.
    """
    if not delta:
        for i in range(CHUNK):
            updates[i] = rates[0, i] * errors[i]
        return
    key_columns, held = tile(fast, fast.lanes, CHUNK), tile(fast, fast.lanes, CHUNK)
    transpose(key_columns, keys)
    multiply(overlap, keys, key_columns)
    multiply(held, fast, key_columns)
    transpose(updates, held)
    for j in range(CHUNK):
        overlap[j] *= decays.reach_before[j]
    for i in range(CHUNK):
        error = errors[i] - decays.by_token[CARRY_BEFORE, i] * updates[i]
        for j in range(i):
            error -= overlap[j, i] * updates[j]
        errors[i], updates[i] = error, rates[0, i] * error


@jitted
def apply_writes(fast: Array, updates: Array, keys: Array, decays: Decays) -> None:
    """Take F from the start of the chunk to its end."""
    lasting_keys = tile(keys, CHUNK, keys.lanes)
    for i in range(CHUNK):
        lasting_keys[i] = decays.by_token[LASTING, i] * keys[i]
    multiply_add(fast, updates.T, lasting_keys, decays.by_token[CARRY, CHUNK - 1])


@jitted
def read(found: Array, scores: Array, queries: Array, fast: Array, updates: Array, keys: Array, decays: Decays) -> None:
    """Columns of what each token's F holds under its query. `scores` gets each write's share in that."""
    multiply(scores, keys, queries)
    multiply(found, fast, queries)
    for j in range(CHUNK):
        scores[j] *= decays.reach[j]
    for channel in range(len(found)):
        found[channel] *= decays.by_token[CARRY]
    multiply_add(found, updates.T, scores, 1)


@jitted
def follow_hop(queries: Array, found: Array, hop: Array) -> Vector:
    """Columns of the next queries. Returns the factors that made them unit vectors."""
    multiply(queries, hop, found)
    squared_norm = zeros(found, CHUNK)
    for channel in range(len(found)):
        query = queries[channel] + found[channel]
        queries[channel] = query
        squared_norm += query * query
    scale = inverse_norm(squared_norm)
    for channel in range(len(found)):
        queries[channel] *= scale
    return scale
