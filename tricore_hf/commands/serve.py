"""Serve a model."""

import sys
from functools import partial
from typing import Literal


def run(
    checkpoint: str,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    quantize: Literal["int8", "int4"] | None = None,
    device: str | None = None,
) -> None:
    """Serve a model with OpenAI's API, on Transformers' own server. It needs the `serve` extra.

    Args:
        checkpoint: A run, any Transformers folder, a shipped checkpoint or a Hub repository.
        host: The address to listen on. The default can be reached only from this machine. There is no authentication.
        port: The port to listen on.
        quantize: Round the large matrices to this many bits, which makes decoding on a CPU faster.
        device: Where to run, such as cpu or cuda:1. By default a CUDA GPU if there is one, and otherwise the CPU.
    """
    if not 0 < port < 2**16:
        raise ValueError(f"--port must be from 1 to 65535, got {port}.")
    if not host:  # as from an unset shell variable, which must not mean every address
        raise ValueError("--host is empty. Leave it out to listen on 127.0.0.1.")
    from tricore_hf.serving import serve

    serve(checkpoint, host, port, device, partial(print, file=sys.stderr), quantize)
