import torch

from evaluation.hard_tasks import __main__ as hard_tasks
from evaluation.hard_tasks.ideal_memory import recall
from evaluation.records import read_rows
from tricore_hf.data.tasks.mqar import Mqar
from tricore_hf.data.tasks.task import HELD_OUT_SAMPLES


def test_an_experiment_runs_once_and_is_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(HELD_OUT_SAMPLES, "test", 64)
    for _ in range(2):
        hard_tasks.main(tmp_path, only=["no_roles_infix"], seeds=[7], smoke=True)
    (row,) = read_rows(tmp_path / "hard_tasks.jsonl")
    assert f"| 1 | {100 * row['metrics']['accuracy']:.2f} |" in (tmp_path / "pages" / "hard_tasks.md").read_text()


def test_the_ideal_memory_is_exact_with_codes_that_do_not_overlap(monkeypatch):
    monkeypatch.setattr("evaluation.hard_tasks.ideal_memory._QUERIES", 256)
    task, codes = Mqar(tokens=32, pairs=4, vocabulary=16), torch.eye(16)
    assert recall(task, codes, rate=1.0, writes_filler=False) == 1
    assert recall(task, codes, rate=1.0, writes_filler=True) < 0.95
