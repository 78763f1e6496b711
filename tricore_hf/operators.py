"""TriCore's three recurrent operators, for use in other models. Each runs on the backend chosen for its device.

Shapes: batch B, length T, width D, heads H, head size d, hops K. The inputs may have any floating dtype, and must be
finite, at pads too. States and gates are computed in at least fp32. A `state` is zero by default, and the one returned
continues the sequence. `events` [B, T] is a uint8 tensor of zeros by default, or of PAD, or of START and RESET_TRACE.
"""

from typing import Any

import torch
from torch import Tensor

from tricore_hf.backends_tricore import operators_for
from tricore_hf.ops_tricore import PAD, RESET_TRACE, START

__all__ = ["PAD", "RESET_TRACE", "START", "memory", "surprise_scan", "trace_scan"]


class _Arguments:
    """Checks a call's tensors against its first one, because a kernel would read past the end of a smaller one."""

    def __init__(self, name: str, first: Tensor, layout: str) -> None:
        if not first.is_floating_point() or first.numel() == 0:
            raise ValueError(f"{name} must be a floating tensor that is not empty.")
        self.first, self.sizes = first, {"2": 2, "4": 4}
        self.check(name, first, layout)

    def check(self, name: str, tensor: Tensor, layout: str) -> Tensor:
        axes = layout.split()
        expected: list[Any] = [self.sizes.get(axis, axis) for axis in axes]
        if tensor.ndim != len(axes) or any(
            self.sizes.setdefault(axis, size) != size for axis, size in zip(axes, tensor.shape, strict=True)
        ):
            raise ValueError(f"{name} must have the shape [{', '.join(map(str, expected))}], got {list(tensor.shape)}.")
        if tensor.device != self.first.device:
            raise ValueError(f"{name} is on {tensor.device}, and the inputs are on {self.first.device}.")
        return tensor

    def exact(self, name: str, tensor: Tensor | None, layout: str) -> Tensor:
        dtype = torch.promote_types(self.first.dtype, torch.float32)
        if tensor is None:
            return self.first.new_zeros([self.sizes[axis] for axis in layout.split()], dtype=dtype)
        return self.check(name, tensor, layout).to(dtype)

    def events(self, events: Tensor | None) -> Tensor:
        if events is None:
            return self.first.new_zeros(self.first.shape[:2], dtype=torch.uint8)
        if events.dtype == torch.bool or events.is_floating_point():
            raise ValueError(f"events must hold the integers PAD, START and RESET_TRACE, and is {events.dtype}.")
        events = self.check("events", events, "B T").to(torch.uint8)
        return events.masked_fill((events & PAD) != 0, PAD)  # nothing else happens at a pad


def surprise_scan(
    inputs: Tensor, decay: Tensor, state: Tensor | None = None, events: Tensor | None = None, gated: bool = True
) -> tuple[Tensor, ...]:
    """A running summary h: with c = SiLU(x) and g = σ(y + |c − h|), each token sets h ← decay·(1 − g/2)·h + g·c.

    Args:
        inputs: [B, T, 2, D], each token's x and y.
        decay: [D], between 0 and 1.
        state: h [B, D].
        gated: False fixes g at 0.5.

    Returns:
        h after each token [B, T, D], the mean of g over the channels [B, T], and the new state.
    """
    given = _Arguments("inputs", inputs, "B T 2 D")
    return operators_for(inputs.device).surprise_scan(
        inputs, given.exact("decay", decay, "D"), given.exact("state", state, "B D"), given.events(events), gated
    )


def trace_scan(
    addresses: Tensor, gate: Tensor, state: Tensor | None = None, events: Tensor | None = None
) -> tuple[Tensor, ...]:
    """A trace p of recent keys: each token sets p ← unit((1 − gate)·p + gate·key).

    Args:
        addresses: [B, T, 4, H, d], a base address and the offsets of the query, the key and the value from it.
        gate: [B, T, H], between 0 and 1.
        state: p [B, H, d].

    Returns:
        The write keys (p before each token), the values and the read keys for `memory`, each [B, T, H, d], and the
        new state.
    """
    given = _Arguments("addresses", addresses, "B T 4 H d")
    return operators_for(addresses.device).trace_scan(
        addresses, given.exact("gate", gate, "B T H"), given.exact("state", state, "B H d"), given.events(events)
    )


def memory(
    write_keys: Tensor,
    values: Tensor,
    read_keys: Tensor,
    rate: Tensor,
    log_decay: Tensor,
    hops: Tensor | None = None,
    hop_weights: Tensor | None = None,
    state: Tensor | None = None,
    events: Tensor | None = None,
    delta: bool = True,
) -> tuple[Tensor, ...]:
    """Fast weights F: each token sets F ← exp(log_decay)·F + rate·(value − F·key)·keyᵀ, and then reads K + 1 times.

    The first read is r₀ = F·read_key, and the next are rᵢ₊₁ = F·unit(rᵢ + hops[i]·rᵢ).

    Args:
        write_keys: [B, T, H, d], no longer than 1.
        values: [B, T, H, d].
        read_keys: [B, T, H, d].
        rate: [B, T, H], between 0 and 1.
        log_decay: [H], finite and at most 0.
        hops: [K, H, d, d]. By default there is one read.
        hop_weights: [B, T, K + 1], the weight of each read. Needed with `hops`.
        state: F [B, H, d, d].
        delta: False leaves out − F·key, so that values add up.

    Returns:
        The weighted sum of the reads [B, T, H, d], and the new state.
    """
    given = _Arguments("values", values, "B T H d")
    if hops is not None and hop_weights is None:
        raise ValueError("hops needs hop_weights, with one weight for each read.")
    count = 0 if hops is None else len(hops)
    given.sizes |= {"K": count, "K+1": count + 1}
    return operators_for(values.device).memory(
        given.check("write_keys", write_keys, "B T H d").to(values.dtype),
        values,
        given.check("read_keys", read_keys, "B T H d").to(values.dtype),
        given.exact("rate", rate, "B T H"),
        given.exact("log_decay", log_decay, "H"),
        given.exact("hops", hops, "K H d d"),
        given.exact("hop_weights", torch.ones_like(rate[..., :1]) if hop_weights is None else hop_weights, "B T K+1"),
        given.exact("state", state, "B H d d"),
        given.events(events),
        delta,
    )
