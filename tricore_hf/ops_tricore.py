"""TriCore's three recurrent operators in plain torch: the definitions that every kernel must match.

Each maps (inputs, state) to (outputs, state). States, gates and decays come in fp32 or fp64, and all arithmetic is done
in that precision. The wide inputs may be 16-bit. Shapes: batch B, length T, width D, heads H, head size d, hops K.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _get_current_dispatch_mode

# Bits of `events`, the uint8 [B, T] tensor that says what is special about a position. PAD excludes the other two.
PAD = 1  # the outputs are computed from the state as it stands, and the state is left as it was
START = 2  # a document starts: the state is zeroed before this position
RESET_TRACE = 4  # the trace is zeroed after this position

OFFSET_SCALE = 0.15
UNIT_EPS = 1e-12
CHUNK_SIZE = 64


def is_traced() -> bool:
    """Whether a compiler or a recorder is following this call. It then needs plain operations, and reads no values."""
    return torch.compiler.is_compiling() or (
        torch._C._len_torch_dispatch_stack() > 0 and hasattr(_get_current_dispatch_mode(), "traces_tricore")
    )


def unit(x: Tensor) -> Tensor:
    """x/‖x‖ over the last axis; 0 with zero gradient where ‖x‖ ≤ UNIT_EPS."""
    squared_norm = (x * x).sum(-1, keepdim=True)
    return x * torch.where(squared_norm > UNIT_EPS**2, squared_norm, torch.inf).rsqrt()


def _has(events: Tensor, bit: int) -> Tensor:
    return (events & bit) != 0


def surprise_scan(
    inputs: Tensor, decay: Tensor, state: Tensor, events: Tensor, gated: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Advance the running summary h.

    inputs [B, T, 2, D] holds W_u·u + b_u and W_s·u + b_s, decay [D] is σ(base_decay), and state is [B, D]. Without
    `gated` the gate is 0.5. Returns h after each token [B, T, D], the surprise [B, T] and the last h, all in the
    state's dtype.
    """
    candidates, logits = inputs.to(state.dtype).unbind(2)
    pads, starts = _has(events, PAD)[..., None], _has(events, START)[..., None]
    summaries, gates = [], []
    for candidate, logit, pad, start in zip(
        functional.silu(candidates).unbind(1), logits.unbind(1), pads.unbind(1), starts.unbind(1), strict=True
    ):
        state = state.masked_fill(start, 0)
        gate = torch.sigmoid(logit + (candidate - state).abs()) if gated else torch.full_like(state, 0.5)
        state = torch.where(pad, state, decay * (1 - 0.5 * gate) * state + gate * candidate)
        summaries.append(state)
        gates.append(gate)
    return torch.stack(summaries, 1), torch.stack(gates, 1).mean(-1), state


def trace_scan(addresses: Tensor, gate: Tensor, state: Tensor, events: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Advance the key trace p, and form what the memory is written and read with.

    addresses [B, T, 4, H, d] holds W_a·u, W_q·u, W_k·u and W_v·u, gate [B, T, H] is e, and state is [B, H, d].
    Returns the write keys (p before each token), the values and the read keys, each [B, T, H, d] in the dtype of
    `addresses`, and the last p.
    """
    base, query_offset, key_offset, value_offset = addresses.to(state.dtype).unbind(2)
    base, gate = unit(base), gate[..., None]
    keys = unit(base + OFFSET_SCALE * key_offset)
    pads, starts, resets = (_has(events, bit)[..., None, None].unbind(1) for bit in (PAD, START, RESET_TRACE))
    traces = []
    for key, opening, pad, start, reset in zip(keys.unbind(1), gate.unbind(1), pads, starts, resets, strict=True):
        state = state.masked_fill(start, 0)
        traces.append(state)
        state = torch.where(pad, state, unit((1 - opening) * state + opening * key)).masked_fill(reset, 0)
    write_keys = torch.stack(traces, 1)
    read_keys = unit(gate * unit(base + OFFSET_SCALE * query_offset) + (1 - gate) * write_keys)
    values = base + OFFSET_SCALE * value_offset
    dtype = addresses.dtype
    return write_keys.to(dtype), values.to(dtype), read_keys.to(dtype), state


def memory(
    write_keys: Tensor,
    values: Tensor,
    read_keys: Tensor,
    rate: Tensor,
    log_decay: Tensor,
    hops: Tensor,
    hop_weights: Tensor,
    state: Tensor,
    events: Tensor,
    delta: bool,
) -> tuple[Tensor, Tensor]:
    """Write each value to the fast weights F, then read K + 1 times, a chunk of tokens at a time.

    Keys and values are [B, T, H, d], rate [B, T, H] is η, log_decay [H] is log λ, hops is [K, H, d, d], hop_weights is
    [B, T, K + 1], and state is [B, H, d, d], so that `state @ key` is a value. Without `delta` the write is Hebbian.
    Returns the weighted sum of the reads [B, T, H, d] in the dtype of `values`, and the last F.
    """
    length, output_dtype = values.shape[1], values.dtype
    size = min(CHUNK_SIZE, length)
    filler = -length % size

    def in_chunks(x: Tensor) -> Tensor:
        """[B, T, H, n] to [B, chunks, H, size, n]."""
        x = functional.pad(x.to(state.dtype), (0, 0, 0, 0, 0, filler))
        return x.unflatten(1, (-1, size)).transpose(2, 3)

    with torch.autocast(values.device.type, enabled=False):
        events = functional.pad(events, (0, filler), value=PAD).unflatten(1, (-1, size))[:, :, None, :, None]
        live = ~_has(events, PAD)
        keys, rate, log_decay = in_chunks(write_keys), in_chunks(rate[..., None]) * live, log_decay[:, None, None]

        # reach[i, j] is what is left at token i of token j's write, and carry[i] what is left of the chunk's start
        # state. Counting tokens keeps the exponents exact; they are clamped before exp so that none overflows.
        age, document = live.cumsum(-2), _has(events, START).cumsum(-2)
        gap, same_document = age - age.mT, document == document.mT

        def remaining(tokens: Tensor, visible: Tensor) -> Tensor:
            return torch.exp(log_decay * tokens.clamp(min=0)) * visible

        reach, carry = remaining(gap, same_document.tril()), remaining(age, document == 0)

        # Token i adds updates[i] ⊗ keys[i] to F, where updates = fresh − erased·F₀ᵀ.
        fresh, erased = rate * in_chunks(values), None
        if delta:
            erased = rate * remaining(age - 1, document == 0) * keys
            if size > 1:
                overlap = rate * remaining(gap - 1, same_document.tril(-1)) * (keys @ keys.mT)
                solved = torch.linalg.solve_triangular(
                    overlap, torch.cat([fresh, erased], -1), upper=False, unitriangular=True
                )
                fresh, erased = solved.chunk(2, -1)

        start_states, updates = [], []
        erasures = [None] * keys.shape[1] if erased is None else erased.unbind(1)
        lasting_keys = reach[..., -1, :, None] * keys
        for update, erasure, lasting, kept in zip(
            fresh.unbind(1), erasures, lasting_keys.unbind(1), carry[..., -1:, :].unbind(1), strict=True
        ):
            if erasure is not None:
                update = update - erasure @ state.mT
            start_states.append(state)
            updates.append(update)
            state = torch.addcmul(update.mT @ lasting, kept, state)
        start_state, written = torch.stack(start_states, 1), torch.stack(updates, 1)

        def read(queries: Tensor) -> Tensor:
            return carry * (queries @ start_state.mT) + (reach * (queries @ keys.mT)) @ written

        first_weight, *later_weights = in_chunks(hop_weights[:, :, None]).split(1, -1)
        found = read(in_chunks(read_keys))
        recalled = first_weight * found
        for hop, weight in zip(hops.unbind(0), later_weights, strict=True):
            found = read(unit(found + torch.einsum("bchtk,hvk->bchtv", found, hop)))
            recalled = recalled + weight * found
    return recalled.transpose(2, 3).flatten(1, 2)[:, :length].to(output_dtype), state


class Operators(NamedTuple):
    """One backend's three operators, with the signatures above."""

    surprise_scan: Callable[..., tuple[Tensor, ...]]
    trace_scan: Callable[..., tuple[Tensor, ...]]
    memory: Callable[..., tuple[Tensor, ...]]


TORCH_OPERATORS = Operators(surprise_scan, trace_scan, memory)
