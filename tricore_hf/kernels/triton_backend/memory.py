"""The memory operator: its buffers and the order of its kernels.

Forward saves nothing. Backward redoes the writes, which are cheap, and would otherwise keep three tensors as large as
the values alive in every layer.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from tricore_hf.kernels.custom_ops import Kernel
from tricore_hf.kernels.triton_backend import memory_read, memory_step, memory_write
from tricore_hf.kernels.triton_backend.chunks import Form
from tricore_hf.kernels.triton_backend.common import INTERPRETED, launch

# Heads of up to 64 fit the 99 KB of shared memory that every GPU since Ampere has. In bf16, 128 fit into this much.
SHARED_MEMORY_FOR_LARGE_HEADS = 163 * 1024
READ_BACKWARD_PROGRAMS = 1056
TUNE: dict[str, int] = {}
OPTIONS: dict[str, dict[str, int]] = {}


@torch.compiler.assume_constant_result
def largest_head(dtype: torch.dtype, device: torch.device) -> int:
    """The largest head size that the kernels take, or 0 if they do not take this dtype."""
    if dtype == torch.bfloat16 and device.type == "cuda":
        properties: Any = torch.cuda.get_device_properties(device)
        return 128 if properties.shared_memory_per_block_optin >= SHARED_MEMORY_FOR_LARGE_HEADS else 64
    return 0 if dtype == torch.float64 else 64


class _Chunks:
    """One call's shape, in chunks."""

    def __init__(self, write_keys: Tensor, hops: Tensor, delta: bool) -> None:
        self.batch, self.length, heads, size = write_keys.shape
        # fp16 lacks the range, because the gradient of `unit` on a tiny read is huge, so it is computed like fp32.
        narrow = write_keys.dtype == torch.bfloat16
        block = max(16, triton.next_power_of_2(size))
        chunk = 64 if narrow else max(16, block // 2)
        value_block = min(block, chunk, TUNE.get("value_block", 64))
        if INTERPRETED:
            chunk = 64  # its time goes by the number of chunks
        self.warps = max(4, block // 16) if narrow else min(4, block // 8)
        self.form = Form(heads, size, len(hops), delta, narrow, chunk, block, value_block)
        self.count = self.batch * triton.cdiv(self.length, chunk) * heads
        self.stripe_count = self.batch * heads * (block // self.form.value_block)
        self.device, self.tile_dtype = write_keys.device, torch.bfloat16 if narrow else torch.float32

    def tiles(self, *shape: int) -> Tensor:
        """A buffer of operands for the tensor cores."""
        return torch.empty(shape, dtype=self.tile_dtype, device=self.device)

    def floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def launch(self, kernel: Any, programs: int, *arguments: Tensor | int, stages: int = 1) -> None:
        options = {"num_warps": self.warps, "num_stages": stages} | OPTIONS.get(kernel.__name__, {})
        launch(kernel, programs, self.device, *arguments, FORM=self.form, **options)


def _write(
    chunks: _Chunks,
    write_keys: Tensor,
    values: Tensor,
    rate: Tensor,
    log_decay: Tensor,
    state: Tensor,
    events: Tensor,
    final_state: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Fill `final_state`, and return each chunk's factors, (I + A)⁻¹, Uᵀ and F₀."""
    form, count = chunks.form, chunks.count
    factors = chunks.floats(count, memory_write.FACTOR_COUNT.value, form.chunk)
    inverse_dtype = torch.float16 if form.narrow else torch.float32
    inverses = state.new_empty(count if form.delta else 0, form.chunk, form.chunk, dtype=inverse_dtype)
    updates, start_states = chunks.tiles(count, form.block, form.chunk), chunks.tiles(count, form.block, form.block)
    chunks.launch(memory_write.prepare, count, write_keys, rate, log_decay, events, factors, inverses, chunks.length)
    chunks.launch(
        memory_write.advance,
        chunks.stripe_count,
        *(write_keys, values, factors, inverses, state),
        *(updates, start_states, final_state, chunks.length),
        stages=2 if form.block > 64 else 3,
    )
    return factors, inverses, updates, start_states


def _forward(*arguments: Any) -> None:
    *inputs, delta, recalled, final_state = arguments
    write_keys, values, read_keys, rate, log_decay, hops, hop_weights, state, events = inputs
    chunks = _Chunks(write_keys, hops, delta)
    if chunks.length == 1:
        chunks.launch(memory_step.step, chunks.count, *inputs, recalled, final_state)
        return
    *_, updates, start_states = _write(chunks, write_keys, values, rate, log_decay, state, events, final_state)
    chunks.launch(
        memory_read.read,
        chunks.count,
        *(write_keys, read_keys, log_decay, hops, hop_weights, events, updates, start_states),
        *(recalled, chunks.length),
    )


def _backward(*arguments: Any) -> None:
    write_keys, values, read_keys, rate, log_decay, hops, hop_weights, state, events, delta = arguments[:10]
    _recalled, _final_state, recalled_grad, final_state_grad = arguments[10:14]
    write_key_grad, value_grad, read_key_grad, rate_grad, log_decay_grad, hop_grad, weight_grad, state_grad = arguments[
        14:
    ]
    chunks = _Chunks(write_keys, hops, delta)
    form, length = chunks.form, chunks.length
    factors, inverses, updates, start_states = _write(
        chunks, write_keys, values, rate, log_decay, state, events, torch.empty_like(state)
    )

    programs = min(chunks.count, triton.cdiv(READ_BACKWARD_PROGRAMS, form.heads) * form.heads)
    notes = chunks.tiles(programs, form.hops + 1, memory_read.NOTE_COUNT.value, form.chunk, form.block)
    unit_factors = chunks.floats(programs, form.hops, form.chunk)
    log_decay_grads = chunks.floats(chunks.count // form.heads, form.heads)
    hop_grads = hops.new_zeros(programs // form.heads, form.heads, form.hops, form.size, form.size)
    weight_grads = chunks.floats(*rate.shape, form.hops + 1)
    update_grads, start_state_grads = torch.empty_like(updates), torch.empty_like(start_states)
    chunks.launch(
        memory_read.read_backward,
        programs,
        *(write_keys, read_keys, log_decay, hops, hop_weights, events, updates, start_states, recalled_grad),
        *(notes, unit_factors),
        *(write_key_grad, read_key_grad, log_decay_grads, hop_grads, weight_grads, update_grads, start_state_grads),
        *(length, chunks.count),
    )
    error_grads, end_state_grads = torch.empty_like(updates), torch.empty_like(start_states)
    chunks.launch(
        memory_write.advance_backward,
        chunks.stripe_count,
        *(write_keys, factors, inverses, update_grads, start_state_grads, final_state_grad),
        *(error_grads, end_state_grads, state_grad, length),
        stages=2 if form.block > 64 else 3,
    )
    chunks.launch(
        memory_write.prepare_backward,
        chunks.count,
        *(write_keys, values, log_decay, events, factors, updates, start_states, error_grads, end_state_grads),
        *(write_key_grad, value_grad, rate_grad, log_decay_grads, length),
    )
    torch.sum(log_decay_grads, 0, out=log_decay_grad)
    torch.sum(hop_grads.transpose(1, 2), 0, out=hop_grad)
    torch.sum(weight_grads, 2, out=weight_grad)


KERNEL = Kernel(_forward, _backward)
