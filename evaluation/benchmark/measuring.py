"""A case, and how it becomes rows."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from evaluation.benchmark import llama_cpp
from evaluation.benchmark.contenders import Calls
from evaluation.records import Row, provenance
from evaluation.timing import peak_bytes, time_together
from tricore_hf.backends_tricore import backend_name
from tricore_hf.cuda_graph import CudaGraphed


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        tokens: How many are read or made in a row's time. 0 where only the time means anything.
        steps: The decoding steps in one call. A row has the time of one.
        runs: "full" also finds the peak memory, and "brief" takes a third of the budget. "few" and "once" are for
            whole processes and the like.
    """

    name: str
    build: Callable[[torch.device], Calls]
    tokens: int = 0
    steps: int = 1
    runs: Literal["full", "brief", "few", "once"] = "full"
    needs_llama_cpp: bool = False


def measure(case: Case, device: torch.device, budget: float) -> list[Row]:
    """One row for each contender, all from this run."""
    torch.compiler.reset()  # or later cases would find the compiler's limit on recompiling reached
    gc.collect()
    torch.manual_seed(0)
    calls = case.build(device)
    budget, warm_up, rounds = {
        "full": (budget, CudaGraphed.WARM_UP_CALLS + 1, 5),
        "brief": (budget / 3, 1, 3),
        "few": (0, 0, 3 if device.type == "cpu" else 1),
        "once": (0, 0, 0),
    }[case.runs]
    return [
        {
            "case": case.name,
            "contender": name,
            **{key: value / (1 if key == "first_call" else case.steps) for key, value in seconds.items()},
            "peak_bytes": peak_bytes(calls[name], device) if case.runs == "full" else None,
            "backend": backend_name(device),
            **({"built_with": llama_cpp.features()} if name.startswith("llama.cpp") else {}),
            **provenance(device, "bedrock-tricore", "fla-core", "onnxruntime"),
        }
        for name, seconds in time_together(calls, device, budget, warm_up, rounds).items()
    ]
