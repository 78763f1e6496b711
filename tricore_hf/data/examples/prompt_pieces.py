"""A prompt, after a document of any size, as the tokens that it would have in an example."""

import io
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedTokenizerFast

from tricore_hf.data.corpus.files import COMPRESSIONS, PIECE_LENGTH, in_pieces, naming_errors, open_text, plain_newlines
from tricore_hf.data.corpus.options import encoding_name
from tricore_hf.data.examples.encoding import Encoder, Place

_TOKENS_PER_PIECE = 2**13


def _text(name: str, encoding: str | None) -> Iterator[str]:
    path = Path(name).expanduser()
    with naming_errors("standard input" if name == "-" else name):
        if name != "-" and path.is_file():
            with open_text(path, encoding) as file:
                yield from iter(lambda: file.read(PIECE_LENGTH), "")
            return
        # A pipe cannot go back, as `open_text` does.
        with io.TextIOWrapper(sys.stdin.buffer if name == "-" else path.open("rb"), encoding_name(encoding)) as pipe:
            yield pipe.read(1).removeprefix("\ufeff")
            yield from iter(lambda: pipe.read(PIECE_LENGTH), "")


def _ending_in_one_newline(pieces: Iterator[str]) -> Iterator[str]:
    breaks, is_empty = "", True
    for piece in pieces:
        if kept := piece.rstrip("\n"):
            yield breaks + kept
            breaks, is_empty = "", False
        breaks += piece[len(kept) :]
    if not is_empty:
        yield "\n"


def prompt_pieces(
    tokenizer: PreTrainedTokenizerFast,
    prompt: str,
    file: str | None = None,
    encoding: str | None = None,
    place: Place | None = None,
) -> Iterator[Tensor]:
    """The ids [1, T] of the file's text, one newline and the prompt. `file` is `-` for standard input."""
    text, size = in_pieces(plain_newlines(prompt)), None
    if file is not None:
        text, path = chain(_ending_in_one_newline(_text(file, encoding)), text), Path(file).expanduser()
        if file != "-" and path.is_file() and path.suffix.lower() not in COMPRESSIONS:
            size = path.stat().st_size + len(prompt.encode()) + 1
    if (first := next(text, None)) is None and (place is None or place.after == "nothing"):
        raise ValueError("The prompt is empty. The model needs at least one token to continue from.")
    style = {"desc": "reading", "unit": "B", "unit_scale": True, "delay": 1, "leave": False, "disable": None}
    with tqdm(total=size, **style) as bar:
        for ids in filter(len, Encoder(tokenizer).prompt(chain([first or ""], text), place)):
            for piece in torch.from_numpy(ids).long().split(_TOKENS_PER_PIECE):
                yield piece[None]
                if not bar.disable:  # the encoder reads far ahead, so the file's position would mislead
                    bar.update(len(tokenizer.decode(piece).encode()))
