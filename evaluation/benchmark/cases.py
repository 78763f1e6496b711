"""What is measured on each kind of device, and how."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from evaluation.benchmark import contenders
from evaluation.benchmark.contenders import Calls, Shape
from evaluation.records import Row, provenance
from evaluation.timing import peak_bytes, time_together
from tricore_hf.backends_tricore import backend_name
from tricore_hf.cuda_graph import CudaGraphed


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[torch.device], Calls]
    tokens_per_call: int = 1  # above 1, times are reported per token
    is_command: bool = False  # a whole process: run few times, and its memory is not seen


def measure(case: Case, device: torch.device, budget: float) -> list[Row]:
    """One row for each contender, all from this process."""
    torch.compiler.reset()  # or later cases would find the compiler's limit on recompiling reached
    gc.collect()
    torch.manual_seed(0)
    calls = case.build(device)
    if case.is_command:
        timings = time_together(calls, device, budget=0, warm_up=0, rounds=3 if device.type == "cpu" else 1)
    else:
        timings = time_together(calls, device, budget, warm_up=CudaGraphed.WARM_UP_CALLS + 1)
    return [
        {
            "case": case.name,
            "contender": name,
            **{key: value / (1 if key == "first_call" else case.tokens_per_call) for key, value in seconds.items()},
            "peak_bytes": None if case.is_command else peak_bytes(calls[name], device),
            "backend": backend_name(device),
            **provenance(device, "bedrock-tricore", "fla-core"),
        }
        for name, seconds in timings.items()
    ]


def _step(shape: Shape, *peers: str) -> Case:
    return Case(f"training step: {shape}", partial(contenders.training_step, shape, ["tricore", *peers]))


def _large_step(context: int, names: list[str], block: str = "") -> Case:
    shape = Shape(65536 // context, context, width=768, layers=4, heads=12)
    build = partial(contenders.training_step, shape, names, precision="bf16")
    return Case(f"training step: {shape}, bf16{block}", build)


def _prefill(shape: Shape, *peers: str) -> Case:
    return Case(f"prefill: {shape}", partial(contenders.prefill, shape, ["tricore", *peers]))


def _generate(batch: int, context: int) -> Case:
    build = partial(contenders.generate, batch, context)
    return Case(f"generate: batch {batch}, context {context:,}", build, contenders.NEW_TOKENS)


def _stream(batch: int) -> Case:
    return Case(f"TriCoreStream: one token, batch {batch}, D=128", partial(contenders.stream_token, batch))


def _memory(batch: int, length: int) -> Case:
    build = partial(contenders.memory_operator, batch, length)
    return Case(f"memory operator: {batch} × {length:,}, H=12, d=64, bf16", build)


_GPT2, _CONTEXTS = ("gpt2", "gpt2, compiled"), (2048, 8192, 32768)
_MUTATION = Case("training step: mutation track", contenders.mutation_step)
_COMMANDS = [
    Case("tricore train: mutation track, start to finish", contenders.train_command, is_command=True),
    Case("start-up: tricore generate, one token", contenders.start_up, is_command=True),
]
LINEAR_GROWTH = [Shape(1, length) for length in (*_CONTEXTS, 131072)]
_SMALL = (Shape(4, 1024), Shape(1, 33), Shape(3, 777, width=96, layers=2), Shape(256, 64, width=256))

CASES = {
    "cpu": [
        Case("training step: text_cpu against text_cpu_gpt2", contenders.text_recipe_step),
        _MUTATION,
        *(_step(shape, "reference", *_GPT2, "mamba2") for shape in _SMALL),
        _step(LINEAR_GROWTH[0]),
        _step(LINEAR_GROWTH[1], *_GPT2, "mamba2"),
        *map(_step, LINEAR_GROWTH[2:]),
        *(_prefill(Shape(1, length), "reference", "gpt2", "mamba2") for length in (8192, 101)),
        _prefill(Shape(64, 500, width=192, layers=2), "reference", "gpt2"),
        *map(_stream, (1, 64)),
        *(_generate(1, context) for context in (128, 1000, 8192, 131072)),
        _generate(64, 128),
        *_COMMANDS,
    ],
    "cuda": [
        *(_large_step(x, ["tricore, text block, compiled", "gpt2, compiled"], ", text block") for x in _CONTEXTS),
        *(_large_step(x, ["tricore, compiled", "tricore, max_loops=0, compiled", *_GPT2]) for x in _CONTEXTS),
        _MUTATION,
        _step(Shape(3, 777, width=192, layers=2), "gpt2"),
        _memory(16, 2048),
        _memory(1, 32768),
        _prefill(Shape(1, 101), "reference", "gpt2"),
        _prefill(Shape(1, 65536), "gpt2"),
        *map(_stream, (1, 256)),
        _generate(1, 128),
        _generate(64, 8192),
        *_COMMANDS,
    ],
}
