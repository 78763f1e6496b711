"""On a CPU, some layers are joined into one product or go through oneDNN, unless anything could tell."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.model.helpers import FLAGS, TEXT_BLOCK, assert_close, gradients, make_model, random_ids
from tricore_hf import linear_tricore

LAYERS = ["write_gate", "trace_gate.up", "gate_offset_proj", "router"]


@pytest.mark.parametrize("settings", [{}, TEXT_BLOCK | {"max_loops": 0}, *({x: False} for x in FLAGS)], ids=str)
def test_training_computes_what_evaluation_does(settings):
    model, ids = make_model(**settings), random_ids(2, 9)
    results = [gradients(model, model.train(mode)(ids, labels=ids).loss) for mode in (True, False)]
    assert_close(*results)


def test_training_takes_three_products_fewer(monkeypatch):
    model, linear, counts = make_model(num_hidden_layers=1), functional.linear, {True: 0, False: 0}

    def counted(*arguments):
        counts[model.training] += 1
        return linear(*arguments)

    monkeypatch.setattr(functional, "linear", counted)
    for mode in counts:
        model.train(mode)(random_ids(1, 3))
    assert counts[True] == counts[False] - 3


def replace_forward(module, note):
    forward = module.forward
    module.forward = lambda x: note(module) or forward(x)


def subclass(module, note):
    base = type(module)
    module.__class__ = type("Watched", (base,), {"forward": lambda self, x: note(self) or base.forward(self, x)})


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "watch",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        pytest.param(lambda _, note: nn.modules.module.register_module_forward_hook(note), id="global hook"),
        replace_forward,
        subclass,
    ],
)
def test_a_layer_that_is_watched_is_called(name, watch):
    model, ids, called = make_model(num_hidden_layers=1).train(), random_ids(1, 3), []
    module = model.model.layers[0].get_submodule(name)
    handle = watch(module, lambda x, *_: called.append(x))
    try:
        model(ids, labels=ids).loss.backward()
    finally:
        if handle is not None:
            handle.remove()
    assert called.count(module) == 1


def test_autocast_keeps_one_copy_of_the_normed_input():
    model, inputs = make_model(dtype=torch.float32, num_hidden_layers=1), []
    for name in ("surprise_proj", "address_proj", *LAYERS):
        model.model.layers[0].get_submodule(name).register_forward_pre_hook(lambda _, x: inputs.extend(x))
    with torch.autocast("cpu", torch.bfloat16):
        model(random_ids(1, 3))
    assert {(x.data_ptr(), x.dtype) for x in inputs} == {(inputs[0].data_ptr(), torch.bfloat16)}


def test_a_cpu_without_bf16_multiplies_a_long_input_in_fp32(monkeypatch):
    monkeypatch.setattr(linear_tricore, "_HAS_BF16", False)
    layer, x, dtypes = nn.Linear(10, 6).bfloat16(), torch.randn(40, 10).bfloat16(), []
    expected, plain = layer(x), functional.linear
    monkeypatch.setattr(functional, "linear", lambda x, *rest: dtypes.append(x.dtype) or plain(x, *rest))
    with torch.no_grad():
        torch.testing.assert_close(linear_tricore.project(layer, x), expected)
    assert dtypes == [torch.float32]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_long_input_takes_onednn_only_where_nothing_can_tell(monkeypatch):
    monkeypatch.setattr(linear_tricore, "_HAS_ONEDNN", True)
    monkeypatch.setattr(linear_tricore, "_SMALLEST_PRODUCT", 0)
    model, ids, calls = make_model(dtype=torch.float32, **TEXT_BLOCK), random_ids(2, 40), []
    expected = model(ids).logits
    model.model.layers[0].out_proj.register_forward_hook(lambda *_: calls.append("hook"))
    monkeypatch.setattr(functional, "linear", lambda x, w, b, f=functional.linear: calls.append("MKL") or f(x, w, b))
    with torch.no_grad():
        assert_close(model(ids).logits, expected)
    assert calls == ["MKL", "hook"]
