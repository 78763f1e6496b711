"""Score each line of a log or any other text."""

import json
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal

from tricore_hf.commands.parser import Parser
from tricore_hf.commands.states import StateFiles
from tricore_hf.commands.terminal import printable
from tricore_hf.train.interrupts import Interrupted, deferred_signals

if TYPE_CHECKING:
    from tricore_hf.line_scores import LineScore

SAVE_EVERY = 10.0  # seconds
_RECORD_START = b'{"line": '


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_function_arguments(run, as_positional=True, skip={"file"})
    about = "The text, which may be compressed. By default standard input."
    file = parser.add_argument("file", nargs="?", metavar="[file]", help=about)
    file.nargs = None  # it stays optional, and argparse no longer gives it up at an option that follows the model
    run(**parser.parse_args(arguments))


def run(
    checkpoint: str,
    file: str | None = None,
    *,
    output: str | None = None,
    top: int | None = None,
    load_state: str | None = None,
    save_state: str | None = None,
    text_encoding: str | None = None,
    overwrite: bool = False,
    quantize: Literal["int8", "int4"] | None = None,
    device: str | None = None,
) -> None:
    """Write one JSON object for each line of a text, with the bits per byte that the model needs for it.

    Args:
        checkpoint: A run, any TriCore folder, a shipped checkpoint or a Hub repository.
        output: The file for the JSON lines, or - to print them. By default they are printed, unless `top` is given.
        top: At the end, print this many of the most unexpected lines, with their unexpected parts marked.
        load_state: Go on from this saved state.
        save_state: Keep the state in this file: every ten seconds, at the end and when stopped. If it is also
            `load_state`, it need not exist yet, and earlier scores in `output` are added to.
        text_encoding: The text's encoding, such as cp1252 or utf-16. By default UTF-8.
        overwrite: Whether to replace an `output` that is not this command's own earlier one.
        quantize: Round the large matrices to this many bits first.
        device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and otherwise the CPU.
    """
    source = None if file in (None, "-") else Path(str(file)).expanduser()
    if top is not None and top < 1:
        raise ValueError(f"--top must be at least 1, got {top}.")
    if source is None and sys.stdin.isatty() and file is None:
        raise ValueError("Name a file to score, or pipe text in. To type the lines, name the file -.")
    if source is not None and (source.is_dir() or not source.exists()):
        raise FileNotFoundError(f"{file} is not a file.")
    written = [Path(x).expanduser().resolve() for x in (output, save_state) if x is not None]
    read = [Path(x).expanduser().resolve() for x in (source, None if load_state == save_state else load_state) if x]
    if output is not None and written[0] in (*written[1:], *read):
        raise ValueError(f"--output {output} is also the text or a state. Name another file.")

    from tricore_hf.data.corpus.lines import read_lines
    from tricore_hf.line_scores import LineScorer, MostUnexpected
    from tricore_hf.loading import load_model

    states = StateFiles(load_state, save_state)
    with _output(output, overwrite, states.is_one_file) as open_output:
        model, tokenizer = load_model(checkpoint, device, quantize)
        stream = states.open(model)
        scorer = LineScorer(stream, tokenizer, stream.notes.get("lines", 0) if source is None else 0)
        ranking, damaged = MostUnexpected(top or 1), 0
        saved_lines, saved_at = scorer.lines, time.monotonic()
        with deferred_signals() as signals:
            for parts in read_lines(source, text_encoding):
                lines = scorer.score(parts)
                damaged += sum(x.is_damaged for x in lines)
                if lines and (output is not None or top is None):
                    print(*(json.dumps(x.record()) for x in lines), sep="\n", file=open_output(), flush=True)
                ranking.add(lines if top else ())
                if signals:
                    break
                if states.target and scorer.lines != saved_lines and time.monotonic() - saved_at >= SAVE_EVERY:
                    states.save(scorer.after_last_line())
                    saved_lines, saved_at = scorer.lines, time.monotonic()
            open_output()
            states.save(scorer.after_last_line())
    if top:
        _print_ranking(ranking.ranked())
    if damaged:
        advice = "If the text is not UTF-8, name its encoding with --text_encoding."
        print(f"Lines with bytes that are not text, which were read as U+FFFD: {damaged:,}. {advice}", file=sys.stderr)
    if signals:
        raise Interrupted(f"Stopped after line {scorer.lines:,}.", signals[0])


@contextmanager
def _output(name: str | None, overwrite: bool, appends: bool) -> Iterator[Callable[[], IO[str]]]:
    """Opens the file at its first use, and writes it in place, so that it can be followed while a long job runs."""
    from tricore_hf.train.files import check_output, note_output

    if name is None or name == "-":
        yield lambda: sys.stdout
        return
    path = Path(name).expanduser()
    if appends := appends and _holds_scores(path):
        _drop_unfinished_line(path)
    else:
        check_output(path, "score", overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as files:

        @cache
        def opened() -> IO[str]:
            files.callback(note_output, path, "score")
            return files.enter_context(path.open("a" if appends else "w", encoding="ascii"))

        yield opened


def _holds_scores(path: Path) -> bool:
    """A job that was killed has left no note of its output, so that is known by its start."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_RECORD_START)) == _RECORD_START


def _drop_unfinished_line(path: Path) -> None:
    with path.open("rb+") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end, is_whole = content.rfind(b"\n") + 1, content[-1:] == b"}"
        if is_whole:
            file.seek(0, os.SEEK_END)
            file.write(b"\n")
        else:
            file.truncate(end)


def _print_ranking(lines: list["LineScore"]) -> None:
    width = max([4, *(len(str(x.number)) for x in lines)])
    print(f"{'line':>{width}}  bits/byte  text")
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        text = line.marked(printable).encode(encoding, "backslashreplace").decode(encoding)
        print(f"{line.number:>{width}}  {line.bits_per_byte:9.2f}  {text}")
