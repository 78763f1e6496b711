"""Times tokenising against the library's own `encode_batch`, and a resume on a large corpus.

python -m evaluation.reading CORPUS
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from jsonargparse import auto_cli

from tricore_hf.data.corpus.documents import Corpus
from tricore_hf.data.corpus.tokens import read_corpus
from tricore_hf.data.corpus.vocabulary import learn_tokenizer
from tricore_hf.data.tokenizers import text_tokenizer

_ROW_LENGTH, _PIECE_LENGTH, _BATCH_LENGTH = 100, 2**16, 2**23  # characters
_STEP_RATE = re.compile(rb"\d(step/s|s/step)")  # which the progress bar shows after its first step


def _start_of(corpus: str, length: int) -> str:
    pieces = []
    for piece in chain.from_iterable(Corpus(corpus).documents()):
        pieces.append(piece)
        if (length := length - len(piece)) <= 0:
            break
    return "".join(pieces)


def _cut(text: str, length: int) -> list[str]:
    return [text[start : start + length] for start in range(0, len(text), length)]


def _layouts(text: str, folder: Path) -> Iterator[tuple[str, Path, list[str]]]:
    """Each layout's name, its file, and the same text as suits the library: in memory, and cut for all cores."""
    (path := folder / "whole.txt").write_text(text, encoding="utf-8")
    yield "One file", path, _cut(text, _PIECE_LENGTH)
    rows = _cut(text, _ROW_LENGTH)
    (path := folder / "rows.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in rows))
    yield f"Rows of {_ROW_LENGTH} characters", path, rows


def _time_tokenising(corpus: str, name: str | None, megabytes: int, repeats: int, folder: Path) -> None:
    tokenizer = text_tokenizer(name) if name else learn_tokenizer(Corpus(corpus), 8192)
    text = _start_of(corpus, megabytes * 10**6)
    size = len(text.encode()) / 1e6
    for layout, path, texts in _layouts(text, folder):
        per_batch, library, ours = _BATCH_LENGTH // len(texts[0]), [], []
        for _ in range(repeats):
            started = time.perf_counter()
            for start in range(0, len(texts), per_batch):
                tokenizer.backend_tokenizer.encode_batch(texts[start : start + per_batch], add_special_tokens=False)
            library.append(time.perf_counter() - started)
            os.environ["TRICORE_CACHE"] = tempfile.mkdtemp(dir=folder)
            started = time.perf_counter()
            read_corpus(Corpus(str(path)), tokenizer)
            ours.append(time.perf_counter() - started)
        speeds = (
            f"{size / min(ours):.1f} MB/s from the file into the cache, encode_batch {size / min(library):.1f} MB/s"
        )
        print(f"{layout}: {speeds} ({min(library) / min(ours):.0%})", flush=True)


def _seconds_to_first_step(*options: str) -> float:
    """Of a new process, which is then stopped as by Ctrl-C."""
    started, printed = time.perf_counter(), b""
    command = [sys.executable, "-m", "tricore_hf", "train", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0) as process:
        while not _STEP_RATE.search(printed):
            if not (process.stdout and (more := process.stdout.read(4096))):
                raise RuntimeError(printed.decode())
            printed += more
        seconds = time.perf_counter() - started
        process.send_signal(signal.SIGINT)
        process.communicate()
    return seconds


def main(corpus: str, tokenizer: str | None = None, megabytes: int = 40, repeats: int = 3) -> None:
    """Print the best speeds of tokenising, and how long a run on the whole corpus takes to start and to resume.

    Args:
        corpus: A file or a folder of text.
        tokenizer: The tokenizer to time. By default a BPE of 8,192 ids, learned from the corpus.
        megabytes: How much of the corpus to tokenise.
        repeats: How often to tokenise it.
    """
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRICORE_CACHE"] = f"{folder}/cache"
        print(f"{os.cpu_count()} cores", flush=True)
        _time_tokenising(corpus, tokenizer, megabytes, repeats, Path(folder))
        run = ["--text", corpus, "--output_dir", f"{folder}/run"]
        first, resumed = _seconds_to_first_step(*run), _seconds_to_first_step(*run, "--resume")
        print(f"To the end of the first step, on bytes: {first:.1f} s at first, and {resumed:.1f} s with --resume")


if __name__ == "__main__":
    auto_cli(main)
