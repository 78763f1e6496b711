"""What is measured on each kind of device, and the targets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from evaluation.benchmark import contenders
from evaluation.benchmark.contenders import Calls, Shape

# (our contender, the peer): the least that the peer's time over ours should be.
Targets = dict[tuple[str, str], float]
OURS, COMPILED, NO_HOPS = "tricore", "tricore, compiled", "tricore, max_loops=0"


@dataclass(frozen=True)
class Case:
    interface: str
    shape: str
    build: Callable[[torch.device], Calls]
    targets: Targets = field(default_factory=dict)
    memory_target: float | None = None  # the most that our peak may be, over the peer's
    tokens_per_call: int = 1  # above 1, times are reported per token
    is_command: bool = False  # a whole process: run few times, and its memory is not seen

    @property
    def name(self) -> str:
        return f"{self.interface}: {self.shape}"


def _step(shape: Shape, *peers: str, targets: Targets | None = None) -> Case:
    return Case("training step", str(shape), partial(contenders.training_step, shape, [OURS, *peers]), targets or {})


def _prefill(shape: Shape, *peers: str, targets: Targets | None = None) -> Case:
    return Case("prefill", str(shape), partial(contenders.prefill, shape, [OURS, *peers]), targets or {})


def _generate(batch: int, context: int, targets: Targets) -> Case:
    build = partial(contenders.generate, batch, context)
    return Case(
        "generate", f"batch {batch}, context {context:,}", build, targets, tokens_per_call=contenders.NEW_TOKENS
    )


def _stream(batch: int, targets: Targets) -> Case:
    return Case("TriCoreStream", f"one token, batch {batch}, D=128", partial(contenders.stream_token, batch), targets)


def _large_step(context: int, target: float, target_without_hops: float | None = None) -> Case:
    shape = Shape(65536 // context, context, width=768, layers=4, heads=12)
    names = [COMPILED, "tricore, max_loops=0, compiled", "gpt2", "gpt2, compiled"]
    targets = {(names[0], "gpt2"): target} | ({(names[1], "gpt2"): target_without_hops} if target_without_hops else {})
    return Case(
        "training step",
        f"{shape}, bf16",
        partial(contenders.training_step, shape, names, precision="bf16"),
        targets,
        memory_target=1.5,
    )


def _memory(batch: int, length: int) -> Case:
    targets = {(NO_HOPS, "gated delta rule"): 1.0, (OURS, "gated delta rule"): 1 / 1.5}
    shape = f"{batch} × {length:,}, H=12, d=64, bf16"
    return Case("memory operator", shape, partial(contenders.memory_operator, batch, length), targets)


_GPT2 = ("gpt2", "gpt2, compiled")
_COMMANDS = [
    Case("tricore train", "mutation track, start to finish", contenders.train_command, is_command=True),
    Case("start-up", "tricore generate, one token", contenders.start_up, is_command=True),
]
LINEAR_GROWTH = [Shape(1, length) for length in (2048, 8192, 32768, 131072)]

CASES = {
    "cpu": [
        Case("training step", "mutation track", contenders.mutation_step, {(OURS, "reference"): 6}),
        _step(Shape(4, 1024), "reference", *_GPT2, "mamba2", targets={(OURS, "reference"): 25, (OURS, "gpt2"): 1}),
        _step(Shape(1, 33), "reference", *_GPT2, "mamba2"),
        _step(Shape(3, 777, width=96, layers=2), "reference", *_GPT2, "mamba2"),
        _step(Shape(256, 64, width=256), "reference", *_GPT2, "mamba2"),
        _step(LINEAR_GROWTH[0]),
        _step(LINEAR_GROWTH[1], *_GPT2, "mamba2", targets={(OURS, "gpt2"): 2}),
        *map(_step, LINEAR_GROWTH[2:]),
        _prefill(Shape(1, 8192), "reference", "gpt2", "mamba2", targets={(OURS, "reference"): 25}),
        _prefill(Shape(1, 101), "reference", "gpt2", "mamba2"),
        _prefill(Shape(64, 500, width=192, layers=2), "reference", "gpt2"),
        _stream(1, {(COMPILED, "reference"): 4}),
        _stream(64, {}),
        *(_generate(1, context, {(OURS, "gpt2"): 1}) for context in (128, 1000, 8192, 131072)),
        _generate(64, 128, {(OURS, "gpt2"): 1}),
        *_COMMANDS,
    ],
    "cuda": [
        Case("training step", "mutation track", contenders.mutation_step, {(OURS, "reference"): 100}),
        _step(Shape(3, 777, width=192, layers=2), "gpt2"),
        _large_step(2048, 0.45),
        _large_step(8192, 0.7),
        _large_step(32768, 1.7, target_without_hops=2),
        _memory(16, 2048),
        _memory(1, 32768),
        _prefill(Shape(1, 101), "reference", "gpt2"),
        _prefill(Shape(1, 65536), "gpt2"),
        _stream(1, {(COMPILED, "reference"): 10}),
        _stream(256, {}),
        _generate(1, 128, {}),
        _generate(64, 8192, {}),
        *_COMMANDS,
    ],
}
