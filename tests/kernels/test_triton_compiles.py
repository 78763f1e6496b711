"""Compiles the Triton kernels for real GPUs without one. The interpreter accepts code that the compiler does not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.cases import outputs_and_gradients, random_call

triton = pytest.importorskip("triton")


class AbsentGpu:
    """As much of a Triton driver as compiling takes."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def compile_kernels(capability, calls):
    """The kernels that these calls launch, forward and backward. It spoils Triton for the rest of the process."""
    from tricore_hf.kernels.triton_backend import OPERATORS, memory

    compiled = {}

    def compile_only(kernel, grid):
        def build(*arguments, **options):
            binary = kernel.warmup(*arguments, grid=grid, **options)
            compiled[binary.hash] = binary

        return build

    triton.runtime.driver.set_active(AbsentGpu(capability))
    memory.largest_head = lambda *_: 128
    triton.JITFunction.__getitem__ = compile_only
    for call in calls:
        outputs_and_gradients(lambda call: getattr(OPERATORS, call.operator)(*call.arguments), call)
    return list(compiled.values())


def shared_memory_of_kernels(capability, *calls):
    """[name, bytes] for each kernel, from a process that does not interpret Triton."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.test_triton_compiles", json.dumps([capability, calls])]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_every_kernel_compiles_for_sm_90():
    calls = [
        {"operator": operator, "length": 300, "size": 64, "dtype": "bfloat16"}
        for operator in ("surprise_scan", "trace_scan", "memory")
    ]
    kernels = shared_memory_of_kernels(90, *calls, calls[-1] | {"length": 1})
    memory = ["advance", "advance_backward", "prepare", "prepare_backward", "read", "read_backward", "step"]
    # Two scans, two directions, and a sweep that writes and one that does not.
    assert sorted(name for name, _ in kernels) == ["_sweep"] * 8 + memory


@pytest.mark.gpu  # only because it takes minutes on a small machine
@pytest.mark.parametrize(
    ("capability", "limit_kb", "size", "dtype"),
    [(80, 163, 128, "bfloat16"), (86, 99, 64, "bfloat16"), (86, 99, 64, "float16"), (86, 99, 64, "float32")],
)
def test_the_largest_heads_fit_the_shared_memory_of_older_gpus(capability, limit_kb, size, dtype):
    kernels = shared_memory_of_kernels(capability, {"operator": "memory", "size": size, "dtype": dtype})
    assert max(shared for _, shared in kernels) <= limit_kb * 1024, kernels


if __name__ == "__main__":
    capability, calls = json.loads(sys.argv[1])
    kernels = compile_kernels(capability, [random_call(**c | {"dtype": getattr(torch, c["dtype"])}) for c in calls])
    print(json.dumps([[kernel.name, kernel.metadata.shared] for kernel in kernels]))
