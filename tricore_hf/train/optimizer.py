"""The optimizer."""

from typing import Any

import torch
from torch.optim import Optimizer
from transformers import PreTrainedModel

from tricore_hf.train.models import blocks_of
from tricore_hf.train.muon import Muon
from tricore_hf.train.recipe import Recipe


class _Joined(Optimizer):
    """Optimizers of different parameters as one, so that an fp16 overflow skips the step of all or of none."""

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        for part in parts:
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


def _large_matrices(model: PreTrainedModel) -> list[torch.nn.Parameter]:
    """The blocks' maps between hidden vectors, without the thin ones that give a number for each head."""
    weights = [x for block in blocks_of(model) for x in block.parameters()]
    width = model.get_input_embeddings().embedding_dim
    return [x for x in weights if x.ndim == 2 and min(x.shape) > width // 4]


def build_optimizer(model: PreTrainedModel, recipe: Recipe, graphed: bool, muon_dtype: torch.dtype) -> Optimizer:
    matrices = _large_matrices(model) if recipe.optimizer == "muon" else []
    taken = set(matrices)
    rest = [x for x in model.parameters() if x not in taken]
    # Norms, biases and TriCore's decays and rates are exactly the parameters with one axis.
    decayed = [x for x in rest if recipe.decay_all_weights or x.ndim > 1]
    others = [x for x in rest if not (recipe.decay_all_weights or x.ndim > 1)]
    groups = [{"params": decayed, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0.0}]
    # A CUDA graph would freeze a plain number.
    rate = torch.tensor(recipe.learning_rate, device=model.device) if graphed else recipe.learning_rate
    adamw = torch.optim.AdamW(groups, lr=rate, betas=(0.9, recipe.beta2), fused=True, capturable=graphed)
    return _Joined(adamw, Muon(matrices, rate, recipe.weight_decay, muon_dtype)) if matrices else adamw


def clip_gradients(optimizer: Optimizer, max_norm: float) -> None:
    """As `clip_grad_norm_`, without walking the model, and on a CPU without multiplying every gradient by one."""
    weights = [x for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
    norm = torch.nn.utils.get_total_norm([x.grad for x in weights], foreach=True)
    if not (type(norm) is torch.Tensor and norm.is_cpu and norm < max_norm):  # reading any other would have to wait
        torch.nn.utils.clip_grads_with_norm_(weights, max_norm, norm, foreach=True)


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
