"""Continue a prompt."""

import sys

import torch
from transformers import TextStreamer

from tricore_hf.commands.common import check_length, encode_prompt, load_checkpoint, reads_programs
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
    """
    model, tokenizer = load_checkpoint(checkpoint)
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
    printer = TextStreamer(tokenizer, skip_special_tokens=not reads_programs(tokenizer))

    if model.config.model_type != "tricore":
        sampling = {"temperature": temperature, "top_k": top_k or 0, "top_p": top_p} if temperature else {}
        settings = {"max_new_tokens": max_new_tokens, "do_sample": temperature != 0, **sampling}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=printer, **settings)
        return
    stream = TriCoreStream(model)
    stream.feed(ids)
    tokens = stream.generate(max_new_tokens, temperature, top_k or None, top_p)
    printer.put(ids.cpu())
    for token in tokens:
        if token.item() == tokenizer.eos_token_id:
            break
        printer.put(token.cpu())
    printer.end()
