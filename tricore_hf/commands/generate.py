"""Continue a prompt."""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import TextStreamer

from tricore_hf.loading import load_model
from tricore_hf.prompts import check_length, encode_prompt, reads_programs
from tricore_hf.streaming import TriCoreStream

DEFAULT_NEW_TOKENS = 200


def run(
    checkpoint: str,
    *,
    prompt: str,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    samples: int = 1,
    compile: bool = False,
    device: str | None = None,
) -> None:
    """Continue a prompt. Settings that are not given come from the checkpoint.

    Args:
        checkpoint: A run's folder or a Hub repository.
        prompt: The text or program to continue.
        max_new_tokens: How many tokens to add.
        temperature: How freely to sample. 0 always takes the likeliest token.
        top_k: Sample only among this many likeliest tokens.
        top_p: Sample only among the likeliest tokens that together have this probability.
        seed: Makes sampling repeatable.
        samples: How many continuations to make, as one batch. A single one is printed as it comes.
        compile: Whether to compile TriCore's step at once, instead of when enough tokens have repaid it.
        device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and otherwise the CPU.
    """
    if samples < 1:
        raise ValueError(f"--samples must be at least 1, got {samples}.")
    model, tokenizer = load_model(checkpoint, device)
    ids, defaults = encode_prompt(tokenizer, prompt).to(model.device), model.generation_config
    if temperature is None:
        temperature = (defaults.temperature or 1.0) if defaults.do_sample else 0.0
    if max_new_tokens is None:
        room: int = getattr(model.config, "n_positions", sys.maxsize) - ids.shape[1]
        max_new_tokens = max(1, min(int(defaults.max_new_tokens or DEFAULT_NEW_TOKENS), room))
    check_length(model, ids.shape[1] + max_new_tokens)
    top_k, top_p = defaults.top_k if top_k is None else top_k, defaults.top_p if top_p is None else top_p
    if seed is not None:
        torch.manual_seed(seed)
    ids, shown = ids.expand(samples, -1), {"skip_special_tokens": not reads_programs(tokenizer)}
    printer = TextStreamer(tokenizer, **shown) if samples == 1 else None

    if model.config.model_type == "tricore":
        stream = TriCoreStream(model, compile=compile or None)
        stream.feed(ids)
        tokens = stream.generate(max_new_tokens, temperature, top_k or None, top_p)
        rows = _collect(ids, tokens, tokenizer.eos_token_id, printer)
    else:
        sampling = {"temperature": temperature, "top_k": top_k or 0, "top_p": top_p} if temperature else {}
        settings = {"max_new_tokens": max_new_tokens, "do_sample": temperature != 0, **sampling}
        rows = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=printer, **settings).tolist()
    if printer is None:
        print(*tokenizer.batch_decode(rows, **shown), sep="\n---\n")


def _collect(ids: Tensor, tokens: Iterator[Tensor], end: int | None, printer: TextStreamer | None) -> list[list[int]]:
    """Each row's prompt and its tokens up to `end`."""
    rows, open_rows = ids.tolist(), list(range(len(ids)))
    if printer is not None:
        printer.put(ids.cpu())
    for column in tokens:
        chosen = column.tolist()
        if not (open_rows := [row for row in open_rows if chosen[row] != end]):
            break
        for row in open_rows:
            rows[row].append(chosen[row])
        if printer is not None:
            printer.put(column.cpu())
    if printer is not None:
        printer.end()
    return rows
