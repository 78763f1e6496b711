import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tricore_hf.data.tasks.mqar import Mqar
from tricore_hf.data.tasks.task import answers_of
from tricore_hf.data.tokenizers import task_tokenizer
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe


def assert_keys_are_asked_once(task, samples):
    half, end = task.vocabulary // 2, 2 * task.pairs
    for ids, labels in zip(samples["input_ids"].tolist(), samples["targets"].roll(1, 1).tolist(), strict=True):
        pairs = dict(zip(ids[:end:2], ids[1:end:2], strict=True))
        assert len(ids) == task.tokens
        assert len(set(pairs.values())) == task.pairs
        assert all(0 < key < half <= value < task.vocabulary for key, value in pairs.items())
        asked = [t - 1 for t, label in enumerate(labels) if label != -100]
        assert all(t >= end and t % 2 == 0 for t in asked)
        assert sorted((ids[t], labels[t + 1]) for t in asked) == sorted(pairs.items())


@given(st.integers(1, 9), st.integers(0, 5), st.integers(1, 40))
def test_each_key_is_asked_once_for_its_value(pairs, spare_slots, spare_keys):
    task = Mqar(4 * pairs + 2 * spare_slots, pairs, 2 * (pairs + spare_keys))
    assert_keys_are_asked_once(task, task.sample(4, seed=0))


def test_slots_follow_the_power_law_and_the_filler_gives_nothing_away():
    samples = Mqar(tokens=10, pairs=1, vocabulary=20).sample(40_000, seed=0)
    asked = samples["targets"][:, 2::2] != -100
    weights = torch.tensor([1.0, 2.0, 3.0, 4.0]) ** -0.99
    assert asked.float().mean(0).tolist() == pytest.approx((weights / weights.sum()).tolist(), abs=0.01)
    after_the_key = samples["input_ids"][:, 3::2][asked]
    assert (after_the_key == answers_of(samples)[:, 0]).float().mean().item() == pytest.approx(1 / 20, abs=0.01)


def test_the_benchmarks_shapes_and_words():
    shapes = [(x.tokens, x.pairs) for x in Mqar().scored_shapes().values()]
    assert shapes == [(64, 4), (64, 8), (64, 16), (128, 32), (256, 64), (512, 128), (1024, 256)]
    assert task_tokenizer(Mqar())("k1 v1 k4095 v4096 _").input_ids == [1, 4096, 4095, 8191, 0]


@pytest.mark.parametrize("task", [{"pairs": 65}, {"pairs": 0}, {"tokens": 257}, {"vocabulary": 512}], ids=str)
def test_impossible_shapes_are_refused(task):
    with pytest.raises(ValueError, match="Impossible task"):
        Recipe.for_track("mqar").changed(task=task).tasks()[0].scored_shapes()


def test_the_track_learns_and_is_scored_on_every_shape(monkeypatch):
    monkeypatch.setattr("tricore_hf.data.tasks.mqar.SCORED_SHAPES", ((16, 4), (64, 16)))
    task = {"tokens": 32, "pairs": 8, "vocabulary": 128}
    recipe = Recipe.for_track("mqar").changed({"hidden_size": 64, "head_dim": 32}, task=task, steps=100, evaluations=0)
    metrics = Training(recipe).run()["metrics"]
    assert metrics["accuracy"] > 0.85
    assert 1 / 8 < metrics["floor"] < 0.3
    assert metrics["mean_accuracy"] == (metrics["pairs_4_accuracy"] + metrics["pairs_16_accuracy"]) / 2
    assert metrics["pairs_4_accuracy"] > metrics["pairs_16_accuracy"]
