"""Every way of taking a step follows the same loss."""

import pytest
import torch

from tests.conftest import HAS_GPU
from tricore_hf.train import hardware
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe

SMALL = Recipe.for_track("infix").changed({"hidden_size": 32, "num_heads": 2}, steps=8, batch_size=4, task={"nops": 0})


def losses(recipe):
    training = Training(recipe)
    return [training.step(index).item() for index in range(recipe.steps)]


@pytest.mark.parametrize("change", [{"gradient_accumulation_steps": 4}, {"gradient_checkpointing": True}], ids=str)
def test_saving_memory_changes_nothing(change):
    assert losses(SMALL.changed(**change)) == pytest.approx(losses(SMALL), rel=1e-4)


@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_kernels_follow_the_torch_backends_loss(backend, monkeypatch):
    if backend == "numba" and HAS_GPU:
        pytest.skip("training would be on the GPU")
    recipe = SMALL.changed(steps=40 if HAS_GPU else 4, batch_size=32 if HAS_GPU else 1, cuda_graph=False)
    monkeypatch.setenv("TRICORE_BACKEND", "torch")
    expected = losses(recipe)
    monkeypatch.setenv("TRICORE_BACKEND", backend)
    assert losses(recipe) == pytest.approx(expected, rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["tricore", "gpt2"])
@pytest.mark.parametrize(
    "change",
    [{}, {"compile": True}, {"mixed_precision": "bf16"}, {"optimizer": "muon"}, {"curriculum": [{"nops": 2}]}],
    ids=str,
)
def test_a_cuda_graph_follows_the_plain_loss(architecture, change):
    recipe = SMALL.changed({"architecture": architecture}, steps=20, **change)
    assert Training(recipe).stepper.graphed
    tolerance = 2e-2 if change.keys() & {"mixed_precision", "optimizer"} else 1e-3  # Muon works in bf16
    assert losses(recipe) == pytest.approx(losses(recipe.changed(cuda_graph=False, compile=False)), rel=tolerance)


@pytest.mark.parametrize(("width", "tokens", "expected"), [(32, 1024, "no"), (128, 64, "no"), (128, 256, "bf16")])
def test_bf16_is_chosen_where_the_products_outweigh_the_conversions(monkeypatch, width, tokens, expected):
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda _: True)
    recipe = Recipe(text="text.txt", batch_size=1, context=tokens).changed({"hidden_size": width})
    assert hardware.with_precision(recipe, torch.device("cpu")).mixed_precision == expected
