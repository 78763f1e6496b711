"""The runner, the store and the selection rule, on a toy study."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from operator import itemgetter

import pytest

from evaluation import runner
from evaluation.command import run_command
from evaluation.comparison import Arm, Study, Sweep
from evaluation.hard_tasks import __main__ as hard_tasks
from evaluation.language import __main__ as language
from evaluation.records import add_rows, read_rows, write_rows
from evaluation.runner import Runner
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import commit

TINY = Recipe.for_track("two_hop_small", "gpt2").changed({"hidden_size": 8}, steps=2, batch_size=2, evaluations=0)
CENTRED = TINY.changed(learning_rate=1.0)


def toy(**arms):
    return Study("toy", lambda name: arms)


def run(study, folder, **options):
    Runner(study, [{"name": "any"}], folder, **options).train()
    return study.comparisons(folder)[0]


@pytest.fixture
def trained(monkeypatch):
    """The recipes that were run. None is really trained: a score is best at the rate `trained.best_rate`."""

    class Trained(list):
        best_rate = 1.0

    def train(job):
        recipes.append(job.recipe)
        scores = {"accuracy": -abs(job.recipe.learning_rate - recipes.best_rate)}
        return job.labels | {"recipe": asdict(job.recipe), "metrics": scores, "validation": scores}

    recipes = Trained()
    monkeypatch.setattr(runner, "train", train)
    return recipes


@pytest.mark.parametrize(("best", "chosen", "trials"), [(1, 1, 3), (0.25, 0.25, 5), (2, 2, 4), (100, 8, 5)])
def test_a_sweep_grows_where_an_end_is_best_and_its_winner_is_not_trained_twice(
    best, chosen, trials, trained, tmp_path
):
    trained.best_rate = best
    found = run(toy(a=Arm("A", CENTRED, (42, 7), Sweep(CENTRED, 2.0))), tmp_path)
    assert [x.seed for x in trained] == [42] * trials + [7]
    assert [row["recipe"]["learning_rate"] for row in found.runs("a")] == [chosen, chosen]


def test_only_missing_runs_are_made_unless_all_are_redone(trained, tmp_path):
    study = toy(a=Arm("A", TINY, (1, 2, 3)))
    run(study, tmp_path)
    write_rows(study.path(tmp_path), read_rows(study.path(tmp_path))[:2])
    run(study, tmp_path)
    assert [x.seed for x in trained] == [1, 2, 3, 3]
    run(study, tmp_path, redo=True)
    assert len(trained) == 7
    assert len(read_rows(study.path(tmp_path))) == 3


def test_a_changed_recipe_is_run_again_and_its_old_run_is_not_reported(trained, tmp_path):
    run(toy(a=Arm("A", TINY, (1, 2))), tmp_path)
    changed = toy(a=Arm("A", TINY.changed({"dropout": 0.1}), (1,)))
    assert changed.comparisons(tmp_path) == []
    assert [row["recipe"]["model"]["dropout"] for row in run(changed, tmp_path).runs("a")] == [0.1]


def test_new_fields_at_their_defaults_and_settings_without_effect_are_no_change(trained, tmp_path):
    run(study := toy(a=Arm("A", TINY)), tmp_path)
    (row,) = read_rows(study.path(tmp_path))
    del row["recipe"]["schedule"], row["recipe"]["model"]["dropout"]
    row["recipe"]["model"]["max_loops"] = 9  # which GPT-2 does not have
    write_rows(study.path(tmp_path), [row])
    run(study, tmp_path, cuda_graph=False)
    assert len(trained) == 1


def test_every_arm_gets_its_first_seed_before_any_its_second(trained, tmp_path):
    arms = {name: Arm(name, TINY.changed(steps=steps), (1, 2)) for name, steps in zip("abc", (1, 2, 3), strict=True)}
    run(toy(**arms | {"a": replace(arms["a"], priority=0.5)}), tmp_path)
    assert [(x.steps, x.seed) for x in trained] == [(2, 1), (3, 1), (1, 1), (2, 2), (3, 2), (1, 2)]


def test_smoke_runs_neither_stand_in_for_real_ones_nor_join_them(trained, tmp_path):
    study = toy(a=Arm("A", TINY.changed(steps=5)))
    assert run(study, tmp_path, smoke=True, seeds=[1, 42]).smoke
    assert [row["smoke"] for row in run(study, tmp_path).runs("a")] == [False]


def test_a_diverging_rate_loses_the_sweep_and_a_record_names_its_commit(tmp_path):
    recipe = TINY.changed(learning_rate=1e6)
    found = run(study := toy(a=Arm("A", recipe, sweep=Sweep(recipe, 1e9))), tmp_path, smoke=True)
    assert [(x["recipe"]["learning_rate"], x["commit"]) for x in found.runs("a")] == [(0.001, commit())]
    assert [row["metrics"] is None for row in read_rows(study.path(tmp_path))] == [True, True, False]


def test_processes_share_the_runs_and_one_that_fails_loses_no_other(tmp_path, capsys):
    study = toy(bad=Arm("Bad", TINY.changed(learning_rate=1e15)), good=Arm("Good", TINY, (1, 2)))
    with pytest.raises(ChildProcessError, match="1 runs failed"):
        run(study, tmp_path, jobs=2)
    assert "diverged" in capsys.readouterr().err
    assert (
        study.comparisons(tmp_path)[0].values("good")[0] == Training(TINY.changed(seed=1)).run()["metrics"]["accuracy"]
    )
    assert len(read_rows(study.path(tmp_path))) == 2


def test_writers_at_the_same_time_lose_no_row(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: add_rows(tmp_path / "rows.jsonl", [{"id": i}], itemgetter("id")), range(16)))
    assert sorted(row["id"] for row in read_rows(tmp_path / "rows.jsonl")) == list(range(16))


def test_arms_are_timed_in_turns_and_again_when_one_is_new(tmp_path, monkeypatch):
    stepped, study = [], toy(a=Arm("A", TINY), b=Arm("B", TINY.changed({"hidden_size": 12})))
    monkeypatch.setattr(Training, "step", lambda training, _: stepped.append(training.recipe.model.hidden_size))
    for names in (["a"], ["a", "b"], ["b"]):
        Runner(study, [{"name": "any"}], tmp_path, smoke=True).time(names)
    assert stepped == [8] * 6 + [8] * 5 + [12] * 5 + [8, 12]
    assert [row["arm"] for row in read_rows(study.path(tmp_path))] == ["a", "b"]


def test_switches_work_bare_and_with_a_value(monkeypatch):
    def main(text: str, smoke: bool = False, decode: bool = True, redo: bool = False):
        given.append((text, smoke, decode, redo))

    given = []
    monkeypatch.setattr(sys, "argv", ["any", "--smoke", "book.txt", "--decode", "false", "--redo"])
    run_command("any", main)
    assert given == [("book.txt", True, False, True)]


@pytest.mark.parametrize(
    ("main", "words", "cause"),
    [
        (language.main, ["poems", "book.txt"], "no setting 'poems'"),
        (hard_tasks.main, ["--only", "[mqar]"], "no experiment 'mqar'"),
        (hard_tasks.main, ["--arms", "[lstm]"], "no arm 'lstm'"),
        (hard_tasks.main, ["--jobs", "0"], "--jobs must be at least 1"),
    ],
)
def test_mistakes_get_one_line(main, words, cause, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["any", *words])
    with pytest.raises(SystemExit, match=cause):
        run_command("any", main)
