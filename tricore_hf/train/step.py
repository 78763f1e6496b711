"""One optimizer step, for any model, on any number of processes."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from tricore_hf.cuda_graph import CudaGraphed
from tricore_hf.train.models import blocks_of
from tricore_hf.train.optimizer import build_optimizer, set_learning_rate
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.base import Batch, shifted

# Tokens × width × layers, above which the GPU is busy anyway and a graph's private memory pool only costs.
_LARGEST_GRAPHED_STEP = 2**26


def _uses_cuda_graph(recipe: Recipe, accelerator: Accelerator, tokens: int) -> bool:
    possible = (
        accelerator.device.type == "cuda"
        and accelerator.distributed_type == "NO"
        and accelerator.scaler is None
        and not recipe.gradient_checkpointing
        and not recipe.curriculum  # whose rows change length
    )
    if recipe.cuda_graph and not possible:
        raise ValueError("cuda_graph needs one process on a GPU, without fp16, gradient checkpointing or a curriculum.")
    small = tokens * recipe.model.hidden_size * recipe.model.num_hidden_layers <= _LARGEST_GRAPHED_STEP
    return possible and small if recipe.cuda_graph is None else recipe.cuda_graph


def _sharded(model: PreTrainedModel, accelerator: Accelerator) -> PreTrainedModel:
    """One FSDP2 unit for each block, and one for the rest.

    accelerate's own wrapping would round the decays to 16 bits, which autocast does not, and would free the head
    between the chunks of the loss.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if not accelerator.is_fsdp2:
        raise ValueError("Only version 2 of FSDP is supported. Set fsdp_version: 2 in the launch config.")
    # The views are the gates, which nothing writes to.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPTriCoreBlock\) returned a view")
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh, reshard_after_forward=accelerator.state.fsdp_plugin.reshard_after_forward)
    return fully_shard(model, mesh=mesh, reshard_after_forward=False)


class Stepper:
    """Prepares a model and its optimizer, and takes steps on batches of `tokens` tokens."""

    def __init__(
        self, model: PreTrainedModel, recipe: Recipe, accelerator: Accelerator, tokens: int, next_token_weight: float
    ) -> None:
        self.recipe, self.accelerator, self.next_token_weight = recipe, accelerator, next_token_weight
        self.graphed = _uses_cuda_graph(recipe, accelerator, tokens)
        if recipe.gradient_checkpointing:  # Transformers 5.27 renamed this method
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        if recipe.compile:  # the blocks share one compilation, where the whole model would take minutes
            for block in blocks_of(model):
                block.compile(dynamic=False)
        model.loss_type = "ForCausalLM"  # Transformers cannot tell from a name such as GPT2LMHeadModel
        model.train()
        self.model = (
            _sharded(model, accelerator) if accelerator.distributed_type == "FSDP" else accelerator.prepare(model)
        )
        self._optimizer_in_graph = self.graphed and recipe.optimizer == "adamw"
        optimizer = build_optimizer(model, recipe, self._optimizer_in_graph)
        self.optimizer = accelerator.prepare_optimizer(optimizer, device_placement=False)  # it has no state yet
        self._settings: dict[str, Any] = {"use_cache": False}
        if model.config.model_type == "tricore" and not next_token_weight:
            self._settings["logits_to_keep"] = 1  # the labels are then scored without holding all the logits
        self._update: Callable[..., Sequence[Tensor]] = CudaGraphed(self._run) if self.graphed else self._run

    def __call__(self, batch: Batch, learning_rate: float) -> Tensor:
        """Returns this process's loss, without waiting for the device."""
        set_learning_rate(self.optimizer, learning_rate)
        (loss,) = self._update(*(batch[name] for name in ("input_ids", "targets", "position_ids") if name in batch))
        if not self._optimizer_in_graph:
            self.optimizer.step()
        return loss

    def _loss(self, ids: Tensor, targets: Tensor, position_ids: Tensor | None = None) -> Tensor:
        with self.accelerator.autocast():
            output = self.model(ids, position_ids=position_ids, labels=ids, shift_labels=targets, **self._settings)
        if not self.next_token_weight:
            return output.loss
        next_token_loss = functional.cross_entropy(output.logits.flatten(0, 1).float(), shifted(ids).flatten())
        return output.loss + self.next_token_weight * next_token_loss

    def _run(self, *batch: Tensor) -> tuple[Tensor]:
        accelerator, parts = self.accelerator, self.recipe.gradient_accumulation_steps
        self.optimizer.zero_grad()  # not at the end: a replayed graph writes to the gradients that it left
        losses = []
        for index, part in enumerate(zip(*(x.chunk(parts) for x in batch), strict=True)):
            with nullcontext() if index == parts - 1 else accelerator.no_sync(self.model):
                # Every row has as many targets as any other, so the parts' means weigh the same.
                loss = self._loss(*(x.contiguous() for x in part)) / parts
                accelerator.backward(loss)
            losses.append(loss.detach())
        accelerator.clip_grad_norm_(self.model.parameters(), self.recipe.max_grad_norm)
        if self._optimizer_in_graph:
            self.optimizer.step()
        return (torch.stack(losses).sum(),)
