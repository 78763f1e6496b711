from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

from evaluation.equal_state import __main__ as equal_state
from evaluation.equal_state.definition import SHAPES, arms, peer_state_bytes, train_and_validate
from evaluation.records import read_rows
from tricore_hf.data.tasks.task import HELD_OUT_SAMPLES
from tricore_hf.train.loop import Training
from tricore_hf.train.models import build_config
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import describe_model


def build(model):
    return AutoModelForCausalLM.from_config(build_config(model, 16, vocab_size=8))


def layer_state(layer):
    """The numbers in one layer's matrices and in its convolution's earlier inputs, by Transformers' own sizes."""
    if hasattr(layer, "ssm_state_size"):
        matrices = layer.num_heads * layer.head_dim * layer.ssm_state_size
    else:
        matrices = layer.num_v_heads * layer.head_k_dim * layer.head_v_dim
    return matrices, layer.conv1d.in_channels * (layer.conv1d.kernel_size[0] - 1)


@pytest.mark.parametrize("track", SHAPES)
def test_each_peer_fills_our_state_and_gets_our_training_and_sweep(track):
    found = arms(track)
    ours = found["tricore"]
    budget = describe_model(build(ours.recipe.model))["state_bytes"]
    for peer in map(found.get, SHAPES[track]):
        layers = [layer_state(x) for x in build(peer.recipe.model).modules() if hasattr(x, "conv1d")]
        matrices, convolutions = (4 * sum(x) for x in zip(*layers, strict=True))
        assert peer_state_bytes(peer.recipe.model) == (matrices, convolutions)
        assert 0.94 * budget < matrices <= budget
        assert replace(peer.recipe, model=ours.recipe.model) == ours.recipe
        assert replace(peer.sweep, recipe=ours.recipe) == ours.sweep
        assert peer.sweep.recipe == peer.recipe


def test_mqars_rate_is_chosen_on_other_samples_than_are_reported(monkeypatch):
    training = Training(Recipe.for_track("mqar").changed({"hidden_size": 8, "head_dim": 8}, task={"vocabulary": 1024}))
    monkeypatch.setattr(training, "run", dict)
    monkeypatch.setitem(HELD_OUT_SAMPLES, "validation", 4)
    splits, held_out = [], type(training.source.task).held_out
    monkeypatch.setattr(
        type(training.source.task), "held_out", lambda x, split, *_: splits.append(split) or held_out(x, split)
    )
    assert "mean_accuracy" in train_and_validate(training)["validation"]
    assert splits == ["validation"] * 8


def test_a_peer_is_swept_trained_longer_and_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(HELD_OUT_SAMPLES, "test", 64)
    equal_state.main(tmp_path, tracks=["mutation"], arms=["gated_deltanet"], seeds=[42], smoke=True)
    *sweep, longer = read_rows(tmp_path / "equal_state.jsonl")
    best = max(sweep, key=lambda row: row["validation"]["accuracy"])
    assert (len(sweep), longer["recipe"]["learning_rate"]) == (3, best["recipe"]["learning_rate"])
    page = (tmp_path / "pages" / "equal_state.md").read_text()
    assert (
        f"| 4,608 | 1,728 | 5 | {best['recipe']['learning_rate']} | 1 | **{100 * best['metrics']['accuracy']:.2f}**"
        in page
    )
