import pytest
from scipy import stats

from evaluation.records import DOCS, RESULTS, read_rows, write_rows
from evaluation.study import __main__ as study
from evaluation.study import runner
from evaluation.study.arms import SEEDS, STUDIED_TRACKS
from evaluation.study.probes import recall_by_length
from evaluation.study.report import crossover
from evaluation.study.statistics import describe_welch, mean_and_deviation, reproduces_contrast, welch
from tricore_hf.data.tasks.programs import Mutation
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe


def test_an_interrupted_study_repeats_no_finished_run(tmp_path, monkeypatch):
    trained = []
    monkeypatch.setattr(runner, "Training", lambda recipe: trained.append(recipe) or Training(recipe))
    settings = {
        "smoke": True,
        "decode": False,
        "tracks": ["two_hop_small"],
        "arms": ["default", "gpt2_long"],
        "seeds": [1],
    }
    study.main(tmp_path, **settings)
    rows = read_rows(tmp_path / "tracks.jsonl")
    assert [row["arm"] for row in rows] == ["default", "gpt2_sweep", "gpt2_sweep", "gpt2_sweep", "gpt2_long"]
    best = max(rows[1:4], key=lambda row: row["validation"]["accuracy"])
    assert rows[-1]["recipe"]["learning_rate"] == best["recipe"]["learning_rate"]

    write_rows(tmp_path / "tracks.jsonl", rows[:-1])
    trained.clear()
    study.main(tmp_path, **settings)
    assert trained == [Recipe.from_dict(rows[-1]["recipe"])]
    assert f"{100 * rows[0]['metrics']['accuracy']:.2f}" in (tmp_path / "results.md").read_text()


def test_the_committed_page_is_what_the_committed_records_give(tmp_path):
    assert study.write_report(RESULTS, tmp_path).read_text() == (DOCS / "results.md").read_text()


def test_recall_lasts_far_beyond_the_training_length():
    training = Training(Recipe.for_track("mutation").changed(steps=120, evaluations=0))
    training.run()
    rows = recall_by_length(training.model.eval(), Mutation(), (120, 3001))
    assert [(row["tokens"], row["state_bytes"]) for row in rows] == [(120, 4608), (3005, 4608)]
    assert min(row["accuracy"] for row in rows) >= 0.99


def test_statistics():
    first, second = [1.0, 2.0, 3.0], [2.0, 6.0, 10.0]
    assert mean_and_deviation(second) == "6.00 ± 4.00"
    # t = -4 / √(17/3), with (17/3)² / (1/18 + 256/18) degrees of freedom
    assert welch(first, second) == pytest.approx(2 * stats.t.sf(4 / (17 / 3) ** 0.5, 578 / 257))
    assert describe_welch([100, 100], [25, 25]) == "undefined: both arms have zero variance"
    assert reproduces_contrast([100, 100], [25, 25], published_gap=75)
    assert not reproduces_contrast([100, 100], [80, 80.1], published_gap=75)
    assert not reproduces_contrast([100, 100, 20], [25, 25, 26], published_gap=75)


def test_the_crossover_is_where_the_lead_becomes_lasting():
    def rows(ours):
        return [
            {"model": model, "context": 2**i, "median": seconds}
            for model, times in (("tricore", ours), ("gpt2", [2, 2, 2, 2]))
            for i, seconds in enumerate(times)
        ]

    assert crossover(rows([1, 3, 1, 1]), "tricore") == 4
    assert crossover(rows([1, 1, 1, 3]), "tricore") is None


def test_smoke_runs_never_join_real_records(tmp_path):
    write_rows(tmp_path / "tracks.jsonl", read_rows(RESULTS / "tracks.jsonl")[:1])
    with pytest.raises(ValueError, match="cannot share"):
        study.main(tmp_path, smoke=True)


def test_the_committed_records_are_the_whole_study(monkeypatch):
    monkeypatch.setattr(runner, "Training", lambda recipe: pytest.fail(f"not recorded: {recipe}"))
    complete = runner.Study(RESULTS / "tracks.jsonl", SEEDS, 1048576, smoke=False)
    for track in STUDIED_TRACKS:
        complete.run_track(track, arms=None)
