import os
import sys

import pytest
import torch

from tests.model.helpers import assert_close, make_backend_model, make_model, random_ids
from tricore_hf import backends_tricore, kernels
from tricore_hf.backends_tricore import backend_name

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    """Start from a process that has chosen nothing yet, and collect what it says."""
    said = []
    monkeypatch.delenv("TRICORE_BACKEND", raising=False)
    monkeypatch.setattr(backends_tricore, "_resolved", {})
    monkeypatch.setattr(backends_tricore.logger, "warning", said.append)
    return said


@pytest.fixture(params=["numba does not import", "kernel interface 1, and tricore_hf has 2"])
def obstacle(request, monkeypatch):
    """Keep the Numba kernels from running, and give the words that must report it."""
    if "interface" in request.param:
        monkeypatch.setattr(kernels, "INTERFACE", 2)
    else:
        monkeypatch.setitem(sys.modules, "tricore_hf.kernels.numba_backend", None)
    return request.param


def kernels_run(model, ids):
    names = set()

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.add(str(function))
            return function(*args, **kwargs or {})

    with Recorder():
        model(ids)
    return {name.split(".")[1] for name in names if name.startswith("tricore.")}


def test_the_named_backend_is_the_one_that_runs(device):
    name = os.environ["TRICORE_BACKEND"]
    expected = set() if name == "torch" else {f"{name}_{x}" for x in ("surprise_scan", "trace_scan", "memory")}
    assert kernels_run(make_backend_model(device), random_ids(1, 2, device)) == expected


def test_each_backend_computes_the_same_on_unfriendly_shapes_and_strides(device, monkeypatch):
    model = make_backend_model(device, hidden_size=7, num_heads=3, max_loops=2)
    ids = random_ids(10, 2, device).int().T[:, ::2]
    assert not ids.is_contiguous()
    logits = model(ids).logits
    monkeypatch.setenv("TRICORE_BACKEND", "torch")
    assert_close(logits, model(ids.long().contiguous()).logits)


def test_a_cpu_gets_numba_without_any_set_up(warnings):
    assert backend_name(CPU) == "numba"
    assert warnings == []


def test_auto_says_once_why_it_falls_back(obstacle, warnings):
    model = make_model()
    for _ in range(2):
        assert kernels_run(model, random_ids(1, 2)) == set()
    assert len(warnings) == 1
    assert obstacle in warnings[0]


def test_a_named_backend_that_cannot_run_raises(obstacle, monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "numba")
    with pytest.raises(RuntimeError, match=f"TRICORE_BACKEND=numba cannot run on cpu: .*{obstacle}"):
        make_model()(random_ids(1, 2))


def test_numba_refuses_another_device(monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "numba")
    with pytest.raises(RuntimeError, match="numba cannot run on cuda"):
        backend_name(torch.device("cuda"))


def test_an_unknown_backend_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "numpy")
    with pytest.raises(ValueError, match=r"'numpy'.*auto, torch, numba, triton"):
        make_model()(random_ids(1, 2))
