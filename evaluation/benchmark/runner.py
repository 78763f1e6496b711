"""Measures one case."""

import gc

import torch

from evaluation.benchmark.cases import Case
from evaluation.records import Row, provenance
from evaluation.timing import peak_bytes, time_together
from tricore_hf.backends_tricore import backend_name
from tricore_hf.cuda_graph import CudaGraphed


def measure(case: Case, device: torch.device, budget: float) -> list[Row]:
    """One row for each contender, all from this process."""
    torch.compiler.reset()  # or later cases would find the compiler's limit on recompiling reached
    gc.collect()
    torch.manual_seed(0)
    calls = case.build(device)
    if case.is_command:
        timings = time_together(calls, device, budget=0, warm_up=0, rounds=3 if device.type == "cpu" else 1)
    else:
        timings = time_together(calls, device, budget, warm_up=CudaGraphed.WARM_UP_CALLS + 1)
    return [
        {
            "case": case.name,
            "contender": name,
            **{key: value / (1 if key == "first_call" else case.tokens_per_call) for key, value in seconds.items()},
            "peak_bytes": None if case.is_command else peak_bytes(calls[name], device),
            "backend": backend_name(device),
            **provenance(device, "bedrock-tricore", "fla-core"),
        }
        for name, seconds in timings.items()
    ]
