import importlib
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from tests.conftest import GPU
from tests.model.helpers import assert_close, gradients, make_backend_model, make_model, random_ids, run_script
from tricore_hf import backends_tricore, kernels
from tricore_hf.backends_tricore import backend_name
from tricore_hf.kernels import custom_ops
from tricore_hf.kernels.numba_backend import launch

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    """Start from a process that has chosen nothing yet, and collect what it says."""
    said = []
    monkeypatch.delenv("TRICORE_BACKEND", raising=False)
    monkeypatch.setattr(backends_tricore, "_resolved", {})
    monkeypatch.setattr(backends_tricore.logger, "warning", said.append)
    yield said
    custom_ops.FAILED.clear()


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


@pytest.mark.parametrize("error", [AttributeError, TypeError, OSError])
def test_auto_falls_back_however_the_import_fails(error, monkeypatch, warnings):
    def fail(name):
        raise error("numba.core has changed")

    monkeypatch.setattr(importlib, "import_module", fail)
    assert backend_name(CPU) == "torch"
    assert "numba.core has changed" in warnings[0]


def test_auto_passes_over_an_untested_numba(monkeypatch, warnings):
    monkeypatch.setattr(kernels.metadata, "version", lambda name: "9.0.0")
    assert backend_name(CPU) == "torch"
    assert "this is 9.0.0" in warnings[0]
    monkeypatch.setenv("TRICORE_BACKEND", "numba")
    assert backend_name(CPU) == "numba"


def test_the_package_asks_for_a_tested_numba():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    assert f"numba{kernels.TESTED_NUMBA}" in project["dependencies"]


@pytest.mark.parametrize("case", ["forward", "backward", "compiled", "triton"])
def test_auto_falls_back_when_a_kernel_cannot_be_built(case, monkeypatch, warnings):
    name, where = ("triton", GPU) if case == "triton" else ("numba", "cpu")
    model, ids = make_model(where, torch.float32, num_hidden_layers=1), random_ids(2, 5, where)

    def results(function, between=lambda: None):
        loss = function(ids, labels=ids).loss
        between()
        return loss, gradients(model, loss)

    def fail(*args, **kwargs):
        raise subprocess.CalledProcessError(1, "gcc")

    def break_the_compiler():
        monkeypatch.setattr(launch, "_prepare", fail)
        if case == "triton":
            monkeypatch.setattr(pytest.importorskip("triton").runtime.KernelInterface, "__getitem__", fail)
            monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.__getitem__", fail)

    with monkeypatch.context() as patch:
        patch.setenv("TRICORE_BACKEND", "torch")
        expected = results(model)
    monkeypatch.setattr(kernels, "automatic_choice", lambda device: name)
    if case != "backward":
        break_the_compiler()
    torch.compiler.reset()
    function = torch.compile(model, fullgraph=True, backend="aot_eager") if case == "compiled" else model
    for _ in range(2):
        assert_close(results(function, break_the_compiler), expected)
    assert backend_name(ids.device) == "torch"
    assert len(warnings) == 1
    assert "gcc" in warnings[0]
    monkeypatch.setenv("TRICORE_BACKEND", name)
    with pytest.raises(subprocess.CalledProcessError):
        model(ids)


@pytest.mark.gpu
def test_a_gpu_without_a_c_compiler_trains_on_the_torch_operators(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    assert "the triton kernels failed" in run_script("on_a_gpu.py", tmp_path).stderr


def test_numba_refuses_another_device(monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "numba")
    with pytest.raises(RuntimeError, match="numba cannot run on cuda"):
        backend_name(torch.device("cuda"))


def test_an_unknown_backend_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("TRICORE_BACKEND", "numpy")
    with pytest.raises(ValueError, match=r"'numpy'.*auto, torch, numba, triton"):
        make_model()(random_ids(1, 2))
