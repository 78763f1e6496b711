"""Continue a prompt."""

import torch
from transformers import TextStreamer

from tricore_hf.commands.common import check_length, encode_prompt, load_checkpoint, reads_programs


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
    ids = encode_prompt(tokenizer, prompt).to(model.device)
    settings = {"max_new_tokens": max_new_tokens, "temperature": temperature or None, "top_k": top_k, "top_p": top_p}
    settings = {name: value for name, value in settings.items() if value is not None}
    if temperature is not None:
        settings["do_sample"] = temperature != 0
    check_length(model, ids.shape[1] + (max_new_tokens or 1))
    if max_new_tokens is None and hasattr(model.config, "n_positions"):
        room = model.config.n_positions - ids.shape[1]
        settings["max_new_tokens"] = min(room, model.generation_config.max_new_tokens or room)
    if seed is not None:
        torch.manual_seed(seed)
    streamer = TextStreamer(tokenizer, skip_special_tokens=not reads_programs(tokenizer))
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **settings)
