"""The cases of inference, with models in the recipes' shapes."""

from dataclasses import replace
from functools import partial

from evaluation.benchmark import commands, inference, server
from evaluation.benchmark.inference import WINDOW
from evaluation.benchmark.measuring import Case
from evaluation.benchmark.models import BOOKS, LARGE, MEDIUM, ODD, READER, SMALL, Precision, Size

CONTEXT, LONG_CONTEXT, LONG_ROW, REQUEST = 128, 32768, 8192, 256
_Brief, _Once = partial(Case, runs="brief"), partial(Case, runs="once")


def _name(interface: str, size: Size, precision: Precision = "fp32", rows: int = 1) -> str:
    return f"{interface}: {size.label}" + f", {precision}" * (precision != "fp32") + f", {rows} rows" * (rows > 1)


def _generate(size: Size, precision: Precision = "fp32", rows: int = 1) -> Case:
    steps = size.steps if rows < 16 else 32
    build = partial(inference.generate, size, precision, rows, CONTEXT, steps)
    return _Brief(_name("generate", size, precision, rows), build, rows, steps)


def _generate_late(size: Size, steps: int = 32) -> Case:
    build = partial(inference.generate, replace(size, positions=LONG_CONTEXT + steps), "fp32", 1, LONG_CONTEXT, steps)
    return _Brief(f"{_name('generate', size)}, context {LONG_CONTEXT:,}", build, 1, steps)


def _stream_generate(size: Size) -> Case:
    return _Brief(_name("stream.generate", size), partial(inference.stream_generate, size, CONTEXT), 1, size.steps)


def _pipeline(size: Size) -> Case:
    return _Brief(_name("pipeline", size), partial(inference.pipeline, size), 1, size.steps)


def _stream(size: Size, precision: Precision = "fp32", rows: int = 1) -> Case:
    build = partial(inference.stream, size, precision, rows)
    return _Brief(_name("stream.feed", size, precision, rows), build, rows, needs_llama_cpp=True)


def _prefill(size: Size) -> Case:
    name = f"{_name('prefill', size)}, {WINDOW} tokens"
    return _Brief(name, partial(inference.prefill, size), WINDOW, needs_llama_cpp=True)


def _long_row(job: str, size: Size, precision: Precision) -> Case:
    build = partial(inference.long_row, size, precision, LONG_ROW, job == "scoring")
    return _Brief(_name(job, size, precision), build, LONG_ROW)


def _onnx(size: Size, precision: Precision = "fp32") -> Case:
    build = partial(inference.onnx_step, size, precision)
    return _Brief(_name("onnxruntime", size, precision), build, 1, needs_llama_cpp=True)


def _generate_command(size: Size, tokens: int, precision: Precision = "fp32") -> Case:
    build = partial(commands.generate, size, precision, tokens)
    return _Once(f"{_name('tricore generate', size, precision)}, {tokens:,} tokens", build, tokens)


def _other_commands(size: Size, tokens: int = 2**18) -> list[Case]:
    return [
        _Once(f"{_name('tricore score', size)}, {tokens:,} tokens", partial(commands.score, size, tokens), tokens),
        _Once(
            f"{_name('tricore evaluate', size)}, {tokens:,} tokens", partial(commands.evaluate, size, tokens), tokens
        ),
        _Once(f"{_name('tricore serve', size)}, a request", partial(server.serve, size, REQUEST), REQUEST),
    ]


ON_ANY_DEVICE = [*map(_generate, (SMALL, MEDIUM, BOOKS, READER, LARGE)), _generate(LARGE, "bf16")]
INFERENCE = [
    *ON_ANY_DEVICE,
    _generate(ODD, rows=3),
    _generate(SMALL, rows=64),
    _generate_late(SMALL),
    _stream_generate(SMALL),
    *map(_pipeline, (SMALL, BOOKS)),
    *map(_stream, (SMALL, BOOKS)),
    _stream(BOOKS, "int8"),
    _stream(SMALL, rows=7),
    _stream(LARGE),
    _stream(LARGE, "bf16"),
    _stream(LARGE, "int8"),
    _stream(LARGE, "int4"),
    _stream(LARGE, "int8", rows=16),
    _prefill(LARGE),
    _long_row("reading", READER, "fp32"),
    _long_row("reading", READER, "bf16"),
    _long_row("scoring", SMALL, "fp32"),
    _long_row("scoring", SMALL, "bf16"),
    _onnx(SMALL),
    _onnx(LARGE),
    _onnx(LARGE, "int8"),
    _Once(_name("onnx export", LARGE), partial(inference.onnx_export, LARGE)),
    _generate_command(SMALL, 1000),
    _generate_command(LARGE, 100, "int8"),
    *_other_commands(SMALL),
    *(_Once(_name("first fast step", x), partial(commands.first_step, x)) for x in (SMALL, LARGE)),
]
