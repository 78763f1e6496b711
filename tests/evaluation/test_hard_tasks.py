import pytest
import torch

from evaluation.hard_tasks import __main__ as hard_tasks
from evaluation.hard_tasks.experiments import experiments
from evaluation.hard_tasks.ideal_memory import recall
from evaluation.hard_tasks.report import runs_by_name
from evaluation.records import RESULTS, read_rows
from tricore_hf.data.tasks.mqar import Mqar
from tricore_hf.train.recipe import Recipe


def test_an_experiment_runs_once_and_is_reported(tmp_path, monkeypatch):
    short = experiments()["no_roles_infix"][0].changed({"hidden_size": 32}, steps=2, batch_size=2)
    monkeypatch.setattr(hard_tasks, "experiments", lambda: {"no_roles_infix": (short, (7,))})
    for _ in range(2):
        hard_tasks.main(tmp_path)
    (row,) = read_rows(tmp_path / "hard_tasks.jsonl")
    assert f"| 7 | {100 * row['metrics']['accuracy']:.2f} |" in (tmp_path / "results.md").read_text()
    with pytest.raises(ValueError, match="no experiment 'mqar'"):
        hard_tasks.main(tmp_path, only=["mqar"])


def test_the_committed_records_are_runs_of_the_shipped_recipes():
    recorded = runs_by_name(RESULTS)
    for name, (recipe, seeds) in experiments().items():
        wanted = [recipe.changed(seed=x, evaluations=0, mixed_precision=recipe.mixed_precision or "no") for x in seeds]
        assert [Recipe.from_dict(row["recipe"]) for row in recorded[name]] == wanted


def test_the_ideal_memory_is_exact_with_codes_that_do_not_overlap(monkeypatch):
    monkeypatch.setattr("evaluation.hard_tasks.ideal_memory._QUERIES", 256)
    task, codes = Mqar(tokens=32, pairs=4, vocabulary=16), torch.eye(16)
    assert recall(task, codes, rate=1.0, writes_filler=False) == 1
    assert recall(task, codes, rate=1.0, writes_filler=True) < 0.95
