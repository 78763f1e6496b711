"""The language-model loss, a few rows at a time where the vocabulary is large."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .inputs_tricore import check_token_ids

IGNORED_LABEL = -100
LOGITS_PER_CHUNK = 2**26  # 256 MiB in fp32


def next_token_loss(
    loss_function: Callable[..., Tensor],
    features: Tensor,
    head: Callable[[Tensor], Tensor] | None,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED_LABEL,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Transformers' causal `loss_function` on head(features), or on `features` if they are the logits already."""
    check_token_ids(labels, vocab_size, name="labels", ignored=ignore_index)
    if labels.shape != features.shape[:2]:
        raise ValueError(f"labels must have the input's shape {list(features.shape[:2])}, got {list(labels.shape)}.")
    targets = functional.pad(labels[:, 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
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
