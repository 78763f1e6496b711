"""Continue a prompt."""

import math
import os
from typing import Literal

from tricore_hf.commands.states import StateFiles

_MOST_SAMPLES = 10**7


def run(
    checkpoint: str,
    *,
    prompt: str = "",
    file: str | None = None,
    text_encoding: str | None = None,
    chat: bool = False,
    system: str = "",
    load_state: str | None = None,
    save_state: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    samples: int | None = None,
    compile: bool = False,
    quantize: Literal["int8", "int4"] | None = None,
    device: str | None = None,
) -> None:
    """Continue a prompt. Settings that are not given come from the checkpoint's generation config.

    Args:
        checkpoint: A run's folder or a Hub repository.
        prompt: The text or program to continue. A model that was trained on conversations takes it as a user's message.
        file: A text of any size to read first, or - for standard input. A newline and the prompt follow it.
        text_encoding: That text's encoding, such as cp1252 or utf-16. By default UTF-8.
        chat: Whether to hold a conversation, in which each line of standard input is a message.
        system: The system message that starts a conversation.
        load_state: Go on from this saved state, in place of reading its text again.
        save_state: Save the state in this file, after the continuation or after each turn. With `file` and no `prompt`,
            the file is only read. If it is also `load_state`, it need not exist yet.
        max_new_tokens: How many tokens to add.
        temperature: How freely to sample. 0 always takes the likeliest token.
        top_k: Sample only among this many likeliest tokens.
        top_p: Sample only among the likeliest tokens that together have this probability.
        seed: Makes sampling repeatable.
        samples: How many continuations to make, as one batch. A single one is printed as it comes.
        compile: On a GPU, whether to compile TriCore's step, which repays its seconds only over many tokens.
        quantize: Round the large matrices to this many bits, which makes decoding on a CPU faster.
        device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and otherwise the CPU.
    """
    limits = {
        "max_new_tokens": (max_new_tokens, 0, math.inf),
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
    if not prompt and file is None and load_state is None and not chat:
        raise ValueError("The prompt is empty. Give --prompt, --file, --load_state or --chat.")
    if max_new_tokens == 0 and save_state is None:
        raise ValueError("--max_new_tokens must be at least 1, or 0 with --save_state.")
    if (chat or save_state is not None) and (samples or 1) > 1:
        raise ValueError("--chat and --save_state follow one continuation. Leave out --samples.")
    if chat and file == "-":
        raise ValueError("--chat reads the messages from standard input, so --file must name a file.")

    import torch

    from tricore_hf.commands.continuing import Continuer, typed_messages
    from tricore_hf.loading import load_model

    states = StateFiles(load_state, save_state)
    model, tokenizer = load_model(checkpoint, device, quantize)
    settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    continuer = Continuer(model, tokenizer, states, chat, system or None, compile or None, samples)
    if seed is not None:
        torch.manual_seed(seed)
    if max_new_tokens == 0 or (not prompt and file is not None and (chat or save_state is not None)):
        continuer.read(prompt, file, text_encoding)
    elif prompt or not chat:
        continuer.answer(prompt, file, text_encoding, settings)
    for message in typed_messages() if chat else ():
        continuer.answer(message, None, None, settings)
