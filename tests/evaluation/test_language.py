from dataclasses import replace
from itertools import groupby

import pytest

from evaluation.language import __main__ as language
from evaluation.language import runner
from evaluation.language.results import comparisons
from evaluation.language.settings import PEERS, SETTINGS, arm_recipe, tricore_recipe
from evaluation.recipes import read_recipe
from evaluation.records import RESULTS, read_rows, write_rows
from evaluation.sweep import best_rate
from tests.train.conftest import TEXT
from tricore_hf.train.loop import Training
from tricore_hf.train.models import count_parameters


def parameters(recipe, vocab_size=257):
    return count_parameters(recipe.model, recipe.context, vocab_size)


@pytest.mark.parametrize(
    ("name", "vocab_size", "most"),
    [("text_cpu", 257, 0.9e6), ("text_gpu", 257, 3.4e6), ("text_pretrain", 50257, 128e6)],
)
def test_each_text_recipe_has_a_gpt2_twin(name, vocab_size, most):
    ours, twin = (read_recipe(x, "--text=book.txt") for x in (name, f"{name}_gpt2"))
    assert vars(twin) | {"model": ours.model, "learning_rate": ours.learning_rate} == vars(ours)
    assert twin.model.architecture == "gpt2"
    assert parameters(twin, vocab_size) == pytest.approx(parameters(ours, vocab_size), rel=0.05)
    assert 0.9 * most < parameters(ours, vocab_size) < most


@pytest.mark.parametrize("name", SETTINGS)
def test_the_peers_have_our_size_and_budget(name):
    ours = tricore_recipe(SETTINGS[name]["full"], "book.txt", None)
    for peer in (arm_recipe(ours, arm) for arm in PEERS):
        assert parameters(peer) == pytest.approx(parameters(ours), rel=0.05)
        assert vars(peer) | {"model": ours.model, "compile": False} == vars(ours)


def test_rates_are_chosen_away_from_the_reported_text_and_no_run_is_repeated(tmp_path, monkeypatch):
    (text := tmp_path / "book.txt").write_text(TEXT + "Z" * 500, encoding="utf-8")  # Z is only in the last 10%
    trainings = []
    monkeypatch.setattr(runner, "Training", lambda recipe: trainings.append(Training(recipe)) or trainings[-1])
    settings = {"output_dir": tmp_path / "new", "arms": ["tricore", "half"], "size": "cpu", "smoke": True}
    language.main("books", str(text), **settings)

    *sweep, run, half, timing = rows = read_rows(path := tmp_path / "new" / "language.jsonl")
    assert [x["recipe"]["learning_rate"] for x in sweep] == [0.003, 0.006, 0.012]
    best = min(sweep, key=lambda x: x["metrics"]["loss"])["recipe"]["learning_rate"]
    assert run["recipe"] == half["recipe"] | {"steps": 2 * half["recipe"]["steps"], "learning_rate": best}
    sees_z = [any(ord("Z") in x.read()["id"] for x in training.source.splits.values()) for training in trainings]
    assert sees_z == [False] * 3 + [True] * 3
    assert [x["context"] for x in run["by_context"]] == [16, 32, 64, 128, 256, 512]
    assert timing["step_seconds"] > 0
    assert str(tmp_path) not in path.read_text()
    assert f"{run['metrics']['loss']:.3f}" in (tmp_path / "new" / "results.md").read_text()

    write_rows(path, [row for row in rows if row is not half])
    trainings.clear()
    language.main("books", str(text), **settings)
    assert [training.recipe.steps for training in trainings] == [half["recipe"]["steps"]]


def test_arms_are_timed_in_turns_and_again_when_one_is_new(tmp_path, monkeypatch):
    (text := tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")
    stepped = []
    monkeypatch.setattr(Training, "step", lambda training, _: stepped.append(training.recipe.model.max_loops))
    study = runner.LanguageStudy(path := tmp_path / "rows.jsonl", "books", "cpu", str(text), None, "bf16", True)
    study.time(["tricore"])
    stepped.clear()
    study.time(["tricore", "hops"])
    study.time(["hops"])
    assert [hops for hops, _ in groupby(stepped)] == [0, 2, 0, 2]
    assert [row["arm"] for row in read_rows(path)] == ["tricore", "tricore", "hops"]


def test_runs_of_an_outdated_model_are_not_reported(tmp_path):
    run = comparisons(RESULTS)[0].runs("tricore")[0]
    outdated = run | {"recipe": run["recipe"] | {"seed": 1, "model": run["recipe"]["model"] | {"lookback": False}}}
    write_rows(tmp_path / "language.jsonl", [run, outdated, run | {"arm": "renamed"}])
    assert [x.rows for x in comparisons(tmp_path)] == [[run]]


def test_runs_at_an_earlier_rate_and_shorter_sweeps_are_not_mixed_in(tmp_path):
    committed = comparisons(RESULTS)[0]
    run, sweep = committed.runs("tricore")[0], committed.sweep("tricore")
    earlier_run = run | {"recipe": run["recipe"] | {"seed": 1, "learning_rate": 0.5}}
    shorter = sweep[0] | {"recipe": sweep[0]["recipe"] | {"steps": 9, "learning_rate": 0.5}}
    write_rows(tmp_path / "language.jsonl", [shorter, earlier_run, *reversed(sweep), run])
    (found,) = comparisons(tmp_path)
    assert (found.runs("tricore"), found.sweep("tricore")) == ([run], sweep)


def test_each_precision_has_a_table_of_its_own(tmp_path):
    run = comparisons(RESULTS)[0].runs("tricore")[0]
    exact = run | {"recipe": run["recipe"] | {"mixed_precision": "no"}}
    write_rows(tmp_path / "language.jsonl", [run, exact])
    assert {x.title: x.rows for x in comparisons(tmp_path)} == {"nanogpt_cpu": [run], "nanogpt_cpu, in fp32": [exact]}


@pytest.mark.parametrize(("lowest_at", "found"), [(1.0, 1.0), (0.25, 0.25), (4.0, 4.0), (100.0, 8.0)])
def test_a_sweep_grows_where_an_end_is_best(lowest_at, found):
    assert best_rate(lambda rate: abs(rate - lowest_at), centre=1.0, factor=2.0) == found


def test_a_diverging_rate_loses_the_sweep_and_the_best_step_is_scored_on_all_the_text(tmp_path, monkeypatch):
    (text := tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")
    setting = replace(SETTINGS["nanogpt_cpu"]["cpu"], reports_best_step=True)
    monkeypatch.setitem(SETTINGS["nanogpt_cpu"], "cpu", setting)
    monkeypatch.setattr(runner, "best_rate", lambda loss_at, *_: min((1e30, 0.006), key=loss_at))
    monkeypatch.setattr(runner.TextSource, "quick_validation_tokens", 20)
    language.main("nanogpt_cpu", str(text), output_dir=tmp_path, size="cpu", arms=["gpt2"], timing=False, smoke=True)
    run = read_rows(tmp_path / "language.jsonl")[-1]
    assert run["recipe"]["learning_rate"] == 0.006
    assert run["best_loss"] == run["metrics"]["loss"]
    assert "1e+30: diverged" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize(("setting", "arms", "cause"), [("poems", None, "no setting"), ("books", ["lstm"], "no arm")])
def test_unknown_names_are_refused(setting, arms, cause):
    with pytest.raises(ValueError, match=cause):
        language.main(setting, "book.txt", arms=arms)


def test_the_committed_records_have_every_arm_as_it_is_defined():
    found = comparisons(RESULTS)
    assert {x.first["setting"] for x in found} == set(SETTINGS)
    for comparison in found:
        first = comparison.first
        setting = SETTINGS[first["setting"]][first["size"]]
        base = tricore_recipe(setting, first["recipe"]["text"], first["recipe"]["validation_text"])
        for arm in setting.arms:
            recipe = runner.Recipe.from_dict(comparison.runs(arm)[0]["recipe"])
            assert recipe == arm_recipe(base, arm).changed(learning_rate=recipe.learning_rate)
            assert comparison.step_seconds(arm)
