"""The optimizer and its schedule."""

import math

import torch
from torch import nn

from tricore_hf.train.recipe import Recipe


def build_optimizer(model: nn.Module, recipe: Recipe, graphed: bool) -> torch.optim.Optimizer:
    # Norms, biases and TriCore's decays and rates are exactly the parameters with one axis.
    decayed = [x for x in model.parameters() if recipe.decay_all_weights or x.ndim > 1]
    others = [x for x in model.parameters() if not (recipe.decay_all_weights or x.ndim > 1)]
    groups = [{"params": decayed, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0.0}]
    # A CUDA graph would freeze a plain number.
    rate = torch.tensor(recipe.learning_rate, device="cuda") if graphed else recipe.learning_rate
    return torch.optim.AdamW(groups, lr=rate, betas=(0.9, recipe.beta2), fused=True, capturable=graphed)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def learning_rate(recipe: Recipe, step: int) -> float:
    """A linear warm-up, then a cosine down to 0. Steps count from 0."""
    warmup = int(recipe.warmup_fraction * recipe.steps)
    if step < warmup:
        return recipe.learning_rate * (step + 1) / warmup
    return recipe.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (recipe.steps - warmup))) / 2
