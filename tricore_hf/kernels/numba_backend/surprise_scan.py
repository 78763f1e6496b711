"""The surprise scan. A task takes one row's block of channels through time, with h in registers."""

import functools
import math
from typing import Annotated, Any

from torch import Tensor

from tricore_hf.kernels.numba_backend.arrays import Array
from tricore_hf.kernels.numba_backend.launch import WIDE, Events, launch
from tricore_hf.kernels.numba_backend.threads import thread_count
from tricore_hf.kernels.numba_backend.vectors import Vector, absolute, inlined, jitted, sigmoid, total, where, zeros
from tricore_hf.ops_tricore import PAD, START

Inputs = Annotated[Array, "batch length 2 blocks LANES", WIDE]
Decay = Annotated[Array, "blocks LANES"]
State = Annotated[Array, "batch blocks LANES"]
Summaries = Annotated[Array, "batch length blocks LANES"]
Surprise = Annotated[Array, "batch length"]
GateSums = Annotated[Array, "batch blocks length"]

IDEAL_LANES = 64  # enough independent registers to hide the latency of the recurrence
WORK_PER_CHANNEL = 50


@inlined
def _gate(logit: Vector, difference: Vector, gated: int) -> Vector:
    return where(gated != 0, sigmoid(logit + absolute(difference)), 0.5)


@jitted
def _forward(
    task: int,
    worker: int,
    inputs: Inputs,
    decay: Decay,
    state: State,
    events: Events,
    gated: int,
    summaries: Summaries,
    surprise: Surprise,
    last_state: State,
    gate_sums: GateSums,
) -> None:
    row, block = task // len(decay), task % len(decay)
    summary = state[row, block]
    for t in range(events.shape[1]):
        if events[row, t] & START:
            summary = zeros(state, state.lanes)
        candidate = inputs[row, t, 0, block] * sigmoid(inputs[row, t, 0, block])
        gate = _gate(inputs[row, t, 1, block], candidate - summary, gated)
        if not events[row, t] & PAD:
            summary = decay[block] * (1 - 0.5 * gate) * summary + gate * candidate
        summaries[row, t, block] = summary
        gate_sums[row, block, t] = total(gate)
    last_state[row, block] = summary


@jitted
def _average_gates(decay: Decay, surprise: Surprise, gate_sums: GateSums) -> None:
    batch, blocks, length = gate_sums.shape
    for row in range(batch):
        for t in range(length):
            gate_sum = gate_sums[row, 0, t]
            for block in range(1, blocks):
                gate_sum += gate_sums[row, block, t]
            surprise[row, t] = gate_sum / (blocks * decay.lanes)


@jitted
def _backward(
    task: int,
    worker: int,
    inputs: Inputs,
    decay: Decay,
    state: State,
    events: Events,
    gated: int,
    summaries: Summaries,
    summaries_grad: Summaries,
    surprise_grad: Surprise,
    last_state_grad: State,
    inputs_grad: Inputs,
    decay_grad: Decay,
    state_grad: State,
    decay_grad_by_row: State,
) -> None:
    row, block = task // len(decay), task % len(decay)
    zero = zeros(state, state.lanes)
    summary_grad, decay_sum = last_state_grad[row, block], zero
    for t in range(events.shape[1] - 1, -1, -1):
        starts, is_pad = events[row, t] & START != 0, events[row, t] & PAD != 0
        previous = where(starts, 0, summaries[row, t - 1, block] if t else state[row, block])
        opening = sigmoid(inputs[row, t, 0, block])
        candidate = inputs[row, t, 0, block] * opening
        difference = candidate - previous
        gate = _gate(inputs[row, t, 1, block], difference, gated)

        summary_grad += summaries_grad[row, t, block]
        update_grad = where(is_pad, 0, summary_grad)
        gate_grad = update_grad * (candidate - 0.5 * decay[block] * previous)
        gate_grad += surprise_grad[row, t] / (len(decay) * decay.lanes)
        logit_grad = where(gated != 0, gate_grad * (gate * (1 - gate)), 0)
        difference_grad = where(difference < 0, -1 * logit_grad, where(difference == 0, 0, logit_grad))
        inputs_grad[row, t, 0, block] = (update_grad * gate + difference_grad) * (opening + candidate * (1 - opening))
        inputs_grad[row, t, 1, block] = logit_grad
        kept_grad = update_grad * (1 - 0.5 * gate)
        decay_sum += kept_grad * previous
        summary_grad = where(starts, 0, where(is_pad, summary_grad, kept_grad * decay[block]) - difference_grad)
    state_grad[row, block] = summary_grad
    decay_grad_by_row[row, block] = decay_sum


@jitted
def _sum_decay_grad(decay_grad: Decay, decay_grad_by_row: State) -> None:
    for block in range(len(decay_grad)):
        decay_grad[block] = 0
        for row in range(len(decay_grad_by_row)):
            decay_grad[block] += decay_grad_by_row[row, block]


@functools.cache
def _block_lanes(width: int) -> int:
    """The divisor of the width that is nearest to the ideal, among LLVM's fast vector widths if it has any."""
    divisors = (lanes for lanes in range(1, width + 1) if width % lanes == 0)
    return min(divisors, key=lambda lanes: (lanes not in (16, 32, 64), abs(math.log(lanes / IDEAL_LANES))))


def _grid(inputs: Tensor) -> tuple[dict[str, int], int, int]:
    batch, length, _pair, width = inputs.shape
    lanes = _block_lanes(width)
    sizes = {"batch": batch, "length": length, "blocks": width // lanes, "LANES": lanes}
    return sizes, batch * width // lanes, thread_count(batch * length * width * WORK_PER_CHANNEL)


def forward(*arguments: Any) -> None:
    inputs, _decay, state = arguments[:3]
    launch(_forward, arguments[:5], arguments[5:], state.dtype, *_grid(inputs), _average_gates)


def backward(*arguments: Any) -> None:
    inputs, _decay, state = arguments[:3]
    given = arguments[:6] + arguments[8:11]  # of the outputs, only the summaries
    launch(_backward, given, arguments[11:], state.dtype, *_grid(inputs), _sum_decay_grad)
