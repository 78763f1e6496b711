"""Small models with nothing left at a special value, and comparisons of what they compute."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tricore_hf import TriCoreConfig, TriCoreForCausalLM
from tricore_hf.backends_tricore import backend_name

VOCAB = 13
RESET, HOLD = 0, 1
SHAPE = {"vocab_size": VOCAB, "hidden_size": 10, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 5, "max_loops": 1}
ROLES = {"no_write_token_ids": [RESET, HOLD], "hold_trace_token_ids": [HOLD], "reset_trace_token_ids": [RESET]}
NO_ROLES = {name: [] for name in ROLES}
NEEDS_NO_IDS = NO_ROLES | {"use_token_gate_table": False}
FLAGS = ["enable_surprise_gate", "enable_fast_weight", "enable_adaptive_loop", "enable_delta_rule"]
TEXT_BLOCK = {"lookback": True, "gated_mlp": True}
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4}


def make_config(**overrides):
    return TriCoreConfig(**SHAPE | ROLES | overrides)


@torch.no_grad()
def perturb(module, scale=0.05):
    """Move every weight, so that no term hides behind an initial zero or one."""
    for parameter in module.parameters():
        parameter.add_(scale * torch.randn_like(parameter))
    return module


def make_model(device="cpu", dtype=torch.float64, **overrides):
    return perturb(TriCoreForCausalLM(make_config(**overrides)).to(device, dtype)).eval()


def make_backend_model(device, **overrides):
    """One layer, for the `device` fixture. Triton gets fp32, because in fp64 it leaves the memory to torch."""
    dtype = torch.float32 if backend_name(device) == "triton" else torch.float64
    return make_model(device, dtype, num_hidden_layers=1, **overrides)


def random_ids(batch, length, device="cpu", lowest=0):
    return torch.randint(lowest, VOCAB, (batch, length)).to(device)


def cache_after(model, ids, **kwargs):
    with torch.no_grad():
        return model(ids, use_cache=True, **kwargs).past_key_values


def gradients(model, loss):
    """By name, with zeros for the parameters that the loss does not reach."""
    model.zero_grad()
    loss.backward()
    return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in model.named_parameters()}


def assert_close(actual, expected, dtype=None):
    """Tensors, or lists and dicts of them, to the tolerance of `dtype` or of the first tensor's own."""
    dtype = dtype or next(x.dtype for x in tree_leaves(expected) if isinstance(x, torch.Tensor))
    torch.testing.assert_close(actual, expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype], check_device=False)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def assert_same_output(loaded, model, ids):
    """Bit for bit. Weights mapped from a file are copied first, because BLAS rounds differently at other alignments."""
    assert_equal(copy.deepcopy(loaded)(ids)[0], model(ids)[0])


def is_interpreted(device):
    return backend_name(device) == "triton" and device.type == "cpu"


def skip_if_unsupported(device, dtype):
    if dtype == torch.bfloat16 and is_interpreted(device):
        pytest.skip("Triton's interpreter has no bf16 arithmetic")


def run_script(name, folder):
    """Run a file of scripts/ in a new, offline process whose Hugging Face home is inside `folder`."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "TRICORE_"))}
    import_paths = [str(Path(__file__).parents[2]), *filter(None, [environment.get("PYTHONPATH")])]
    environment |= {"HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(import_paths)}
    command = [sys.executable, Path(__file__).parent / "scripts" / name]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result
