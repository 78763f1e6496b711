"""The calls that are whole processes. Each function returns {contender: call}."""

import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from evaluation.benchmark.contenders import Calls
from evaluation.benchmark.inference import WINDOW
from evaluation.benchmark.models import Precision, Size, checkpoint, loaded, save, scratch, tokenizer
from evaluation.benchmark.processes import TRICORE, output_of
from evaluation.study.decode_profile import profile_gpt2, profile_tricore
from evaluation.timing import Call, SelfTimed
from tricore_hf import TriCoreStream
from tricore_hf.data.tokenizers import byte_tokenizer

_LINE = 64  # bytes


def _command(*arguments: object) -> Call:
    """With a token cache of its own, or the second model would find its text encoded by the first."""
    return partial(output_of, *TRICORE, *arguments, TRICORE_CACHE=str(scratch()))


def train(device: torch.device) -> Calls:
    def run(architecture: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = ["--track=mutation", f"--model.architecture={architecture}", f"--output_dir={folder}"]
            output_of(*TRICORE, "train", *options)

    return {name: partial(run, name) for name in ("tricore", "gpt2")}


def start_up(device: torch.device) -> Calls:
    """`tricore generate` of one token from a checkpoint of each kind."""
    models = {"tricore": profile_tricore(device), "gpt2": profile_gpt2(128, device)}
    folders = {name: save(model, byte_tokenizer()) for name, model in models.items()}
    return {name: _command("generate", folder, "--prompt=a", "--max_new_tokens=1") for name, folder in folders.items()}


def checkpoints(size: Size) -> dict[str, str]:
    """A command runs only once, so this first compiles the kernels that it will find on disk."""
    TriCoreStream(loaded("tricore", size, "fp32")).feed(torch.zeros(1, WINDOW, dtype=torch.long))
    return {name: checkpoint(name, size) for name in ("tricore", "gpt2")}


@cache
def _text(tokens: int) -> Path:
    """Lines of random letters."""
    letters = torch.randint(97, 123, (tokens,))
    letters[_LINE - 1 :: _LINE] = ord("\n")
    (path := scratch() / "letters.txt").write_bytes(bytes(letters.tolist()))
    return path


def generate(size: Size, precision: Precision, tokens: int, device: torch.device) -> Calls:
    """It samples, because random weights would repeat one token, and the printer would never reach a word's end."""
    options = ("--prompt=Once upon a time", f"--max_new_tokens={tokens}", "--temperature=1", "--seed=0")
    ours, theirs = checkpoints(size).values()
    quantize = () if precision == "fp32" else (f"--quantize={precision}",)
    calls = {"tricore": _command("generate", ours, *options, *quantize), "gpt2": _command("generate", theirs, *options)}
    if quantize:  # GPT-2 cannot be quantised here, so it also gets the fewest bits that it can have
        calls["gpt2, bf16"] = _command("generate", save(loaded("gpt2", size, "bf16"), tokenizer(size)), *options)
    return calls


def score(size: Size, tokens: int, device: torch.device) -> Calls:
    return {"tricore": _command("score", checkpoints(size)["tricore"], _text(tokens))}


def evaluate(size: Size, tokens: int, device: torch.device) -> Calls:
    options = (f"--text={_text(tokens)}", f"--context={WINDOW}")
    return {name: _command("evaluate", folder, *options) for name, folder in checkpoints(size).items()}


def first_step(size: Size, device: torch.device) -> Calls:
    """Two processes that share a folder for Numba's cache, which the first finds empty."""
    command = (sys.executable, "-m", "evaluation.benchmark.first_step", checkpoint("tricore", size))
    run = partial(output_of, *command, NUMBA_CACHE_DIR=str(scratch()))
    return dict.fromkeys(("tricore, empty cache", "tricore, second process"), SelfTimed(lambda: float(run())))
