"""Every way of differentiating or batching the model is right, or raises."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from tests.model.helpers import NEEDS_NO_IDS, assert_close, make_backend_model, make_model


def dual(function, x, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent


TRANSFORMS = {
    "jvp": lambda f, x, v: func.jvp(f, (x,), (v,))[1],
    "jvp without gradients": torch.no_grad()(lambda f, x, v: func.jvp(f, (x,), (v,))[1]),
    "dual tensors": dual,
    "dual tensors without gradients": torch.no_grad()(dual),
    "jacfwd": lambda f, x, v: func.jacfwd(f)(x),
    "jacrev": lambda f, x, v: func.jacrev(f)(x),
    "hessian-vector product": lambda f, x, v: func.jvp(func.grad(lambda y: f(y).square().sum()), (x,), (v,))[1],
    "vmap without gradients": torch.no_grad()(lambda f, x, v: func.vmap(f)(torch.stack([x, v]))),
    "per-sample gradients": lambda f, x, v: func.vmap(func.grad(lambda y: f(y).square().sum()))(torch.stack([x, v])),
}


def model_as_function(model):
    weight = model.lm_head.weight
    x, direction = torch.randn(2, 1, 4, 10).to(weight)
    return lambda embeddings: model(inputs_embeds=embeddings).logits[0, -1], x, direction


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_kernels_backends_give_what_torch_does(device, transform, monkeypatch):
    arguments = model_as_function(make_backend_model(device, **NEEDS_NO_IDS))
    actual = transform(*arguments)
    monkeypatch.setenv("TRICORE_BACKEND", "torch")
    assert_close(actual, transform(*arguments))


def test_a_forward_derivative_is_the_slope():
    function, x, direction = model_as_function(make_model(**NEEDS_NO_IDS))
    slope = (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6
    assert_close(func.jvp(function, (x,), (direction,))[1], slope, torch.float32)


def test_backward_passes_in_a_batch():
    function, x, _ = model_as_function(make_model(**NEEDS_NO_IDS))
    assert_close(torch.autograd.functional.jacobian(function, x, vectorize=True), func.jacfwd(function)(x))


def test_a_second_backward_pass_through_the_kernels_raises():
    function, x, direction = model_as_function(make_model(**NEEDS_NO_IDS))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        torch.autograd.functional.jvp(function, x, direction)
