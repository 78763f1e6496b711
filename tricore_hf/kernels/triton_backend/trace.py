"""The trace scan, with the address maths around it."""

import triton
import triton.language as tl
from torch import Tensor

from tricore_hf.kernels.custom_ops import Kernel
from tricore_hf.kernels.triton_backend.common import OFFSET_SCALE, PAD, RESET_TRACE, START, unit, unit_backward
from tricore_hf.kernels.triton_backend.scan import Form, Recurrence, scan


@triton.jit
def _load(tensors, place, FORM: tl.constexpr):
    token, head, channel, real_channel, _inside, _position, _in_state = place
    addresses = tensors[0] + (token * (4 * FORM.width) + channel)
    return (
        tl.load(addresses, real_channel, 0),
        tl.load(addresses + FORM.width, real_channel, 0),
        tl.load(addresses + 2 * FORM.width, real_channel, 0),
        tl.load(addresses + 3 * FORM.width, real_channel, 0),
        tl.load(tensors[1] + (token * FORM.heads + head)),
    )


@triton.jit
def _step(tensors, loaded, event, trace, _parameter, place, FORM: tl.constexpr, WRITES: tl.constexpr):
    _addresses, _gates, write_keys, values, read_keys = tensors
    token, _head, channel, real_channel, inside, _position, _in_state = place
    raw_base, query_offset, key_offset, value_offset, gate = loaded
    trace = tl.where((event & START) != 0, 0, trace)
    held = (1 - gate) * trace
    base = unit(raw_base.to(trace.dtype))[0]
    key = unit(base + key_offset.to(trace.dtype) * OFFSET_SCALE)[0]
    moved = unit(held + gate * key)[0]
    if WRITES:
        query = unit(base + query_offset.to(trace.dtype) * OFFSET_SCALE)[0]
        offset, stored = token * FORM.width + channel, real_channel & inside
        tl.store(write_keys + offset, trace, stored)
        tl.store(values + offset, base + value_offset.to(trace.dtype) * OFFSET_SCALE, stored)
        tl.store(read_keys + offset, unit(held + gate * query)[0], stored)
    return tl.where((event & RESET_TRACE) != 0, 0, tl.where((event & PAD) != 0, trace, moved)), 0


@triton.jit
def _load_backward(tensors, place, FORM: tl.constexpr):
    write_keys, write_key_grads, value_grads, read_key_grads = tensors[2:6]
    token, _head, channel, real_channel, _inside, _position, _in_state = place
    offset = token * FORM.width + channel
    return (
        _load(tensors, place, FORM),
        tl.load(write_keys + offset, real_channel, 0),
        tl.load(write_key_grads + offset, real_channel, 0),
        tl.load(value_grads + offset, real_channel, 0),
        tl.load(read_key_grads + offset, real_channel, 0),
    )


@triton.jit
def _step_backward(tensors, loaded, event, grad, _parameter, place, FORM: tl.constexpr, WRITES: tl.constexpr):
    address_grads, gate_grads = tensors[6:]
    token, head, channel, real_channel, inside, _position, _in_state = place
    inputs, trace, write_key_grad, value_grad, read_key_grad = loaded
    raw_base, query_offset, key_offset, _value_offset, gate = inputs
    trace = trace.to(grad.dtype)
    held = (1 - gate) * trace
    base, base_factor = unit(raw_base.to(grad.dtype))
    key, key_factor = unit(base + key_offset.to(grad.dtype) * OFFSET_SCALE)
    query, query_factor = unit(base + query_offset.to(grad.dtype) * OFFSET_SCALE)
    moved, moved_factor = unit(held + gate * key)
    read_key, read_key_factor = unit(held + gate * query)

    key_mix_grad = unit_backward(tl.where((event & (PAD | RESET_TRACE)) != 0, 0, grad), moved, moved_factor)
    query_mix_grad = unit_backward(read_key_grad.to(grad.dtype), read_key, read_key_factor)
    if WRITES:
        gate_grad = tl.sum(key_mix_grad * (key - trace) + query_mix_grad * (query - trace), 1, keep_dims=True)
        key_grad = unit_backward(key_mix_grad, key, gate * key_factor)
        query_grad = unit_backward(query_mix_grad, query, gate * query_factor)
        value_grad = value_grad.to(grad.dtype)
        target, stored = address_grads + (token * (4 * FORM.width) + channel), real_channel & inside
        tl.store(target, unit_backward(query_grad + key_grad + value_grad, base, base_factor), stored)
        tl.store(target + FORM.width, query_grad * OFFSET_SCALE, stored)
        tl.store(target + 2 * FORM.width, key_grad * OFFSET_SCALE, stored)
        tl.store(target + 3 * FORM.width, value_grad * OFFSET_SCALE, stored)
        tl.store(gate_grads + (token * FORM.heads + head), gate_grad, inside)
    grad = tl.where((event & PAD) != 0, grad, 0) + write_key_grad.to(grad.dtype)
    return tl.where((event & START) != 0, 0, grad + (1 - gate) * (key_mix_grad + query_mix_grad)), 0


FORWARD = Recurrence(_load, _step, reverse=False, couples_channels=True, tile_elements=128, unroll=4)
BACKWARD = Recurrence(_load_backward, _step_backward, reverse=True, couples_channels=True, tile_elements=128, unroll=4)


def _form(state: Tensor) -> Form:
    _batch, heads, size = state.shape
    return Form(heads * size, heads, size)


def _forward(addresses: Tensor, gate: Tensor, state: Tensor, events: Tensor, *outputs: Tensor) -> None:
    *keys_and_values, final_state = outputs
    scan(FORWARD, _form(state), (addresses, gate, *keys_and_values), events, state, final_state)


def _backward(addresses: Tensor, gate: Tensor, state: Tensor, events: Tensor, *rest: Tensor) -> None:
    write_keys, _values, _read_keys, _final_state = rest[:4]
    *output_grads, final_state_grad, address_grads, gate_grads, state_grad = rest[4:]
    tensors = (addresses, gate, write_keys, *output_grads, address_grads, gate_grads)
    scan(BACKWARD, _form(state), tensors, events, final_state_grad, state_grad)


KERNEL = Kernel(_forward, _backward)
