"""llama.cpp as a baseline. Its own benchmark programs time it, which leaves out loading and warming up."""

import json
import re
import shutil
import subprocess
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import median

import torch

from evaluation.benchmark.contenders import Calls
from evaluation.benchmark.gguf_files import write_gguf
from evaluation.benchmark.models import SMALL, Precision, Size, scratch
from evaluation.benchmark.processes import output_of
from evaluation.timing import SelfTimed

PROGRAMS = ("llama-bench", "llama-batched-bench", "llama-quantize", "llama-perplexity")
# The like of each precision, and a more exact format, which is the faster one in some builds.
_FORMATS = {"fp32": ["F32"], "bf16": ["BF16", "F32"], "int8": ["Q8_0", "F32"], "int4": ["Q4_0", "Q8_0"]}


def is_installed() -> bool:
    return all(map(shutil.which, PROGRAMS))


@cache
def _file(architecture: str, size: Size, form: str) -> Path:
    path = scratch() / "model.gguf"
    if form == "F32":
        write_gguf(architecture, size, path)
    else:
        output_of("llama-quantize", _file(architecture, size, "F32"), path, form)
    return path


@cache
def features() -> list[str]:
    """What it was built with, such as AVX2. The benchmarks do not say. This program does, and then lacks a text."""
    command = ["llama-perplexity", "-m", str(_file("llama", SMALL, "F32"))]
    printed = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr
    return re.findall(r"(\w+) = 1 \|", printed.partition("CPU :")[2].partition("\n")[0])


def _bench(prompt: int, steps: int, repeats: int, *options: object) -> float:
    printed = output_of("llama-bench", *options, "-p", prompt, "-n", steps, "-r", repeats, "-o", "jsonl")
    return median(json.loads(printed)["samples_ns"]) / 1e9 / (steps or 1)


def _batched_bench(rows: int, steps: int, repeats: int, *options: object) -> float:
    lengths = ("-c", rows * (1 + steps), "-npp", 1, "-ntg", steps, "-npl", ",".join([str(rows)] * repeats))
    printed = output_of("llama-batched-bench", *options, *lengths, "--output-format", "jsonl")
    return median(json.loads(x)["t_tg"] for x in printed.splitlines() if x.startswith("{")) / steps


def _forms(size: Size, precision: Precision, program: partial[float]) -> Calls:
    """One call for each file and set of flags that may be the fastest."""
    architectures, threads = [("mamba2", "")], {torch.get_num_threads()}
    if not size.is_large:
        architectures, threads = [*architectures, ("llama", " -fa 0"), ("llama", " -fa 1")], threads | {1}
    calls: Calls = {}
    for (name, attention), form, count in product(architectures, _FORMATS[precision], threads):
        flags = f"-t {count}{attention}"
        run = partial(program, "-m", _file(name, size, form), "--device", "none", *flags.split())
        calls[f"llama.cpp, {name} {form}, {flags}"] = SelfTimed(run)
    return calls


def decode(size: Size, precision: Precision, rows: int) -> Calls:
    """The time of one token in every row. Both programs feed tokens without sampling."""
    lengths = (max(4, size.steps // rows), 1) if size.is_large else (32, 3)
    return _forms(
        size, precision, partial(_bench, 0, *lengths) if rows == 1 else partial(_batched_bench, rows, *lengths)
    )


def prefill(size: Size, precision: Precision, length: int) -> Calls:
    return _forms(size, precision, partial(_bench, length, 0, 1))
