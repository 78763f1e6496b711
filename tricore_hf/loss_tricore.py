"""The language-model loss, a few rows at a time where the vocabulary is large, and the write gate's penalty."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .inputs_tricore import check_token_ids, check_token_shape

IGNORED_LABEL = -100
LOGITS_PER_CHUNK = 2**26  # 256 MiB in fp32


def next_token_targets(
    shape: torch.Size,
    vocab_size: int,
    labels: Tensor | None,
    shift_labels: Tensor | None,
    unmasked: Tensor | None,
    position_ids: Tensor | None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED_LABEL,
    **_: Any,
) -> tuple[Tensor, Tensor | int]:
    """What each position's logits are scored against [B, T], and the number to divide the sum of the losses by."""
    name, given = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
    assert given is not None
    check_token_shape(given, name)
    if given.shape != shape:
        raise ValueError(f"{name} must have the input's shape {list(shape)}, got {list(given.shape)}.")
    scored = None if unmasked is None else unmasked.to(given.device)
    offered = given
    if shift_labels is None:
        # The output at a pad is that of the token before it, so a label counts if any token precedes it.
        if scored is not None:
            scored = scored & (scored.cumsum(1) > 1)
        if position_ids is not None:
            continues = position_ids.to(given.device) != 0
            scored = continues if scored is None else scored & continues
        offered = functional.pad(given[:, 1:], (0, 1), value=ignore_index)
        scored = None if scored is None else functional.pad(scored[:, 1:], (0, 1))
    targets = offered if scored is None else torch.where(scored, offered, ignore_index)
    check_token_ids(targets, vocab_size, name=name, ignored=ignore_index)

    if num_items_in_batch is not None and scored is None:
        return targets, num_items_in_batch
    count = (targets != ignore_index).sum()
    if num_items_in_batch is None:
        return targets, count
    # Trainer counts labels without looking at the mask. Where it has counted only this batch, the count can be mended.
    total = num_items_in_batch.to(count.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
    return targets, torch.where((offered != ignore_index).sum() == total, count, total)


def penalty_weights(is_labelled: Tensor, unmasked: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """How much each position [B, T] counts in the write penalty: its document's labels over its document's tokens.

    Each label then brings the mean gate of its own document. The sum is divided by the same count as the labels'
    losses, so it does not depend on how the documents are padded, packed or split into batches.
    """
    is_token = torch.ones_like(is_labelled) if unmasked is None else unmasked.to(is_labelled.device)
    starts = torch.zeros_like(is_token) if position_ids is None else (position_ids.to(is_token.device) == 0) & is_token
    document = starts.cumsum(1)

    def in_document(flags: Tensor) -> Tensor:
        counts = functional.pad(torch.zeros_like(document), (0, 1)).scatter_add(1, document, flags.long())
        return counts.gather(1, document)

    return is_token * in_document(is_labelled) / in_document(is_token).clamp(min=1)


def weighted_writes(writes: Sequence[Tensor], weights: Tensor, count: Tensor | int) -> Tensor:
    """The write gates, each [B, T, H], averaged over layers and heads, summed by `weights` and divided by `count`."""
    per_token = torch.stack([x.mean(-1).to(weights.device) for x in writes]).mean(0)
    count = count.to(weights.device) if isinstance(count, Tensor) else count
    return (per_token * weights).sum() / (count + (count == 0))


def loss_in_chunks(
    count: Tensor | int,
    loss_function: Callable[..., Tensor],
    features: Tensor,
    head: Callable[[Tensor], Tensor] | None,
    targets: Tensor,
    vocab_size: int,
    ignore_index: int = IGNORED_LABEL,
    **kwargs: Any,
) -> Tensor:
    """Transformers' causal `loss_function` on head(features), or on `features` if they are the logits already."""
    kwargs |= {"num_items_in_batch": count + (count == 0), "ignore_index": ignore_index}  # no labels: 0, not NaN

    def share_of_loss(rows: Tensor, row_targets: Tensor) -> Tensor:
        logits = rows if head is None else head(rows)
        return loss_function(logits, None, vocab_size, shift_labels=row_targets, **kwargs)

    features, targets = features.flatten(0, 1), targets.long().flatten().contiguous()
    # Skipping unlabelled rows makes shapes depend on the data, which would stall a GPU and break a graph.
    if head is not None and features.is_cpu and targets.is_cpu and not torch.compiler.is_compiling():
        labelled = (targets != ignore_index).nonzero()[:, 0]
        if len(labelled) < len(targets):
            features, targets = features.index_select(0, labelled), targets[labelled]
    size = max(1, LOGITS_PER_CHUNK // vocab_size)
    if len(targets) <= size:
        return share_of_loss(features, targets)
    # Each chunk's fp32 logits are dropped, and made again in the backward pass.
    chunks = zip(features.split(size), targets.split(size), strict=True)
    return torch.stack([checkpoint(share_of_loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()
