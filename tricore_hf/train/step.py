"""One optimizer step, for any model, on any number of processes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from tricore_hf.cache_tricore import TriCoreCache
from tricore_hf.cuda_graph import CudaGraphed
from tricore_hf.decoding_tricore import flatten, unflatten
from tricore_hf.devices import has_fast_bf16
from tricore_hf.inputs_tricore import CACHE_NAME
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.train.model_recipe import BUILT_IN_ARCHITECTURES
from tricore_hf.train.models import blocks_of
from tricore_hf.train.optimizer import build_optimizer, clip_gradients, set_learning_rate
from tricore_hf.train.pieces import State, backward_in_pieces
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sharding import placed_like, sharded
from tricore_hf.train.sources.base import Batch, shifted

# Tokens × width × layers, above which the GPU is busy anyway and a graph's private memory pool only costs.
_LARGEST_GRAPHED_STEP = 2**27
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _uses_cuda_graph(recipe: Recipe, accelerator: Accelerator, tokens: int, is_regular: bool) -> bool:
    possible = (
        accelerator.device.type == "cuda"
        and accelerator.distributed_type == "NO"
        and recipe.mixed_precision != "fp16"
        and not recipe.gradient_checkpointing
        and is_regular
        and recipe.carry_windows == 1
    )
    if recipe.cuda_graph and not possible:
        raise ValueError(
            "cuda_graph needs one process on a GPU, without fp16 or gradient checkpointing, and rows of one length "
            "that are read whole from an empty state."
        )
    small = tokens * recipe.model.hidden_size * recipe.model.num_hidden_layers <= _LARGEST_GRAPHED_STEP
    return possible and small if recipe.cuda_graph is None else recipe.cuda_graph


def _cross_entropy(logits: Tensor, targets: Tensor, count: Tensor | None) -> Tensor:
    reduction = "mean" if count is None else "sum"
    loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction=reduction)
    return loss if count is None else loss / count


class Stepper:
    """Prepares a model and its optimizer, and takes steps on batches of `tokens` tokens.

    Attributes:
        carried: The state that this process's rows go on from in the next step, if the recipe carries it.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        recipe: Recipe,
        accelerator: Accelerator,
        tokens: int,
        next_token_weight: float,
        is_regular: bool = True,
    ) -> None:
        self.recipe, self.accelerator, self.next_token_weight = recipe, accelerator, next_token_weight
        if next_token_weight and recipe.piece_length:
            raise ValueError("--piece_length is not for this track, which also trains on every next token.")
        self.graphed = _uses_cuda_graph(recipe, accelerator, tokens, is_regular)
        self.carried: State | None = () if recipe.carry_windows > 1 else None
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
        self._is_tricore = model.config.model_type == "tricore"
        # As in TriCore's own loss, only a CPU gains by it: elsewhere shapes must not depend on the data.
        is_built_in = recipe.model.architecture in BUILT_IN_ARCHITECTURES
        self._skips_positions = is_built_in and accelerator.device.type == "cpu" and not next_token_weight
        self._cross_entropy = _cross_entropy
        if recipe.compile and accelerator.device.type == "cuda":  # or the logits are copied to fp32 and read five times
            self._cross_entropy = torch.compile(_cross_entropy, dynamic=False)
            if self._is_tricore:
                model.loss_function = torch.compile(model.loss_function, dynamic=False)
        self._update: Callable[..., Sequence[Tensor]] = self._run
        self._graphed_shape: torch.Size | None = None

    def __call__(self, batch: Batch | list[Batch], learning_rate: float) -> Tensor:
        """Returns this process's loss, without waiting for the device. A list holds the parts of one batch."""
        set_learning_rate(self.optimizer, learning_rate)
        if isinstance(batch, list):
            return self._step(batch)
        self._names = [
            name for name in ("input_ids", "targets", "position_ids", "write_weights", "count") if name in batch
        ]
        if self.graphed and batch["input_ids"].shape != self._graphed_shape:  # a curriculum's rows change length
            self._update, self._graphed_shape = CudaGraphed(self._run), batch["input_ids"].shape
        (loss,) = self._update(*(batch[name] for name in self._names))
        return loss

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.accelerator.unwrap_model(self.model).named_parameters():
            parameter.copy_(placed_like(parameter, weights[name]))

    def _forward(self, part: Batch, state: State | None = None) -> tuple[Tensor, State]:
        """The part's share of this process's loss. Given a state to go on from, it also returns the next."""
        ids, targets, count = part["input_ids"], part["targets"], part.get("count")
        dtype = _DTYPES.get(self.recipe.mixed_precision or "no")
        inputs: dict[str, Any] = {name: part[name] for name in ("position_ids", "write_weights") if name in part}
        if self._is_tricore:  # its own loss holds its write penalty, and needs not all the logits at once
            inputs |= {"shift_labels": targets, "num_items_in_batch": count}
            inputs["logits_to_keep"] = 0 if self.next_token_weight else 1
        elif self._skips_positions and not (kept := (targets != IGNORED_LABEL).any(0)).all():
            inputs["logits_to_keep"], targets = kept.nonzero()[:, 0], targets[:, kept]
        if state:
            inputs[CACHE_NAME] = TriCoreCache(unflatten(state))
        with torch.autocast(ids.device.type, dtype, enabled=dtype is not None):
            output = self.model(ids, **inputs, use_cache=state is not None)
        loss = output.loss if self._is_tricore else self._cross_entropy(output.logits, targets, count)
        if self.next_token_weight:
            loss = loss + self.next_token_weight * self._cross_entropy(output.logits, shifted(ids), None)
        return loss * self._share, () if state is None else flatten(output[CACHE_NAME].states)

    def _backward(self, part: Batch, is_last: bool, state: State | None) -> tuple[Tensor, State]:
        def synchronising(is_last_piece: bool) -> Any:
            return nullcontext() if is_last and is_last_piece else self.accelerator.no_sync(self.model)

        if (length := self.recipe.longest_piece) and part["input_ids"].shape[1] > length:
            return backward_in_pieces(part, length, self._forward, self.scaler.scale, synchronising, state)
        with synchronising(True):
            loss, state = self._forward(part, state)
            self.scaler.scale(loss).backward()
        return loss.detach(), [x.detach() for x in state]

    def _run(self, *tensors: Tensor) -> tuple[Tensor]:
        count = self.recipe.gradient_accumulation_steps
        parts = zip(
            *([y.contiguous() for y in x.chunk(count)] if x.ndim else [x] * count for x in tensors), strict=True
        )
        return (self._step([dict(zip(self._names, part, strict=True)) for part in parts]),)

    def _step(self, parts: list[Batch]) -> Tensor:
        self.optimizer.zero_grad()  # not at the end: a replayed graph writes to the gradients that it left
        # Without a count, every row has as many targets as any other, so the parts' means weigh the same.
        self._share = 1.0 if "count" in parts[0] else 1 / len(parts)
        losses, states = [], []
        for index, part in enumerate(parts):
            state = None if self.carried is None else [x.chunk(len(parts))[index] for x in self.carried]
            loss, after = self._backward(part, index == len(parts) - 1, state)
            losses.append(loss)
            states.append(after)
        if self.carried is not None:
            self.carried = [torch.cat(x) for x in zip(*states, strict=True)]
        self.scaler.unscale_(self.optimizer)
        clip_gradients(self.optimizer, self.recipe.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return torch.stack(losses).sum()
