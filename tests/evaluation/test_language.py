from dataclasses import replace

import pytest

from evaluation import runner
from evaluation.language import __main__ as language
from evaluation.language.definition import PEERS, SETTINGS, arms, train_and_read_longer
from evaluation.records import read_rows
from tests.train.conftest import TEXT
from tricore_hf.train.loop import Training
from tricore_hf.train.models import count_parameters
from tricore_hf.train.presets import load_recipe


def parameters(recipe, vocab_size=257):
    return count_parameters(recipe.model, recipe.context, vocab_size)


@pytest.mark.parametrize(
    ("name", "vocab_size", "most"),
    [("text_cpu", 257, 0.9e6), ("text_gpu", 257, 3.4e6), ("text_pretrain", 50257, 128e6)],
)
def test_each_text_recipe_has_a_gpt2_twin(name, vocab_size, most):
    ours, twin = (load_recipe(x, text="book.txt") for x in (name, f"{name}_gpt2"))
    assert replace(twin, model=ours.model, learning_rate=ours.learning_rate) == ours
    assert twin.model.architecture == "gpt2"
    assert parameters(twin, vocab_size) == pytest.approx(parameters(ours, vocab_size), rel=0.05)
    assert 0.9 * most < parameters(ours, vocab_size) < most


@pytest.mark.parametrize("name", SETTINGS)
def test_the_peers_have_our_size_budget_and_sweep(name):
    found = arms(name, "full", "any", 10**6, text="book.txt", validation_text=None, precision="bf16")
    ours = found["tricore"]
    for peer in map(found.get, PEERS):
        assert parameters(peer.recipe) == pytest.approx(parameters(ours.recipe), rel=0.05)
        assert replace(peer.recipe, model=ours.recipe.model, compile=False) == ours.recipe
        assert replace(peer.sweep.recipe, model=ours.recipe.model, compile=False) == ours.sweep.recipe


def test_rates_are_chosen_away_from_the_reported_text(tmp_path, monkeypatch):
    (text := tmp_path / "book.txt").write_text(TEXT + "Z" * 500, encoding="utf-8")  # Z is only in the last 10%
    trainings = []
    monkeypatch.setattr(runner, "Training", lambda recipe: trainings.append(Training(recipe)) or trainings[-1])
    language.main("books", str(text), output_dir=tmp_path / "new", arms=["tricore", "half"], size="cpu", smoke=True)

    *sweep, run, half, timing = read_rows(path := tmp_path / "new" / "language.jsonl")
    assert sorted(x["recipe"]["learning_rate"] for x in sweep) == [0.003, 0.006, 0.012]
    best = min(sweep, key=lambda x: x["metrics"]["loss"])["recipe"]["learning_rate"]
    assert run["recipe"] == half["recipe"] | {"steps": 2 * half["recipe"]["steps"], "learning_rate": best}
    sees_z = [any(ord("Z") in x.read()["id"] for x in training.source.splits.values()) for training in trainings]
    assert sees_z == [False] * 3 + [True] * 3
    assert [x["context"] for x in run["by_context"]] == [16, 32, 64, 128, 256, 512]
    assert timing["step_seconds"] > 0
    assert str(tmp_path) not in path.read_text()
    assert f"{run['metrics']['loss']:.3f}" in (tmp_path / "new" / "pages" / "language.md").read_text()


def test_the_best_step_is_scored_on_all_the_held_out_text(tmp_path):
    (text := tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")
    training = Training(load_recipe("text_cpu_gpt2", text=str(text), steps=4, batch_size=2, evaluations=2))
    training.source.quick_validation_tokens = 20
    row = train_and_read_longer(training, best_step=True)
    assert row["best_loss"] == row["metrics"]["loss"]
