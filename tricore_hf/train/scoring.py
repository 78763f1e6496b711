"""Runs a causal model over held-out rows, a few at a time, long ones in pieces, and shared between the processes."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.masking_utils import AttentionMaskInterface

from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.train.sources.base import Batch

if TYPE_CHECKING:
    from accelerate import Accelerator

_TOKENS_PER_CALL = {"cpu": 4096, "cuda": 65536}
_LOGITS_PER_CALL = {"cpu": 2**25, "cuda": 2**27}
_LONG_ROWS_PER_CALL = {"cpu": 1, "cuda": 16}
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def _continues_from_cache(model: PreTrainedModel) -> bool:
    """Whether several tokens at once can follow a cache. Many recurrent models then drop their state, in silence."""
    config = model.config.get_text_config()
    if config.model_type in ("tricore", "mamba2"):
        return True
    only_attends = set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
    has_mask = config._attn_implementation in AttentionMaskInterface()  # which aligns new tokens with cached ones
    return model.is_backend_compatible() and only_attends and has_mask


def _kind(model: PreTrainedModel) -> str:
    return "cuda" if model.device.type == "cuda" else "cpu"


def long_rows_per_call(model: PreTrainedModel) -> int:
    """A recurrence over one row leaves most of a GPU idle. Other models' memory would grow with more rows."""
    return _LONG_ROWS_PER_CALL[_kind(model)] if model.config.model_type == "tricore" else 1


def _logits_in_pieces(
    model: nn.Module, inputs: Batch, size: int, uses_cache: bool, first: int
) -> Iterator[tuple[slice, Tensor]]:
    """Each `size` columns from `first` on, counted from there, and their logits.

    Where there is no cache, the columns before them are read again.

    The logits come from the model's own forward, which may scale or cap them.
    """
    length = inputs["input_ids"].shape[1]
    cache: dict[str, Any] = {}
    starts = [*range(0, first if uses_cache else 0, size), *range(first, length, size)]
    for start, stop in pairwise([*starts, length]):
        piece = {name: x[:, start if cache else 0 : stop].long().contiguous() for name, x in inputs.items()}
        kept = stop - start if start >= first else 1
        output = model(**piece, **cache, use_cache=uses_cache and len(starts) > 1, logits_to_keep=kept)
        cache = {name: value for name, value in output.items() if uses_cache and name in _CACHE_NAMES}
        if start >= first:
            yield slice(start - first, stop - first), output.logits[:, start - stop :]


@torch.no_grad()
@torch.compiler.set_stance("force_eager")  # too few calls to repay compiling for their shapes
def predict(model: nn.Module, accelerator: "Accelerator | None", batch: Batch) -> tuple[Tensor, Tensor]:
    """The loss and the likeliest next token at each position that has a target, on the CPU of every process.

    Elsewhere they are 0 and -1. Without an accelerator, this process scores every row. Targets that are narrower than
    the ids belong to their last columns, and so do the results.
    """
    plain: Any = accelerator.unwrap_model(model) if accelerator else model
    processes, process = (accelerator.num_processes, accelerator.process_index) if accelerator else (1, 0)
    count, length = batch["input_ids"].shape
    kind, uses_cache = _kind(plain), _continues_from_cache(plain)
    most_logits = max(1, _LOGITS_PER_CALL[kind] // plain.config.get_text_config().vocab_size)
    tokens = min(_TOKENS_PER_CALL[kind], most_logits)
    per_process = min(max(tokens // length, long_rows_per_call(plain)), -(-count // processes))
    results, was_training = [], model.training
    model.eval()
    for start in range(0, count, per_process * processes):
        # Every process must make the same calls, so the last row stands in for those past the end.
        rows = (start + process * per_process + torch.arange(per_process)).clamp(max=count - 1)
        inputs = {name: x[rows].to(plain.device) for name, x in batch.items()}
        targets = inputs.pop("targets")
        losses, likeliest = torch.empty_like(targets, dtype=torch.float32), torch.empty_like(targets)
        size, first = max(1, tokens // per_process) if uses_cache else most_logits, length - targets.shape[1]
        for columns, logits in _logits_in_pieces(model, inputs, size, uses_cache, first):
            loss = functional.cross_entropy(
                logits.flatten(0, 1).float(), targets[:, columns].flatten(), reduction="none"
            )
            losses[:, columns], likeliest[:, columns] = loss.view(per_process, -1), logits.argmax(-1)
        likeliest.masked_fill_(targets == IGNORED_LABEL, -1)
        results.append([(accelerator.gather(x) if accelerator else x).cpu() for x in (losses, likeliest)])
    model.train(was_training)
    losses, likeliest = (torch.cat(parts)[:count] for parts in zip(*results, strict=True))
    return losses, likeliest
