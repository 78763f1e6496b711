"""Checks on what a model is called with, and the events that its masks stand for."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from .cache_tricore import TriCoreCache
from .ops_tricore import PAD, START, is_traced

# Transformers 5.27 renamed `past_key_values`. Both names are accepted, and outputs use the library's.
CACHE_NAME = "cache" if any(x.name == "cache" for x in fields(BaseModelOutputWithPast)) else "past_key_values"

# Tokens in one forward call, over all rows: enough to keep the device busy, few enough to bound the activations.
_PIECE_TOKENS = {"cpu": 1024, "cuda": 65536}
_MOST_SHARES = 4  # on a CPU, each thread up to this many gets that many tokens, which stay in its own cache
_SHORTEST_PIECE = 64


def pieces(batch: int, length: int, device: torch.device) -> list[slice]:
    """The spans in which to read a long input, so that memory does not grow with its length."""
    tokens = _PIECE_TOKENS.get(device.type, _PIECE_TOKENS["cpu"])
    shares = min(torch.get_num_threads(), _MOST_SHARES) if device.type == "cpu" else 1
    size = max(_SHORTEST_PIECE, shares * tokens // batch)
    return [slice(start, start + size) for start in range(0, length, size)]


def pick_cache(past_key_values: Any, cache: Any) -> Any:
    if past_key_values is not None and cache is not None:
        raise ValueError("Pass the cache as `past_key_values` or as `cache`, not as both.")
    cache = past_key_values if cache is None else cache
    # Not isinstance: a remotely loaded TriCoreCache is a different class from the installed one.
    if cache is not None and not hasattr(cache, "check_fits"):
        raise TypeError(f"TriCore needs a TriCoreCache as its cache, got {type(cache).__name__}.")
    if cache is not None and not hasattr(cache, "bind"):  # made by the code that an older checkpoint carries
        cache.__class__, cache.__dict__ = TriCoreCache, vars(TriCoreCache()) | vars(cache)
    return cache


def _can_read(tensor: Tensor, may_sync: bool) -> bool:
    """Reading values would stall a GPU or break a compiled graph. MPS has no other way to check them."""
    return not is_traced() and (may_sync or tensor.device.type in ("cpu", "mps"))


def _assert_on_device(condition: Tensor, message: str) -> None:
    if condition.device.type != "mps":
        torch._assert_async(condition, message)


def check_token_shape(ids: Tensor, name: str = "input_ids") -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be a tensor of int64 or int32, got {getattr(ids, 'dtype', type(ids))}.")
    if ids.ndim != 2:
        raise ValueError(f"{name} must have the shape [batch, length], got {list(ids.shape)}.")
    if ids.numel() == 0:
        raise ValueError(f"{name} is empty, with the shape {list(ids.shape)}: TriCore needs at least one token.")


def check_token_ids(
    ids: Tensor, vocab_size: int, may_sync: bool = False, name: str = "input_ids", ignored: int | None = None
) -> None:
    """Raise unless `ids` is a non-empty [B, T] tensor of ids that are in the vocabulary or equal to `ignored`.

    On a GPU without `may_sync`, and in a compiled graph, the device asserts it instead.
    """
    check_token_shape(ids, name)
    if ignored is not None:
        ids = ids.masked_fill(ids == ignored, 0)
    if not _can_read(ids, may_sync):
        _assert_on_device(((ids >= 0) & (ids < vocab_size)).all(), f"{name} holds an id outside the vocabulary.")
        return
    lowest, highest = (ids.item(),) * 2 if ids.numel() == 1 else map(int, ids.aminmax())
    if lowest < 0 or highest >= vocab_size:
        outside = lowest if lowest < 0 else highest
        raise ValueError(f"{name} holds {outside}, outside the vocabulary of ids 0 to {vocab_size - 1}.")


def moved_to(device: torch.device, ids: Tensor) -> Tensor:
    """An offloaded model reports the meta device, and its hooks move the inputs themselves."""
    return ids if device.type == "meta" else ids.to(device)


def check_embeddings(embeddings: Tensor, hidden_size: int) -> None:
    if embeddings.ndim != 3 or embeddings.shape[-1] != hidden_size or embeddings.numel() == 0:
        raise ValueError(
            f"inputs_embeds must have the shape [batch, length, {hidden_size}] and not be empty, "
            f"got {list(embeddings.shape)}."
        )


def check_mask_values(mask: Tensor, may_sync: bool = False) -> None:
    """An additive mask marks real tokens with 0, so it would be read inverted. Without pads it is all zeros."""
    if mask.dtype == torch.bool:
        return
    is_valid = ((mask == 0) | (mask == 1)).all()
    if mask.is_floating_point():
        is_valid = is_valid & mask.any()
    message = "attention_mask must be 1 at tokens and 0 at pads. For an additive mask of 0 and -inf, pass `mask == 0`."
    if not _can_read(mask, may_sync):
        _assert_on_device(is_valid, message)
    elif not is_valid:
        raise ValueError(message)


def unmasked_positions(attention_mask: Tensor | None, inputs: Tensor, seen_tokens: int = 0) -> Tensor | None:
    """Which positions of inputs [B, T, …] are tokens, as booleans [B, T]. The mask may cover the cached tokens too."""
    if attention_mask is None:
        return None
    batch, length = inputs.shape[:2]
    if attention_mask.shape != (batch, length) and attention_mask.shape != (batch, seen_tokens + length):
        with_history = f", or {[batch, seen_tokens + length]} with the cached tokens" if seen_tokens else ""
        raise ValueError(
            f"attention_mask must have the shape {[batch, length]}{with_history}, got {list(attention_mask.shape)}."
        )
    own_columns = attention_mask[:, -length:]
    check_mask_values(attention_mask if attention_mask.is_floating_point() else own_columns)
    return own_columns.to(inputs.device, torch.bool)


def check_positions(position_ids: Tensor | None, batch: int, length: int) -> None:
    if position_ids is not None and position_ids.shape not in ((batch, length), (1, length)):
        raise ValueError(f"position_ids must have the shape {[batch, length]}, got {list(position_ids.shape)}.")


def mark_pads_and_starts(events: Tensor, unmasked: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """Add to `events` [B, T] the documents that `position_ids` starts and the pads."""
    if position_ids is not None:
        events = torch.where(position_ids.to(events.device) == 0, events | START, events)
    return events if unmasked is None else torch.where(unmasked.to(events.device), events, PAD)


def move_pads_left(ids: Tensor, unmasked: Tensor) -> tuple[Tensor, Tensor]:
    """The state is the same wherever the pads stand, and the last position then holds each row's last token."""
    mask, order = unmasked.to(ids.device, torch.uint8).sort(dim=1, stable=True)
    return ids.gather(1, order), mask.bool()


def repeated_at_pads(hidden: Tensor, unmasked: Tensor, earlier: Tensor | None) -> Tensor:
    """hidden [B, T, D], where each pad repeats the token before it. Leading pads get `earlier` [B, D], or zeros.

    Whatever reads the last position, or scores position t against token t + 1, then sees each row as it is alone.
    """
    batch, length, width = hidden.shape
    first = hidden.new_zeros(batch, width) if earlier is None else earlier.to(hidden)
    if length == 1:
        return torch.where(unmasked.to(hidden.device)[..., None], hidden, first[:, None])
    sources = (unmasked.to(hidden.device) * torch.arange(1, length + 1, device=hidden.device)).cummax(1).values
    return torch.cat([first[:, None], hidden], 1).gather(1, sources[..., None].expand(-1, -1, width))
