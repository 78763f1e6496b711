"""Refuses a run that plainly cannot fit, before anything large is allocated."""

from pathlib import Path

import psutil
import torch
from accelerate import Accelerator

from tricore_hf.loss_tricore import LOGITS_PER_CHUNK
from tricore_hf.train.model_recipe import BUILT_IN_ARCHITECTURES
from tricore_hf.train.models import count_parameters
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.base import Source

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_BYTES_PER_PARAMETER = 12  # the weight and AdamW's two moments; no gradient exists yet when the activations peak


def least_memory(recipe: Recipe, source: Source, accelerator: Accelerator) -> dict[str, int]:
    """Bytes that one process certainly needs at once. The true peak is higher, so nothing that fits is refused."""
    model, vocab_size = recipe.model, source.vocab_size
    parameters = count_parameters(model, source.longest_row, vocab_size)
    shards = accelerator.num_processes if accelerator.distributed_type == "FSDP" else 1
    length = min(source.row_length, recipe.longest_piece or source.row_length)
    tokens = recipe.batch_size // accelerator.num_processes // recipe.gradient_accumulation_steps * length
    number = 4 if recipe.mixed_precision == "no" else 2

    # Numbers per token that a block keeps for its backward pass.
    kept, logits = 12 * model.hidden_size * (model.architecture in BUILT_IN_ARCHITECTURES), tokens * vocab_size
    if model.architecture == "tricore":
        kept, logits = kept + 8 * model.num_heads * model.head_size, min(logits, LOGITS_PER_CHUNK)
    layers = model.num_hidden_layers
    kept = kept + layers * model.hidden_size if recipe.gradient_checkpointing else layers * kept
    return {
        "weights and optimizer": _BYTES_PER_PARAMETER * parameters // shards,
        "activations": tokens * kept * number + 8 * logits,
    }


def _capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return psutil.virtual_memory().total if limit == "max" else min(int(limit), psutil.virtual_memory().total)


def check_fits(recipe: Recipe, source: Source, accelerator: Accelerator) -> None:
    parts, capacity = least_memory(recipe, source, accelerator), _capacity(accelerator.device)
    if sum(parts.values()) <= capacity:
        return
    advice = "Lower --model.hidden_size or --model.num_hidden_layers."
    if parts["weights and optimizer"] < capacity:
        advice = (
            "Lower --batch_size or --context, raise --gradient_accumulation_steps, or add --gradient_checkpointing "
            "or --mixed_precision bf16."
        )
    shares = ", ".join(f"{count / 2**30:,.1f} for {name}" for name, count in parts.items())
    raise MemoryError(
        f"This run needs at least {sum(parts.values()) / 2**30:,.1f} GiB ({shares}), and the "
        f"{accelerator.device.type} has {capacity / 2**30:,.1f} GiB. {advice}"
    )
