"""Continue a prompt."""

import math
import os
from collections.abc import Iterable

_MOST_SAMPLES = 10**7


def run(
    checkpoint: str,
    *,
    prompt: str,
    file: str | None = None,
    text_encoding: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    samples: int | None = None,
    compile: bool = False,
    device: str | None = None,
) -> None:
    """Continue a prompt. Settings that are not given come from the checkpoint's generation config.

    Args:
        checkpoint: A run's folder or a Hub repository.
        prompt: The text or program to continue. A model that was trained on conversations takes it as a user's message.
        file: A text of any size to read first, or - for standard input. A newline and the prompt follow it.
        text_encoding: That text's encoding, such as cp1252 or utf-16. By default UTF-8.
        max_new_tokens: How many tokens to add.
        temperature: How freely to sample. 0 always takes the likeliest token.
        top_k: Sample only among this many likeliest tokens.
        top_p: Sample only among the likeliest tokens that together have this probability.
        seed: Makes sampling repeatable.
        samples: How many continuations to make, as one batch. A single one is printed as it comes.
        compile: Whether to compile TriCore's step at once, instead of when enough tokens have repaid it. A
            generation config with more than sampling settings, such as beams or a penalty, runs uncompiled.
        device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and otherwise the CPU.
    """
    limits = {
        "max_new_tokens": (max_new_tokens, 1, math.inf),
        "temperature": (temperature, 0, math.inf),
        "top_k": (top_k, 0, math.inf),
        "top_p": (top_p, 0, 1),
        "samples": (samples, 1, _MOST_SAMPLES),
        "seed": (seed, -(2**63), 2**64 - 1),
    }
    for name, (value, lowest, highest) in limits.items():
        if value is not None and not lowest <= value <= highest:
            allowed = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
            raise ValueError(f"--{name} must be {allowed}, got {value}.")
    if text_encoding is not None and file is None:
        raise ValueError("--text_encoding goes with --file.")
    if file not in (None, "-") and not (file and os.path.exists(os.path.expanduser(file))):
        raise FileNotFoundError(f"No such file: {file}.")

    import torch
    from transformers import TextStreamer

    from tricore_hf.continuation import Continuation
    from tricore_hf.data.examples.encoding import example_format
    from tricore_hf.data.examples.prompt_pieces import prompt_pieces
    from tricore_hf.loading import load_model
    from tricore_hf.prompts import check_length, encode_prompt, reads_programs

    model, tokenizer = load_model(checkpoint, device)
    settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    trained_on = example_format(tokenizer)
    if file is not None and reads_programs(tokenizer):
        raise ValueError("This model reads programs, and --file is for text. Give the whole program as --prompt.")
    if file is not None:
        ids: Iterable[torch.Tensor] = prompt_pieces(tokenizer, prompt, file, text_encoding)
    else:
        ids = torch.cat(list(prompt_pieces(tokenizer, prompt)), 1) if trained_on else encode_prompt(tokenizer, prompt)
    continuation = Continuation(model, ids, samples, **settings)
    # A document is not printed again, nor is a chat's markup.
    hides_prompt = file is not None or bool(trained_on.get("is_chat"))
    check_length(model, continuation.length)
    shown = {"skip_special_tokens": not reads_programs(tokenizer)}
    printer = TextStreamer(tokenizer, hides_prompt, **shown) if continuation.can_be_streamed else None
    if seed is not None:
        torch.manual_seed(seed)
    rows = continuation.run(tokenizer, printer, compile or None)
    if printer is None:
        rows = [x[continuation.ids.shape[1] :] for x in rows] if hides_prompt else rows
        print(*tokenizer.batch_decode(rows, **shown), sep="\n---\n")
