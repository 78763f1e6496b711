"""The trace scan with its address maths. A task takes some heads of one row through time.

The heads are the inner loop, so that the CPU overlaps their chains of sums and square roots.
"""

from typing import Annotated, Any

from torch import Tensor

from tricore_hf.kernels.numba_backend.arrays import Array, prefetch
from tricore_hf.kernels.numba_backend.launch import WIDE, Events, launch
from tricore_hf.kernels.numba_backend.threads import thread_count
from tricore_hf.kernels.numba_backend.vectors import Vector, inlined, jitted, total, unit, where
from tricore_hf.ops_tricore import OFFSET_SCALE, PAD, RESET_TRACE, START

Addresses = Annotated[Array, "batch length 4 heads SIZE", WIDE]
Gate = Annotated[Array, "batch length heads"]
State = Annotated[Array, "batch heads SIZE"]
PerToken = Annotated[Array, "batch length heads SIZE", WIDE]

ROLES = 4
BASE, QUERY, KEY, VALUE = range(ROLES)
LOOKAHEAD = 4  # tokens; the hardware loses track of this many strided streams
WORK_PER_CHANNEL = 50


@inlined
def _share(task: int, groups: int, heads: int) -> tuple[int, int, int]:
    """A task's row, and the bounds of its heads."""
    group = task % groups
    return task // groups, group * heads // groups, (group + 1) * heads // groups


@inlined
def _unit_grad(grad: Vector, result: Vector, scale: Vector) -> Vector:
    return (grad - result * total(grad * result)) * scale


@jitted
def _forward(
    task: int,
    worker: int,
    groups: int,
    addresses: Addresses,
    gate: Gate,
    state: State,
    events: Events,
    write_keys: PerToken,
    values: PerToken,
    read_keys: PerToken,
    last_state: State,
) -> None:
    row, first_head, stop_head = _share(task, groups, state.shape[1])
    for head in range(first_head, stop_head):
        last_state[row, head] = state[row, head]
    for t in range(events.shape[1]):
        token, event = addresses[row, t], events[row, t]
        for head in range(first_head, stop_head):
            for role in range(ROLES):
                prefetch(addresses, (row, t + LOOKAHEAD, role, head))
            for tensor in write_keys, values, read_keys:
                prefetch(tensor, (row, t + LOOKAHEAD, head))
            trace, opening = where(event & START != 0, 0, last_state[row, head]), gate[row, t, head]
            base = unit(token[BASE, head])[0]
            query = unit(base + OFFSET_SCALE * token[QUERY, head])[0]
            key = unit(base + OFFSET_SCALE * token[KEY, head])[0]
            held = (1 - opening) * trace
            write_keys[row, t, head] = trace
            values[row, t, head] = base + OFFSET_SCALE * token[VALUE, head]
            read_keys[row, t, head] = unit(held + opening * query)[0]
            if not event & PAD:
                last_state[row, head] = where(event & RESET_TRACE != 0, 0, unit(held + opening * key)[0])


@jitted
def _backward(
    task: int,
    worker: int,
    groups: int,
    addresses: Addresses,
    gate: Gate,
    state: State,
    events: Events,
    write_keys: PerToken,
    write_keys_grad: PerToken,
    values_grad: PerToken,
    read_keys_grad: PerToken,
    last_state_grad: State,
    addresses_grad: Addresses,
    gate_grad: Gate,
    state_grad: State,
) -> None:
    row, first_head, stop_head = _share(task, groups, state.shape[1])
    for head in range(first_head, stop_head):
        state_grad[row, head] = last_state_grad[row, head]
    for t in range(events.shape[1] - 1, -1, -1):
        token, token_grad, event = addresses[row, t], addresses_grad[row, t], events[row, t]
        for head in range(first_head, stop_head):
            for role in range(ROLES):
                prefetch(addresses, (row, t - LOOKAHEAD, role, head))
                prefetch(addresses_grad, (row, t - LOOKAHEAD, role, head))
            for tensor in write_keys, write_keys_grad, values_grad, read_keys_grad:
                prefetch(tensor, (row, t - LOOKAHEAD, head))
            trace, opening = write_keys[row, t, head], gate[row, t, head]
            base, base_scale = unit(token[BASE, head])
            query, query_scale = unit(base + OFFSET_SCALE * token[QUERY, head])
            key, key_scale = unit(base + OFFSET_SCALE * token[KEY, head])
            held = (1 - opening) * trace
            read_key, read_scale = unit(held + opening * query)
            moved, moved_scale = unit(held + opening * key)

            later_grad, value_grad = state_grad[row, head], values_grad[row, t, head]
            read_grad = _unit_grad(read_keys_grad[row, t, head], read_key, read_scale)
            move_grad = where(event & (PAD | RESET_TRACE) != 0, 0, _unit_grad(later_grad, moved, moved_scale))
            query_grad = _unit_grad(opening * read_grad, query, query_scale)
            key_grad = _unit_grad(opening * move_grad, key, key_scale)
            token_grad[BASE, head] = _unit_grad(query_grad + key_grad + value_grad, base, base_scale)
            token_grad[QUERY, head] = OFFSET_SCALE * query_grad
            token_grad[KEY, head] = OFFSET_SCALE * key_grad
            token_grad[VALUE, head] = OFFSET_SCALE * value_grad
            gate_grad[row, t, head] = total(read_grad * (query - trace) + move_grad * (key - trace))
            trace_grad = write_keys_grad[row, t, head] + (1 - opening) * (read_grad + move_grad)
            state_grad[row, head] = where(event & START != 0, 0, trace_grad + where(event & PAD != 0, later_grad, 0))


def _launch(kernel: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
    addresses, _gate, state = inputs[:3]
    batch, length, _roles, heads, size = addresses.shape
    threads = thread_count(batch * length * heads * size * WORK_PER_CHANNEL)
    groups = min(heads, -(-threads // max(batch, 1)))
    sizes = {"batch": batch, "length": length, "heads": heads, "SIZE": size}
    launch(kernel, (groups, *inputs), outputs, state.dtype, sizes, batch * groups, threads)


def forward(*arguments: Tensor) -> None:
    _launch(_forward, arguments[:4], arguments[4:])


def backward(*arguments: Tensor) -> None:
    _launch(_backward, arguments[:5] + arguments[8:12], arguments[12:])  # of the outputs, only the write keys
