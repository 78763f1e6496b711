"""Times contenders side by side."""

import ctypes
import gc
import re
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from evaluation.records import Row

Call = Callable[[], object]


@dataclass(frozen=True)
class SelfTimed:
    """A call that returns the seconds that count, such as a program that leaves out its own start-up and warm-up."""

    run: Callable[[], float]

    def __call__(self) -> float:
        return self.run()


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def seconds_of(call: Call, device: torch.device, repeats: int = 1) -> float:
    if isinstance(call, SelfTimed):
        return call()
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """The most memory that one call holds beyond what was held before it. On a CPU, Linux's resident set."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident_bytes("VmRSS")
    call()
    return _resident_bytes("VmHWM") - before


def time_together(
    calls: Mapping[str, Call], device: torch.device, budget: float, warm_up: int, rounds: int = 5
) -> dict[str, Row]:
    """Quantiles of each call's seconds, from about `budget` seconds of each.

    The contenders take turns, so that a drift in the machine's speed reaches them all. `first_call` includes whatever
    compiles then, and `warm_up` more calls are discarded. With no rounds, the first call is the only one.
    """
    first, estimates = {}, {}
    for name, call in calls.items():
        first[name] = seconds_of(call, device)
        if not isinstance(call, SelfTimed):
            estimates[name] = min([first[name], *(seconds_of(call, device) for _ in range(warm_up))])
    samples = {name: [] if rounds else [first[name]] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            share = max(1, int(budget / rounds / estimates[name])) if name in estimates else 1
            repeats = -(-share // 8)  # short calls are timed in runs, as a loop would make them
            samples[name] += [seconds_of(call, device, repeats) for _ in range(share // repeats)]
    return {
        name: dict(zip(("p20", "median", "p80"), np.quantile(values, [0.2, 0.5, 0.8]).tolist(), strict=True))
        | {"first_call": first[name]}
        for name, values in samples.items()
    }
