from scipy import stats

from evaluation.pages import spread
from evaluation.records import read_rows
from evaluation.study import __main__ as study
from evaluation.study.probes import recall_by_length
from evaluation.study.reference_report import judge_contrast
from tricore_hf.data.tasks.programs import Mutation
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe


def test_a_part_of_the_study_is_probed_and_reported(tmp_path):
    study.main(tmp_path, smoke=True, decode=False, arms=["default"], seeds=[1], longest_recall=200)
    (row,) = read_rows(tmp_path / "tracks.jsonl")
    assert [x["tokens"] for x in row["recall_by_length"]] == [120, 200]
    page = (tmp_path / "pages" / "tracks.md").read_text()
    assert f"| `mutation` | {100 * row['metrics']['accuracy']:.2f} |" in page
    assert "smoke runs" in page
    assert {x.stem for x in (tmp_path / "pages").iterdir()} == {"README", "tracks", "recall"}


def test_recall_lasts_far_beyond_the_training_length():
    training = Training(Recipe.for_track("mutation").changed(steps=120, evaluations=0))
    training.run()
    rows = recall_by_length(training.model.eval(), Mutation(), (120, 3001))
    assert [(row["tokens"], row["state_bytes"]) for row in rows] == [(120, 4608), (3005, 4608)]
    assert min(row["accuracy"] for row in rows) >= 0.99


def test_statistics():
    first, second = [1.0, 2.0, 3.0], [2.0, 6.0, 10.0]
    assert spread(second) == "6.00 ± 4.00"
    # t = -4 / √(17/3), with (17/3)² / (1/18 + 256/18) degrees of freedom
    assert judge_contrast(second, first, 1)[0] == f"p = {2 * stats.t.sf(4 / (17 / 3) ** 0.5, 578 / 257):.2g}"
    assert judge_contrast([100, 100], [25, 25], published_gap=75) == ("no variance", "reproduced")
    assert judge_contrast([100, 100], [80, 80.1], published_gap=75)[1] == "**not reproduced**"
    assert judge_contrast([100, 100, 20], [25, 25, 26], published_gap=75)[1] == "**not reproduced**"
    assert judge_contrast([100], [25, 25], published_gap=75)[1] == "not tested"
