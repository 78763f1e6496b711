"""What is measured on each kind of device."""

from functools import partial

from evaluation.benchmark import commands, contenders
from evaluation.benchmark.contenders import Shape
from evaluation.benchmark.inference_cases import INFERENCE, ON_ANY_DEVICE
from evaluation.benchmark.measuring import Case
from tricore_hf.data.tasks.programs import Mutation
from tricore_hf.train.presets import load_recipe
from tricore_hf.train.recipe import Recipe


def _step(shape: Shape, *peers: str) -> Case:
    return Case(f"training step: {shape}", partial(contenders.training_step, shape, ["tricore", *peers]), shape.tokens)


def _large_step(context: int, names: list[str], block: str = "") -> Case:
    shape = Shape(65536 // context, context, width=768, layers=4, heads=12)
    build = partial(contenders.training_step, shape, names, precision="bf16")
    return Case(f"training step: {shape}, bf16{block}", build, shape.tokens)


def _prefill(shape: Shape, *peers: str) -> Case:
    return Case(f"prefill: {shape}", partial(contenders.prefill, shape, ["tricore", *peers]), shape.tokens)


def _generate(batch: int, context: int) -> Case:
    build = partial(contenders.generate, batch, context)
    return Case(f"generate: batch {batch}, context {context:,}", build, batch, contenders.NEW_TOKENS)


def _stream(batch: int) -> Case:
    return Case(f"TriCoreStream: one token, batch {batch}, D=128", partial(contenders.stream_token, batch), batch)


def _memory(batch: int, length: int) -> Case:
    build = partial(contenders.memory_operator, batch, length)
    return Case(f"memory operator: {batch} × {length:,}, H=12, d=64, bf16", build, batch * length)


_GPT2, _CONTEXTS = ("gpt2", "gpt2, compiled"), (2048, 8192, 32768)
_TEXT, _TRACK = load_recipe("text_cpu", text="unread"), Recipe.for_track("mutation")
_TRACK_TOKENS = _TRACK.batch_size * Mutation().sample_length
_MUTATION = Case("training step: mutation track", contenders.mutation_step, _TRACK_TOKENS)
_COMMANDS = [
    Case("tricore train: mutation track, start to finish", commands.train, _TRACK.steps * _TRACK_TOKENS, runs="few"),
    Case("start-up: tricore generate, one token", commands.start_up, runs="few"),
]
LINEAR_GROWTH = [Shape(1, length) for length in (*_CONTEXTS, 131072)]
_SMALL = (Shape(4, 1024), Shape(1, 33), Shape(3, 777, width=96, layers=2), Shape(256, 64, width=256))

CASES = {
    "cpu": [
        Case(
            "training step: text_cpu against text_cpu_gpt2",
            contenders.text_recipe_step,
            _TEXT.batch_size * _TEXT.context,
        ),
        _MUTATION,
        *(_step(shape, "reference", *_GPT2, "mamba2") for shape in _SMALL),
        _step(LINEAR_GROWTH[0]),
        _step(LINEAR_GROWTH[1], *_GPT2, "mamba2"),
        *map(_step, LINEAR_GROWTH[2:]),
        *(_prefill(Shape(1, length), "reference", "gpt2", "mamba2") for length in (8192, 101)),
        _prefill(Shape(64, 500, width=192, layers=2), "reference", "gpt2"),
        *_COMMANDS,
        *INFERENCE,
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
        *ON_ANY_DEVICE,
        *_COMMANDS,
    ],
}
