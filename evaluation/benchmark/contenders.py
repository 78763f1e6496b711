"""The calls for training, and for inference in the plain block. Each function returns {contender: call}."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

from evaluation.runner import next_step
from evaluation.study.decode_profile import VOCAB_SIZE, PreallocatedCache, profile_gpt2, profile_tricore
from evaluation.timing import Call
from tricore_hf import TriCoreForCausalLM, TriCoreStream
from tricore_hf.backends_tricore import operators_for
from tricore_hf.inputs_tricore import CACHE_NAME
from tricore_hf.ops_tricore import unit
from tricore_hf.reference import import_reference
from tricore_hf.train.hardware import start_accelerator
from tricore_hf.train.loop import Training
from tricore_hf.train.models import build_config
from tricore_hf.train.presets import load_recipe
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.step import Stepper

Calls = dict[str, Call]
NEW_TOKENS = 32


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    width: int = 128
    layers: int = 1
    heads: int = 4

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    def __str__(self) -> str:
        return f"{self.batch} × {self.length:,}, D={self.width}" + f", {self.layers} layers" * (self.layers > 1)


class Reference(nn.Module):
    """bedrock-tricore as it ships, behind the call that the training step makes."""

    config = SimpleNamespace(model_type="reference")

    def __init__(self, vocab_size: int, width: int, layers: int = 1, **settings: Any) -> None:
        tricore = import_reference()
        super().__init__()
        self.lm = tricore.TriCoreLM(vocab_size, width, layers, d_fast=width // 4, **settings)

    def forward(self, ids: Tensor, **_: Any) -> SimpleNamespace:
        return SimpleNamespace(logits=self.lm(ids)[0])


def _recipe_and_model(name: str, shape: Shape) -> tuple[Recipe, nn.Module]:
    """A contender's name is an architecture, then any of `compiled`, `max_loops=0` and `text block`."""
    architecture, *options = name.split(", ")
    recipe = Recipe.for_track("source_code", architecture.replace("reference", "tricore"))  # the plain block, and AdamW
    if "text block" in options:
        recipe = replace(recipe, model=load_recipe("text_pretrain").model)
    layers = shape.layers * (2 if architecture == "mamba2" else 1)  # its layer has half the parameters of the others'
    model = {"hidden_size": shape.width, "num_hidden_layers": layers, "num_heads": shape.heads}
    hops = {"max_loops": 0} if "max_loops=0" in options else {}
    recipe = recipe.changed(model | hops, compile="compiled" in options)
    if architecture == "reference":
        return recipe.changed(cuda_graph=False), Reference(VOCAB_SIZE, shape.width, shape.layers)
    return recipe, AutoModelForCausalLM.from_config(build_config(recipe.model, shape.length, vocab_size=VOCAB_SIZE))


def training_step(shape: Shape, names: Sequence[str], device: torch.device, precision: str = "no") -> Calls:
    ids, targets = torch.randint(VOCAB_SIZE, (2, shape.batch, shape.length), device=device)
    calls: Calls = {}
    for name in names:
        recipe, model = _recipe_and_model(name, shape)
        accelerator = start_accelerator(recipe, device.type, (), None)
        stepper = Stepper(model, recipe.changed(mixed_precision=precision), accelerator, ids.numel(), 0.0)
        calls[name] = partial(stepper, {"input_ids": ids, "targets": targets}, 1e-4)
    return calls


def mutation_step(device: torch.device) -> Calls:
    """Each on fresh batches of the track, whose making is timed with the step."""
    ours, gpt2 = (Training(Recipe.for_track("mutation", name).changed(steps=10**6)) for name in ("tricore", "gpt2"))
    reference = Reference(64, 64, separator_token=59, syntax_tokens=(0,), reset_trace_tokens=(0,))
    stepper = Stepper(reference, ours.recipe.changed(cuda_graph=False), ours.accelerator, 0, next_token_weight=0.0)
    batch = ours.source.batch(0, slice(None), device)
    return {"tricore": next_step(ours), "reference": partial(stepper, batch, 1e-4), "gpt2": next_step(gpt2)}


def text_recipe_step(device: torch.device) -> Calls:
    """The two shipped recipes on random letters, each in the precision that `tricore train` chooses here."""
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "letters.txt")).write_bytes(bytes(torch.randint(97, 123, (2**18,)).tolist()))
        both = [Training(load_recipe(name, text=str(text))) for name in ("text_cpu", "text_cpu_gpt2")]
    return {x.recipe.model.architecture + ", bf16" * (x.recipe.mixed_precision == "bf16"): next_step(x) for x in both}


def prefill(shape: Shape, names: Sequence[str], device: torch.device) -> Calls:
    """One forward call that returns every position's logits and the state."""
    ids = torch.randint(VOCAB_SIZE, (shape.batch, shape.length), device=device)
    models = {name: _recipe_and_model(name, shape)[1].to(device).eval() for name in names}
    return {name: torch.no_grad()(partial(model, ids, use_cache=True)) for name, model in models.items()}


def stream_token(batch: int, device: torch.device) -> Calls:
    model, reference = profile_tricore(device), Reference(VOCAB_SIZE, 128).lm.to(device).eval()
    token = torch.randint(VOCAB_SIZE, (batch, 1), device=device)
    compiled, uncompiled = TriCoreStream(model, compile=True), TriCoreStream(model)
    state = reference.init_state(batch, device)
    return {
        "tricore, compiled": partial(compiled.feed, token),
        "tricore, not compiled": partial(uncompiled.feed, token),
        "reference": torch.no_grad()(partial(reference.forward_step, token[:, 0], state)),
    }


@torch.no_grad()
def generate_from_caches(model: TriCoreForCausalLM, gpt2: Any, batch: int, context: int, steps: int) -> Calls:
    """Greedy `generate` of `steps` tokens, from a cache that holds the context."""
    ids = torch.randint(model.config.vocab_size, (batch, context + 1), device=model.device)
    stream = TriCoreStream(model)
    stream.feed(ids[:, :-1])
    keys_and_values = PreallocatedCache(gpt2.config, batch, context, steps, model.device)
    keys_and_values.buffer = keys_and_values.buffer.to(gpt2.dtype)
    return {
        "tricore": lambda: model.generate(ids, max_new_tokens=steps, **{CACHE_NAME: stream.cache.detach()}),
        "gpt2": lambda: gpt2.generate(ids, max_new_tokens=steps, **keys_and_values.rewound()),
    }


def generate(batch: int, context: int, device: torch.device) -> Calls:
    model, gpt2 = profile_tricore(device), profile_gpt2(context + NEW_TOKENS + 1, device)
    return generate_from_caches(model, gpt2, batch, context, NEW_TOKENS)


def memory_operator(batch: int, length: int, device: torch.device, heads: int = 12, size: int = 64) -> Calls:
    """Forward and backward in bf16."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    tokens = (batch, length, heads)
    keys, values, queries, grad = (unit(normal(*tokens, size)).bfloat16() for _ in range(4))
    rate, log_decay = normal(*tokens).sigmoid(), functional.logsigmoid(4.5 + normal(heads))
    state = normal(batch, heads, size, size) / size
    events = torch.zeros(batch, length, dtype=torch.uint8, device=device)

    def with_backward(function: Any, *tensors: Tensor) -> Call:
        leaves = [x.detach().requires_grad_() for x in tensors]
        return lambda: torch.autograd.grad(function(*leaves)[0], leaves, grad, allow_unused=True)

    def ours(hops: int) -> Call:
        matrices, weights = 0.02 * normal(hops, heads, size, size), normal(batch, length, hops + 1).softmax(-1)
        memory = operators_for(device).memory
        return with_backward(
            lambda *x: memory(*x, state, events, True), keys, values, queries, rate, log_decay, matrices, weights
        )

    gates = log_decay.expand(tokens).contiguous()
    theirs = with_backward(chunk_gated_delta_rule, queries, keys, values, gates, rate.bfloat16())
    return {"tricore": ours(2), "tricore, max_loops=0": ours(0), "gated delta rule": theirs}
