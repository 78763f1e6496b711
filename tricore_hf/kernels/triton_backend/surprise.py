"""The surprise scan. Its channels are independent, so a "head" here is just a run of neighbouring channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tricore_hf.kernels.custom_ops import Kernel
from tricore_hf.kernels.triton_backend.common import PAD, START
from tricore_hf.kernels.triton_backend.scan import Form, Recurrence, scan

RUN_LENGTH = 128


@triton.jit
def _load(tensors, place, FORM: tl.constexpr):
    token, _head, channel, real_channel, _inside, _position, _in_state = place
    inputs = tensors[0] + (token * (2 * FORM.width) + channel)
    return tl.load(inputs, real_channel, 0), tl.load(inputs + FORM.width, real_channel, 0)


@triton.jit
def _gate(raw_candidate, logit, summary, GATED: tl.constexpr):
    """The candidate, the sigmoid inside its SiLU, and the gate."""
    raw_candidate = raw_candidate.to(summary.dtype)
    sigmoid = 1 / (1 + tl.exp(-raw_candidate))
    candidate = raw_candidate * sigmoid
    if GATED:
        gate = 1 / (1 + tl.exp(-logit.to(summary.dtype) - tl.abs(candidate - summary)))
    else:
        gate = tl.full(summary.shape, 0.5, summary.dtype)
    return candidate, sigmoid, gate


@triton.jit
def _step(tensors, loaded, event, summary, decay, place, FORM: tl.constexpr, WRITES: tl.constexpr):
    _inputs, summaries, surprise_shares = tensors
    token, head, channel, real_channel, inside, _position, _in_state = place
    summary = tl.where((event & START) != 0, 0, summary)
    candidate, _sigmoid, gate = _gate(loaded[0], loaded[1], summary, FORM.gated)
    summary = tl.where((event & PAD) != 0, summary, decay * (1 - 0.5 * gate) * summary + gate * candidate)
    if WRITES:
        tl.store(summaries + (token * FORM.width + channel), summary, real_channel & inside)
        share = tl.sum(tl.where(real_channel, gate, 0), 1, keep_dims=True) / FORM.width
        tl.store(surprise_shares + (token * FORM.heads + head), share, inside)
    return summary, 0


@triton.jit
def _load_backward(tensors, place, FORM: tl.constexpr):
    _inputs, initial_state, summaries, summary_grads, surprise_grads, _input_grads = tensors
    token, _head, channel, real_channel, _inside, position, in_state = place
    offset = token * FORM.width + channel
    previous = tl.where(position > 0, summaries + (offset - FORM.width), initial_state + in_state)
    return (
        _load(tensors, place, FORM),
        tl.load(previous, real_channel, 0),
        tl.load(summary_grads + offset, real_channel, 0),
        tl.load(surprise_grads + token),
    )


@triton.jit
def _step_backward(tensors, loaded, event, grad, decay, place, FORM: tl.constexpr, WRITES: tl.constexpr):
    token, _head, channel, real_channel, inside, _position, _in_state = place
    inputs, previous, summary_grad, surprise_grad = loaded
    starts, pad = (event & START) != 0, (event & PAD) != 0
    previous = tl.where(starts, 0, previous)
    candidate, sigmoid, gate = _gate(inputs[0], inputs[1], previous, FORM.gated)

    grad += summary_grad
    update_grad = tl.where(pad, 0, grad)
    if FORM.gated:
        gate_grad = update_grad * (candidate - 0.5 * decay * previous) + surprise_grad / FORM.width
        logit_grad = gate_grad * gate * (1 - gate)
    else:
        logit_grad = tl.zeros_like(grad)
    distance_grad = tl.where(candidate > previous, logit_grad, tl.where(candidate < previous, -logit_grad, 0))
    if WRITES:
        raw_candidate_grad = (update_grad * gate + distance_grad) * (sigmoid + candidate * (1 - sigmoid))
        input_grads, stored = tensors[5] + (token * (2 * FORM.width) + channel), real_channel & inside
        tl.store(input_grads, raw_candidate_grad, stored)
        tl.store(input_grads + FORM.width, logit_grad, stored)
    kept_grad = update_grad * (1 - 0.5 * gate)
    return tl.where(starts, 0, tl.where(pad, grad, decay * kept_grad) - distance_grad), kept_grad * previous


FORWARD = Recurrence(_load, _step, reverse=False, couples_channels=False, tile_elements=RUN_LENGTH, unroll=8)
BACKWARD = Recurrence(
    _load_backward, _step_backward, reverse=True, couples_channels=False, tile_elements=RUN_LENGTH, unroll=8
)


def _form(decay: Tensor, gated: bool) -> Form:
    width = len(decay)
    return Form(width, triton.cdiv(width, RUN_LENGTH), min(width, RUN_LENGTH), gated)


def _forward(
    inputs: Tensor,
    decay: Tensor,
    state: Tensor,
    events: Tensor,
    gated: bool,
    summaries: Tensor,
    surprise: Tensor,
    final_state: Tensor,
) -> None:
    form = _form(decay, gated)
    shares = surprise if form.heads == 1 else surprise.new_empty(*surprise.shape, form.heads)
    scan(FORWARD, form, (inputs, summaries, shares), events, state, final_state, decay)
    if shares is not surprise:
        torch.sum(shares, -1, out=surprise)


def _backward(
    inputs: Tensor, decay: Tensor, state: Tensor, events: Tensor, gated: bool, summaries: Tensor, *rest: Tensor
) -> None:
    *_, summary_grads, surprise_grads, final_state_grad, input_grads, decay_grad, state_grad = rest
    tensors = (inputs, state, summaries, summary_grads, surprise_grads, input_grads)
    scan(BACKWARD, _form(decay, gated), tensors, events, final_state_grad, state_grad, decay, decay_grad)


KERNEL = Kernel(_forward, _backward)
