"""Times requests to `tricore serve`, which it starts on the loopback address and stops again."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import torch

from evaluation.benchmark.commands import checkpoints
from evaluation.benchmark.contenders import Calls
from evaluation.benchmark.models import Size, scratch
from evaluation.benchmark.processes import TRICORE
from evaluation.timing import SelfTimed, time_together

_HOST, _PATIENCE = "127.0.0.1", 120  # seconds


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


@contextmanager
def _served(folder: str) -> Iterator[int]:
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command, log = [*TRICORE, "serve", folder, f"--host={_HOST}", f"--port={port}"], scratch() / "log"
    offline, deadline = os.environ | {"HF_HUB_OFFLINE": "1"}, time.monotonic() + _PATIENCE
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=offline) as server:
        try:
            while not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise ChildProcessError(f"tricore serve did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def _complete(port: int, model: str, tokens: int) -> None:
    request = {"model": model, "prompt": "Once upon a time", "max_tokens": tokens, "temperature": 0}
    with closing(HTTPConnection(_HOST, port, timeout=_PATIENCE)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    if reply.get("usage", {}).get("completion_tokens") != tokens:
        raise ValueError(f"tricore serve was asked for {tokens} tokens, and answered {reply}.")


def serve(size: Size, tokens: int, device: torch.device) -> Calls:
    """The median request, after a first one that warms the server up."""

    def run(folder: str) -> float:
        with _served(folder) as port:
            request = {"request": partial(_complete, port, folder, tokens)}
            return time_together(request, device, budget=0, warm_up=0, rounds=3)["request"]["median"]

    return {name: SelfTimed(partial(run, folder)) for name, folder in checkpoints(size).items()}
