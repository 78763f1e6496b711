"""Starts Transformers' own server, which looks a model's class up in the `transformers` module, with TriCore there."""

import gc
import ipaddress
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, chdir
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers.utils.import_utils import is_serve_available

from tricore_hf.devices import pick_device
from tricore_hf.loading import load_model, locate
from tricore_hf.modeling_tricore import TriCoreForCausalLM
from tricore_hf.quantisation import Precision, check_quantisable, quantized


class _RegisteringDevice(str):
    """A device's name that registers TriCore wherever it is made.

    Newer servers load the model in a fresh process and offer no hook there. Their settings reach it as a pickle.
    """

    _quantize: Precision | None

    def __new__(cls, name: str, quantize: Precision | None) -> "_RegisteringDevice":
        from transformers.cli.serving import model_manager

        def load(*args: Any, **kwargs: Any) -> Any:
            model = TriCoreForCausalLM.from_pretrained(*args, **kwargs)
            return model if quantize is None else quantized(model, quantize)

        model_manager.transformers.TriCoreForCausalLM = SimpleNamespace(from_pretrained=load)
        self = super().__new__(cls, name)
        self._quantize = quantize
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return str(self), self._quantize


def _is_loopback(host: str, port: int) -> bool:
    """Raises now if the server could not listen there. It would find out only after loading, and in many lines."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        socket.create_server(addresses[0][4], family=addresses[0][0]).close()
    except OSError as error:
        raise OSError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port.") from error
    return all(ipaddress.ip_address(x[4][0]).is_loopback for x in addresses)


def serve(
    checkpoint: str,
    host: str,
    port: int,
    device: str | None,
    say: Callable[[str], Any],
    quantize: Precision | None = None,
) -> None:
    """Serve this one model until the process is stopped. No code from the checkpoint is run."""
    if not is_serve_available():
        raise ValueError('Serving needs more libraries: pip install "tricore-hf[serve]"')
    from transformers.cli.serve import Serve

    is_private, chosen = _is_loopback(host, port), pick_device(device)
    model, tokenizer = load_model(checkpoint, "cpu")
    if quantize is not None:
        check_quantisable(model, quantize)
    source = locate(checkpoint)
    name = source if os.path.exists(os.path.expanduser(checkpoint)) else checkpoint
    with ExitStack() as stack:
        # The server knows a model only by its path, reads no adapters, and takes what follows an @ for a revision.
        is_as_loaded = model.name_or_path == source and model.config.architectures == [type(model).__name__]
        if name != source or "@" in name or not is_as_loaded:
            name = Path(os.path.abspath(name)).name.replace("@", "-")
            if threading.current_thread() is threading.main_thread():  # or SIGTERM would leave the copy behind
                usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, usual)
            stack.enter_context(chdir(stack.enter_context(tempfile.TemporaryDirectory())))
            model.save_pretrained(name)
            tokenizer.save_pretrained(name)
        del model
        stack.callback(gc.unfreeze)  # the server freezes all objects, which libraries would report as leaks at exit
        address = f"[{host}]" if ":" in host else host
        say(f'Serving the model "{name}" at http://{address}:{port}/v1. Ctrl-C stops it.')
        if not tokenizer.chat_template:
            say("It has no chat template, so only /v1/completions will answer.")
        if not is_private:
            say(f"Anyone who can reach {host} can use this server: it asks for no key.")
        Serve(name, device=_RegisteringDevice(str(chosen), quantize), host=host, port=port, log_level="warning")
