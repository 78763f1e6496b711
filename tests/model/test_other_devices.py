"""A second GPU and Apple's MPS, through stand-ins where there is no such device."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests.model.helpers import VOCAB, assert_close, make_model, random_ids
from tests.model.test_decoding import feed_singly
from tricore_hf import TriCoreStream
from tricore_hf.cuda_graph import CudaGraphed
from tricore_hf.inputs_tricore import check_mask_values, check_token_ids

SECOND_GPU = torch.device("cuda:1")


def pretending(device, tensor):
    return tensor.as_subclass(type("Elsewhere", (torch.Tensor,), {"device": torch.device(device), "is_cpu": False}))


@pytest.fixture
def current(monkeypatch):
    """Stands in for torch.cuda's current device, which is the last of this list."""
    devices = [torch.device("cuda:0")]

    @contextmanager
    def switch(device):
        devices.append(device)
        yield
        devices.pop()

    monkeypatch.setattr(torch.cuda, "device", switch)
    return devices


def test_a_graph_is_captured_and_replayed_on_the_device_of_its_inputs(current, monkeypatch):
    used = {}

    def noting(name, result=None):
        return lambda *args, **kwargs: used.setdefault(name, set()).add(current[-1]) or result

    stream, graph = SimpleNamespace(wait_stream=noting("wait")), SimpleNamespace(replay=noting("replay"))
    results = {"Stream": stream, "current_stream": stream, "CUDAGraph": graph}
    for name, result in (results | {"stream": nullcontext(), "graph": nullcontext()}).items():
        monkeypatch.setattr(torch.cuda, name, noting(name, result))
    graphed = CudaGraphed(noting("call", ()))
    given = pretending(SECOND_GPU, torch.ones(1))
    for _ in range(CudaGraphed.WARM_UP_CALLS + 2):
        graphed(given)
    assert used == {name: {SECOND_GPU} for name in (*results, "stream", "graph", "wait", "replay", "call")}


def test_triton_launches_on_the_device_of_its_tensors(current):
    pytest.importorskip("triton")
    from tricore_hf.kernels.triton_backend.common import launch

    used = []
    launch({(1,): lambda **options: used.append(current[-1])}, 1, SECOND_GPU)
    assert used == [SECOND_GPU]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_stream_on_a_second_gpu():
    model, ids = make_model(SECOND_GPU, torch.float32), random_ids(2, 40, SECOND_GPU)
    assert_close(feed_singly(TriCoreStream(model), ids), model(ids).logits)


def test_mps_checks_its_inputs_without_an_assertion_on_the_device(monkeypatch):
    monkeypatch.setattr(torch, "_assert_async", None)
    check_token_ids(pretending("mps", torch.tensor([[1]])), VOCAB)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        check_token_ids(pretending("mps", torch.tensor([[VOCAB]])), VOCAB)
    with pytest.raises(ValueError, match="1 at tokens"):
        check_mask_values(pretending("mps", torch.tensor([[-1]])))


def test_a_training_step_reads_no_value_on_the_host(monkeypatch):
    """Meta tensors have no values, so whatever would make a GPU wait raises."""
    monkeypatch.setenv("TRICORE_BACKEND", "torch")
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())  # which knows no meta device
    model, ids = make_model("meta", torch.float32).train(), random_ids(2, 5, "meta")
    for labels in ({"labels": ids, "num_items_in_batch": ids.sum()}, {"shift_labels": ids, "logits_to_keep": 1}):
        model(ids, torch.ones_like(ids), position_ids=ids, **labels).loss.backward()
    assert model.lm_head.weight.grad.is_meta
