"""Runs a recurrence over rows of tokens, in parallel over segments of each row, with exact results.

A segment needs the state that the one before it ends with. Sweep 0 guesses that state by running only the last tokens
of every segment, from zero. Sweep 1 runs all segments from those guesses, and writes the outputs. Each later sweep
redoes the segments whose entry state is not their predecessor's exit state. The last one goes through the row in order,
so the result is right even if the recurrence forgets nothing. The host never looks at a result: once a sweep has redone
nothing, the later ones return at once.
"""

from dataclasses import dataclass
from typing import Any, no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

from tricore_hf.kernels.triton_backend.common import INTERPRETED, launch

# Both are multiples of every `unroll`.
SEGMENT_LENGTH = 256
WARM_UP_LENGTH = 64
# How many segments a lane goes through in each repair before the last. A sweep carries a state that much further.
REPAIR_SPANS = (1, 4, 8, 8)
# States agree within this many times the precision's epsilon: about what a segment's own rounding adds up to.
AGREEMENT = 8


@dataclass(frozen=True)
class Recurrence:
    """One token's work on a tile of [lanes, channels], where a lane is one head of one row.

    `place` says where the tile is: the token's index in [B, T], the head, the channel, whether that channel exists,
    whether the token does, its position in the row, and the channel's index in the state.
    load(tensors, place, FORM) returns what the token needs from memory. It must not compute with it: the loads of
    `unroll` tokens are issued together, and the first use of a value waits for it.
    step(tensors, loaded, event, state, parameter, place, FORM, WRITES) stores the token's outputs if WRITES, and
    returns the next state and the token's term in the parameter's gradient.
    """

    load: Any
    step: Any
    reverse: bool
    couples_channels: bool
    tile_elements: int
    unroll: int


@dataclass(frozen=True)
class Form:
    """What a scan is compiled for. The state's `width` channels are `heads` runs of `size`; the last may be short."""

    width: int
    heads: int
    size: int
    gated: bool = True


@triton.jit
def _agree(first, second, TOLERANCE: tl.constexpr, COUPLED: tl.constexpr):
    """The test is relative, because `unit` can blow the tiniest state up. NaN agrees with nothing."""
    scale = tl.minimum(tl.abs(first), tl.abs(second))
    if COUPLED:
        scale = tl.max(scale, 1, keep_dims=True)
    return tl.min((tl.abs(first - second) <= TOLERANCE * scale).to(tl.int32)) == 1


@triton.jit(do_not_specialize=["batch", "length", "segment_length", "skipped", "span", "sweep"])
@no_type_check
def _sweep(
    tensors,
    events,
    initial_state,
    final_state,
    parameter,
    parameter_grads,
    records,
    last_busy_sweep,
    batch,
    length,
    segment_length,
    skipped,
    span,
    sweep,
    LOAD: tl.constexpr,
    STEP: tl.constexpr,
    FORM: tl.constexpr,
    REVERSE: tl.constexpr,
    COUPLED: tl.constexpr,
    TOLERANCE: tl.constexpr,
    WRITES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Each lane goes through `span` segments in order, leaving out the first `skipped` tokens of each."""
    if tl.load(last_busy_sweep, sweep > 1, sweep) < sweep - 1:
        return
    segments = tl.cdiv(length, segment_length)
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    head, row = lane % FORM.heads, (lane // FORM.heads % batch).to(tl.int64)
    first_segment = lane // FORM.heads // batch * span
    column = tl.arange(0, BLOCK)[None, :]
    channel = head * FORM.size + column
    real_channel = (column < FORM.size) & (channel < FORM.width)
    in_state = row * FORM.width + channel
    state_size = batch.to(tl.int64) * FORM.width

    # Sweeps take turns with two sets of exits, so that no result depends on which program runs first.
    entries = records
    old_exits = records + (2 - sweep % 2) * segments * state_size
    exits = records + (1 + sweep % 2) * segments * state_size

    state = tl.zeros((LANES, BLOCK), initial_state.dtype.element_ty)
    constant = state
    if parameter is not None:
        constant = tl.load(parameter + channel, real_channel, 0)
    if WRITES:
        state = tl.load(initial_state + in_state, real_channel & (first_segment == 0), 0)
        follows = real_channel & (first_segment > 0) & (first_segment < segments)
        state += tl.load(old_exits + (first_segment - 1) * state_size + in_state, follows, 0)

    for segments_done in range(span):
        segment = first_segment + segments_done
        in_records, recorded = segment * state_size + in_state, real_channel & (segment < segments)
        stale = sweep <= 1
        if sweep > 1:
            entry = tl.load(entries + in_records, recorded, 0)
            stale = not _agree(tl.where(recorded, state, 0), entry, TOLERANCE, COUPLED)
        if stale:
            tl.debug_barrier()  # every thread has read the entry that is replaced here
            tl.store(last_busy_sweep, sweep)
            tl.store(entries + in_records, state, recorded)
            parameter_grad = tl.zeros_like(state)
            segment_start, row_start = segment * segment_length, row * length
            for steps_done in range(skipped, segment_length, UNROLL):
                group = ()
                for ahead in tl.static_range(UNROLL):
                    order = segment_start + (steps_done + ahead)
                    inside = order < length
                    position = tl.minimum(order, length - 1)
                    if REVERSE:
                        position = length - 1 - position
                    token = row_start + position
                    place = (token, head, channel, real_channel, inside, position, in_state)
                    group += ((LOAD(tensors, place, FORM), tl.load(events + token), place),)
                for ahead in tl.static_range(UNROLL):
                    loaded, event, place = group[ahead]
                    advanced, term = STEP(tensors, loaded, event.to(tl.int32), state, constant, place, FORM, WRITES)
                    state = tl.where(place[4], advanced, state)
                    if parameter_grads is not None:
                        parameter_grad += tl.where(place[4], term, 0)
            if WRITES:
                tl.store(final_state + in_state, state, real_channel & (segment == segments - 1))
                if parameter_grads is not None:
                    tl.store(parameter_grads + in_records, parameter_grad, recorded)
        else:
            state = tl.load(old_exits + in_records, recorded, 0)
        tl.store(exits + in_records, state, recorded)


def scan(
    recurrence: Recurrence,
    form: Form,
    tensors: tuple[Tensor, ...],
    events: Tensor,
    initial_state: Tensor,
    final_state: Tensor,
    parameter: Tensor | None = None,
    parameter_grad: Tensor | None = None,
) -> None:
    """Fill `final_state`, the outputs among `tensors` and, if given, the gradient of the per-channel `parameter`."""
    batch, length = events.shape
    segment_length = min(SEGMENT_LENGTH, length)
    segments = triton.cdiv(length, segment_length)
    records = initial_state.new_empty(3, segments, batch, form.width)
    last_busy_sweep = events.new_empty(1, dtype=torch.int32)
    parameter_grads = None if parameter_grad is None else torch.empty_like(records[0])
    block = triton.next_power_of_2(form.size)
    # Unrolling hides the latency of loads. It would only slow the interpreter down, and spill fp64's registers.
    unroll = 1 if INTERPRETED or length == 1 or initial_state.dtype == torch.float64 else recurrence.unroll

    def run(sweep: int, span: int = 1) -> None:
        lanes = triton.cdiv(segments, span) * batch * form.heads
        # The interpreter's time goes by the number of operations, whatever their size.
        tile_lanes = 16 if INTERPRETED else max(1, recurrence.tile_elements // block)
        launch(
            _sweep,
            triton.cdiv(lanes, tile_lanes),
            events.device,
            *(tensors, events, initial_state, final_state, parameter, parameter_grads, records, last_busy_sweep),
            *(batch, length, segment_length, 0 if sweep else segment_length - WARM_UP_LENGTH, span, sweep),
            LOAD=recurrence.load,
            STEP=recurrence.step,
            FORM=form,
            REVERSE=recurrence.reverse,
            COUPLED=recurrence.couples_channels,
            TOLERANCE=AGREEMENT * torch.finfo(initial_state.dtype).eps,
            WRITES=sweep > 0,
            LANES=tile_lanes,
            BLOCK=block,
            UNROLL=unroll,
            num_warps=min(8, max(1, block // recurrence.tile_elements)),
            num_stages=1,
        )

    if segments > 1:
        run(0)
    for sweep, span in enumerate((1, *REPAIR_SPANS, segments), 1):
        run(sweep, min(span, segments))
        if max(sweep, span) >= segments:  # sweep n leaves at least the first n segments right
            break
    if parameter_grads is not None:
        torch.sum(parameter_grads, (0, 1), out=parameter_grad)
