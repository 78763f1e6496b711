"""One optimizer step, for any model, on any number of processes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from tricore_hf.cuda_graph import CudaGraphed
from tricore_hf.devices import has_fast_bf16
from tricore_hf.train.models import blocks_of
from tricore_hf.train.optimizer import build_optimizer, clip_gradients, set_learning_rate
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sharding import placed_like, sharded
from tricore_hf.train.sources.base import Batch, shifted

# Tokens × width × layers, above which the GPU is busy anyway and a graph's private memory pool only costs.
_LARGEST_GRAPHED_STEP = 2**26
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _uses_cuda_graph(recipe: Recipe, accelerator: Accelerator, tokens: int) -> bool:
    possible = (
        accelerator.device.type == "cuda"
        and accelerator.distributed_type == "NO"
        and recipe.mixed_precision != "fp16"
        and not recipe.gradient_checkpointing
    )
    if recipe.cuda_graph and not possible:
        raise ValueError("cuda_graph needs one process on a GPU, without fp16 or gradient checkpointing.")
    small = tokens * recipe.model.hidden_size * recipe.model.num_hidden_layers <= _LARGEST_GRAPHED_STEP
    return possible and small if recipe.cuda_graph is None else recipe.cuda_graph


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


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
        model.train()
        self.model = (
            sharded(model, accelerator) if accelerator.distributed_type == "FSDP" else accelerator.prepare(model)
        )
        muon_dtype = torch.bfloat16 if has_fast_bf16(accelerator.device) else torch.float32
        self.muon_precision = str(muon_dtype).removeprefix("torch.") if recipe.optimizer == "muon" else None
        self.optimizer = build_optimizer(model, recipe, self.graphed, muon_dtype)
        self.scaler = torch.amp.GradScaler(accelerator.device.type, enabled=recipe.mixed_precision == "fp16")
        # TriCore computes its own loss, without holding all the logits.
        self._is_tricore = model.config.model_type == "tricore"
        self._has_own_loss = self._is_tricore and not next_token_weight
        self._cross_entropy = _cross_entropy
        if recipe.compile and accelerator.device.type == "cuda":  # or the logits are copied to fp32 and read five times
            self._cross_entropy = torch.compile(_cross_entropy, dynamic=False)
            if self._has_own_loss:
                model.loss_function = torch.compile(model.loss_function, dynamic=False)
        self._update: Callable[..., Sequence[Tensor]] = self._run
        self._graphed_shape: torch.Size | None = None

    def __call__(self, batch: Batch, learning_rate: float) -> Tensor:
        """Returns this process's loss, without waiting for the device."""
        set_learning_rate(self.optimizer, learning_rate)
        if self.graphed and batch["input_ids"].shape != self._graphed_shape:  # a curriculum's rows change length
            self._update, self._graphed_shape = CudaGraphed(self._run), batch["input_ids"].shape
        (loss,) = self._update(*(batch[name] for name in ("input_ids", "targets", "position_ids") if name in batch))
        return loss

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.accelerator.unwrap_model(self.model).named_parameters():
            parameter.copy_(placed_like(parameter, weights[name]))

    def _loss(self, ids: Tensor, targets: Tensor, position_ids: Tensor | None = None) -> Tensor:
        dtype = _DTYPES.get(self.recipe.mixed_precision or "no")
        inputs = {"use_cache": False} | ({} if position_ids is None else {"position_ids": position_ids})
        with torch.autocast(ids.device.type, dtype, enabled=dtype is not None):
            if self._has_own_loss:
                return self.model(ids, **inputs, shift_labels=targets, logits_to_keep=1).loss
            # TriCore's own loss holds its write penalty.
            output = self.model(ids, **inputs, **{"shift_labels": targets} if self._is_tricore else {})
        logits = output.logits
        loss = output.loss if self._is_tricore else self._cross_entropy(logits, targets)
        if self.next_token_weight:
            loss = loss + self.next_token_weight * self._cross_entropy(logits, shifted(ids))
        return loss

    def _run(self, *batch: Tensor) -> tuple[Tensor]:
        accelerator, parts = self.accelerator, self.recipe.gradient_accumulation_steps
        self.optimizer.zero_grad()  # not at the end: a replayed graph writes to the gradients that it left
        losses = []
        for index, part in enumerate(zip(*(x.chunk(parts) for x in batch), strict=True)):
            with nullcontext() if index == parts - 1 else accelerator.no_sync(self.model):
                # Every row has as many targets as any other, so the parts' means weigh the same.
                loss = self._loss(*(x.contiguous() for x in part)) / parts
                self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        self.scaler.unscale_(self.optimizer)
        clip_gradients(self.optimizer, self.recipe.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return (torch.stack(losses).sum(),)
