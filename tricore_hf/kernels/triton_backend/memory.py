"""The memory operator: its buffers and the order of its kernels.

Backward redoes the writes, which would otherwise keep three tensors as large as the values alive in every layer. Only
on a few long rows, where `advance` leaves most of the GPU idle, does forward keep two of them.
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
# Enough to fill a large GPU a few times over. It is fixed, so that sums have the same order everywhere.
READ_BACKWARD_PROGRAMS = 1056
LONG_ROW = 1024
FEW_PROGRAMS = 64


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
        self.batch, self.length = write_keys.shape[:2]
        heads, size = map(int, write_keys.shape[2:])  # torch.compile may hand over symbols
        # fp16 lacks the range, because the gradient of `unit` on a tiny read is huge, so it is computed like fp32.
        # So are the smallest heads: a chunk overwrites them several times, which costs the decay's gradient its digits.
        narrow = write_keys.dtype == torch.bfloat16 and size > 16
        block = max(16, triton.next_power_of_2(size))
        chunk = 64 if narrow else max(16, block // 2)
        value_block = min(block, chunk)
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
        launch(kernel, programs, self.device, *arguments, FORM=self.form, num_warps=self.warps, num_stages=stages)

    def launch_in_order(self, kernel: Any, *tensors: Tensor) -> None:
        """For a kernel that goes through a row's chunks, with the next ones' loads in flight."""
        self.launch(kernel, self.stripe_count, *tensors, self.length, stages=2 if self.form.block > 64 else 3)


def _allocate_writes(chunks: _Chunks, count: int) -> tuple[Tensor, Tensor]:
    """Room for the Uᵀ and F₀ of this many chunks."""
    form = chunks.form
    return chunks.tiles(count, form.block, form.chunk), chunks.tiles(count, form.block, form.block)


def _allocate_extras(*arguments: Any) -> tuple[Tensor, Tensor]:
    chunks = _Chunks(arguments[0], hops=arguments[5], delta=arguments[-1])
    keep = chunks.length > LONG_ROW and chunks.stripe_count < FEW_PROGRAMS
    return _allocate_writes(chunks, chunks.count if keep else 0)


def _prepare(
    chunks: _Chunks, write_keys: Tensor, rate: Tensor, log_decay: Tensor, events: Tensor
) -> tuple[Tensor, Tensor]:
    """Each chunk's factors and (I + A)⁻¹."""
    form, count = chunks.form, chunks.count
    factors = chunks.floats(count, memory_write.FACTOR_COUNT.value, form.chunk)
    inverse_dtype = torch.float16 if form.narrow else torch.float32
    inverses = factors.new_empty(count if form.delta else 0, form.chunk, form.chunk, dtype=inverse_dtype)
    chunks.launch(memory_write.prepare, count, write_keys, rate, log_decay, events, factors, inverses, chunks.length)
    return factors, inverses


def _forward(*arguments: Any) -> None:
    *inputs, delta, recalled, final_state, updates, start_states = arguments
    write_keys, values, read_keys, rate, log_decay, hops, hop_weights, state, events = inputs
    chunks = _Chunks(write_keys, hops, delta)
    if chunks.length == 1:
        chunks.launch(memory_step.step, chunks.count, *inputs, recalled, final_state)
        return
    if not updates.numel():
        updates, start_states = _allocate_writes(chunks, chunks.count)
    factors, inverses = _prepare(chunks, write_keys, rate, log_decay, events)
    chunks.launch_in_order(
        memory_write.advance, write_keys, values, factors, inverses, state, updates, start_states, final_state
    )
    chunks.launch(
        memory_read.read,
        chunks.count,
        *(write_keys, read_keys, log_decay, hops, hop_weights, events, updates, start_states),
        *(recalled, chunks.length),
    )


def _backward(*arguments: Any) -> None:
    write_keys, values, read_keys, rate, log_decay, hops, hop_weights, state, events, delta = arguments[:10]
    _recalled, _final_state, updates, start_states, recalled_grad, final_state_grad, *grads = arguments[10:]
    write_key_grad, value_grad, read_key_grad, rate_grad, log_decay_grad, hop_grad, weight_grad, state_grad = grads
    chunks = _Chunks(write_keys, hops, delta)
    form, length = chunks.form, chunks.length
    factors, inverses = _prepare(chunks, write_keys, rate, log_decay, events)
    if not updates.numel():
        updates, start_states = _allocate_writes(chunks, chunks.count)
        unused_state = torch.empty_like(state)
        chunks.launch_in_order(
            memory_write.advance, write_keys, values, factors, inverses, state, updates, start_states, unused_state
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
    chunks.launch_in_order(
        memory_write.advance_backward,
        *(write_keys, factors, inverses, update_grads, start_state_grads, final_state_grad),
        *(error_grads, end_state_grads, state_grad),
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


KERNEL = Kernel(_forward, _backward, _allocate_extras, extra_count=2)
