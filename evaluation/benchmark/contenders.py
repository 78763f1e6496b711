"""Builds the calls that are timed. Each function returns {contender: call} for one interface at one shape."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

from evaluation.study.decode_profile import VOCAB_SIZE, PreallocatedCache, profile_gpt2, profile_tricore
from evaluation.timing import Call
from tricore_hf import TriCoreForCausalLM, TriCoreStream, export_onnx
from tricore_hf.backends_tricore import operators_for
from tricore_hf.data.tokenizers import byte_tokenizer
from tricore_hf.inputs_tricore import CACHE_NAME
from tricore_hf.ops_tricore import unit
from tricore_hf.train.loop import Training
from tricore_hf.train.models import build_config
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

    def __str__(self) -> str:
        return f"{self.batch} × {self.length:,}, D={self.width}" + f", {self.layers} layers" * (self.layers > 1)


class Reference(nn.Module):
    """bedrock-tricore as it ships, behind the call that the training step makes."""

    config = SimpleNamespace(model_type="reference")

    def __init__(self, vocab_size: int, width: int, layers: int = 1, **settings: Any) -> None:
        import tricore

        super().__init__()
        self.lm = tricore.TriCoreLM(vocab_size, width, layers, d_fast=width // 4, **settings)

    def forward(self, ids: Tensor, shift_labels: Tensor | None = None, **_: Any) -> Any:
        logits = self.lm(ids)[0]
        if shift_labels is None:
            return logits
        return SimpleNamespace(loss=functional.cross_entropy(logits.flatten(0, 1), shift_labels.flatten()))


def _recipe_and_model(name: str, shape: Shape) -> tuple[Recipe, nn.Module]:
    """A contender's name is an architecture, then any of `compiled` and `max_loops=0`."""
    architecture, *options = name.split(", ")
    model = {"hidden_size": shape.width, "num_hidden_layers": shape.layers, "num_heads": shape.heads}
    recipe = Recipe(text="random tokens", compile="compiled" in options).changed(model)
    if architecture == "reference":
        return recipe.changed(cuda_graph=False), Reference(VOCAB_SIZE, shape.width, shape.layers)
    recipe = recipe.changed({"architecture": architecture, "max_loops": 0 if "max_loops=0" in options else 2})
    if architecture == "mamba2":  # its layer has half the parameters of the others'
        recipe = recipe.changed({"num_hidden_layers": 2 * shape.layers})
    return recipe, AutoModelForCausalLM.from_config(build_config(recipe.model, shape.length, vocab_size=VOCAB_SIZE))


def _fresh_accelerator(precision: str) -> Accelerator:
    AcceleratorState._reset_state()  # it would remember the last case's precision
    return Accelerator(mixed_precision=precision)


def training_step(shape: Shape, names: Sequence[str], device: torch.device, precision: str = "no") -> Calls:
    accelerator = _fresh_accelerator(precision)
    ids, targets = torch.randint(VOCAB_SIZE, (2, shape.batch, shape.length), device=device)
    calls: Calls = {}
    for name in names:
        recipe, model = _recipe_and_model(name, shape)
        stepper = Stepper(model, recipe, accelerator, ids.numel(), next_token_weight=0.0)
        calls[name] = partial(stepper, {"input_ids": ids, "targets": targets}, 1e-4)
    return calls


def mutation_step(device: torch.device) -> Calls:
    """Each on fresh batches of the track, whose making is timed with the step."""
    accelerator = _fresh_accelerator("no")
    recipes = {name: Recipe.for_track("mutation", name).changed(steps=10**6) for name in ("tricore", "gpt2")}
    ours, gpt2 = (Training(recipe) for recipe in recipes.values())
    reference = Reference(64, 64, separator_token=59, syntax_tokens=(0,), reset_trace_tokens=(0,))
    stepper = Stepper(reference, ours.recipe.changed(cuda_graph=False), accelerator, 0, next_token_weight=0.0)
    batch = ours.source.batch(0, slice(None), device)

    def counting(step: Any) -> Call:
        steps = itertools.count()
        return lambda: step(next(steps))

    return {"tricore": counting(ours.step), "reference": partial(stepper, batch, 1e-4), "gpt2": counting(gpt2.step)}


def prefill(shape: Shape, names: Sequence[str], device: torch.device) -> Calls:
    """One forward call that returns every position's logits and the state."""
    ids = torch.randint(VOCAB_SIZE, (shape.batch, shape.length), device=device)
    models = {name: _recipe_and_model(name, shape)[1].to(device).eval() for name in names}
    return {name: torch.no_grad()(partial(model, ids, use_cache=True)) for name, model in models.items()}


def _onnxruntime_feed(model: TriCoreForCausalLM, token: Tensor) -> Call:
    """The exported step on as many threads as torch has, with its new state fed back."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, f"{folder}/model.onnx")
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    state = {x.name: torch.zeros(len(token), *x.shape[1:]).numpy() for x in session.get_inputs()[1:]}
    inputs = {"input_ids": token.numpy(), **state}
    return lambda: inputs.update(zip(state, session.run(None, inputs)[1:], strict=True))


def stream_token(batch: int, device: torch.device) -> Calls:
    model, reference = profile_tricore(device), Reference(VOCAB_SIZE, 128).lm.to(device).eval()
    token = torch.randint(VOCAB_SIZE, (batch, 1), device=device)
    compiled, uncompiled = TriCoreStream(model, compile=True), TriCoreStream(model, compile=False)
    state = reference.init_state(batch, device)
    return {
        "tricore, compiled": partial(compiled.feed, token),
        "tricore, not compiled": partial(uncompiled.feed, token),
        **({"tricore, onnxruntime": _onnxruntime_feed(model, token)} if device.type == "cpu" else {}),
        "reference": torch.no_grad()(partial(reference.forward_step, token[:, 0], state)),
    }


@torch.no_grad()
def generate(batch: int, context: int, device: torch.device) -> Calls:
    """Greedy `generate` of NEW_TOKENS tokens, from a cache that holds the context."""
    model, gpt2 = profile_tricore(device), profile_gpt2(context + NEW_TOKENS + 1, device)
    ids = torch.randint(VOCAB_SIZE, (batch, context + 1), device=device)
    stream = TriCoreStream(model)
    stream.feed(ids[:, :-1])
    keys_and_values = PreallocatedCache(gpt2.config, batch, context, NEW_TOKENS, device)
    return {
        "tricore": lambda: model.generate(ids, max_new_tokens=NEW_TOKENS, **{CACHE_NAME: stream.cache.detach()}),
        "gpt2": lambda: gpt2.generate(ids, max_new_tokens=NEW_TOKENS, **keys_and_values.rewound()),
    }


def memory_operator(batch: int, length: int, device: torch.device, heads: int = 12, size: int = 64) -> Calls:
    """Forward and backward in bf16."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    tokens = (batch, length, heads)
    keys, values, queries, grad = (unit(normal(*tokens, size)).bfloat16() for _ in range(4))
    rate, log_decay = normal(*tokens).sigmoid(), functional.logsigmoid(4.5 + normal(heads))
    state, events = (
        normal(batch, heads, size, size) / size,
        torch.zeros(batch, length, dtype=torch.uint8, device=device),
    )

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


def _python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def train_command(device: torch.device) -> Calls:
    def train(architecture: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = ["--track=mutation", f"--model.architecture={architecture}", f"--output_dir={folder}"]
            _python("-m", "tricore_hf", "train", *options)

    return {name: partial(train, name) for name in ("tricore", "gpt2")}


def start_up(device: torch.device) -> Calls:
    """`tricore generate` of one token from a checkpoint of each kind."""

    def first_token(model: Any) -> Call:
        folder = tempfile.TemporaryDirectory()  # lives as long as the call does
        model.save_pretrained(folder.name)
        byte_tokenizer().save_pretrained(folder.name)
        return lambda: _python("-m", "tricore_hf", "generate", folder.name, "--prompt=a", "--max_new_tokens=1")

    return {"tricore": first_token(profile_tricore(device)), "gpt2": first_token(profile_gpt2(128, device))}
