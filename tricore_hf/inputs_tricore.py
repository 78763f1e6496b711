"""Checks on what a model is called with, and the events that its masks stand for."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from .ops_tricore import PAD, START

# Transformers 5.27 renamed `past_key_values`. Both names are accepted, and outputs use the library's.
CACHE_NAME = "cache" if any(x.name == "cache" for x in fields(BaseModelOutputWithPast)) else "past_key_values"


def pick_cache(past_key_values: Any, cache: Any) -> Any:
    if past_key_values is not None and cache is not None:
        raise ValueError("Pass the cache as `past_key_values` or as `cache`, not as both.")
    cache = past_key_values if cache is None else cache
    # Not isinstance: a remotely loaded TriCoreCache is a different class from the installed one.
    if cache is not None and not hasattr(cache, "check_fits"):
        raise TypeError(f"TriCore needs a TriCoreCache as its cache, got {type(cache).__name__}.")
    return cache


def check_token_ids(
    ids: Tensor, vocab_size: int, may_sync: bool = False, name: str = "input_ids", ignored: int | None = None
) -> None:
    """Raise unless `ids` is a non-empty [B, T] tensor of ids that are in the vocabulary or equal to `ignored`.

    Reading values would stall a GPU or break a compiled graph, so there, without `may_sync`, the device asserts.
    """
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be a tensor of int64 or int32, got {getattr(ids, 'dtype', type(ids))}.")
    if ids.ndim != 2:
        raise ValueError(f"{name} must have the shape [batch, length], got {list(ids.shape)}.")
    if ids.numel() == 0:
        raise ValueError(f"{name} is empty, with the shape {list(ids.shape)}: TriCore needs at least one token.")
    if ignored is not None:
        ids = ids.masked_fill(ids == ignored, 0)
    if torch.compiler.is_compiling() or not (may_sync or ids.is_cpu):
        torch._assert_async(((ids >= 0) & (ids < vocab_size)).all(), f"{name} holds an id outside the vocabulary.")
        return
    lowest, highest = map(int, ids.aminmax())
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


def mark_pads_and_starts(
    events: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, seen_tokens: int
) -> Tensor:
    """Add to `events` [B, T] the documents that `position_ids` starts and the pads of `attention_mask`."""
    batch, length = events.shape
    if position_ids is not None:
        if position_ids.shape not in ((batch, length), (1, length)):
            raise ValueError(f"position_ids must have the shape {[batch, length]}, got {list(position_ids.shape)}.")
        events = torch.where(position_ids.to(events.device) == 0, events | START, events)
    if attention_mask is not None:
        if attention_mask.shape != (batch, length) and attention_mask.shape != (batch, seen_tokens + length):
            with_history = f", or {[batch, seen_tokens + length]} with the cached tokens" if seen_tokens else ""
            raise ValueError(
                f"attention_mask must have the shape {[batch, length]}{with_history}, got {list(attention_mask.shape)}."
            )
        events = events.masked_fill(attention_mask[:, -length:].to(events.device) == 0, PAD)
    return events


def at_last_unmasked(hidden: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Each row of hidden [B, T, D] at its last unmasked position. The mask's last T columns belong to it."""
    if attention_mask is None:
        return hidden[:, -1]
    batch, length, _ = hidden.shape
    unmasked = attention_mask[:, -length:].to(hidden.device) != 0
    last = (unmasked * torch.arange(length, device=hidden.device)).argmax(1)
    return hidden[torch.arange(batch, device=hidden.device), last]
