"""A log's lines as they arrive, from a file or a pipe, in bounded memory and whatever its bytes are."""

import codecs
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from tricore_hf.data.corpus.files import PIECE_LENGTH, naming_errors, open_bytes
from tricore_hf.data.corpus.options import encoding_name

_BLOCK_BYTES = 2**16
_PATIENCE = 0.2  # seconds


def _as_they_come(open_pipe: Callable[[], AbstractContextManager[IO[bytes]]]) -> Iterator[bytes]:
    """A pipe's blocks, with empty ones while it is quiet, so that the reader can save its work or heed a signal."""
    arrived: queue.Queue[bytes | Exception] = queue.Queue(1)

    def fetch() -> None:
        try:
            with open_pipe() as pipe:  # opening a named pipe waits for its writer
                while block := pipe.read(_BLOCK_BYTES):
                    arrived.put(block)
            arrived.put(b"")
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=fetch, daemon=True).start()
    while True:
        try:
            block = arrived.get(timeout=_PATIENCE)
        except queue.Empty:
            yield b""
            continue
        if isinstance(block, Exception):
            raise block
        if not block:
            return
        yield block


def _blocks(path: Path | None) -> Iterator[bytes]:
    if path is None:  # unbuffered, because a thread that waits in a buffered read aborts Python's exit
        yield from _as_they_come(lambda: nullcontext(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)))
    elif os.path.isfile(path):
        with open_bytes(path) as file:
            yield from iter(lambda: file.read(_BLOCK_BYTES), b"")
    else:
        yield from _as_they_come(lambda: path.open("rb", buffering=0))


def _decoded(blocks: Iterable[bytes], encoding: str | None) -> Iterator[str]:
    name = encoding_name(encoding)
    decoder, start = codecs.getincrementaldecoder("utf-8-sig" if name == "utf-8" else name)("replace"), b""
    for block in blocks:
        start += block[: 2 - len(start)]
        if encoding is None and start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise ValueError("it starts like UTF-16. Name its encoding with --text_encoding, such as utf-16.")
        yield decoder.decode(block)
    yield decoder.decode(b"", final=True)


def split_lines(texts: Iterable[str]) -> Iterator[list[str]]:
    """For each text, the lines that it completes, each ended by a plain newline.

    A long line comes in parts, of which only the last has the newline. Where they are cut depends only on the line.
    """
    waiting = ""
    for text in texts:
        *lines, waiting = (waiting + text).split("\n")
        parts = [x.removesuffix("\r") + "\n" for x in lines]
        if parts and max(map(len, parts)) > PIECE_LENGTH:
            parts = [x[start : start + PIECE_LENGTH] for x in parts for start in range(0, len(x), PIECE_LENGTH)]
        while len(waiting) > PIECE_LENGTH:
            parts.append(waiting[:PIECE_LENGTH])
            waiting = waiting[PIECE_LENGTH:]
        yield parts
    if waiting:
        yield from split_lines([waiting + "\n"])


def read_lines(path: Path | None, encoding: str | None = None) -> Iterator[list[str]]:
    """`split_lines` of a file, or of standard input for None. Bytes that are not text become U+FFFD."""
    with naming_errors(path or "standard input"):
        yield from split_lines(_decoded(_blocks(path), encoding))
