import math
import random
from functools import partial

import pytest

from evaluation.logs import __main__ as logs
from evaluation.logs import baselines
from evaluation.records import read_rows
from evaluation.streams import __main__ as streams


def test_detection_counts_ties_as_one_threshold():
    found = logs.detection([3, 2, 2, 1], [True, True, False, False])
    assert found == pytest.approx({"auroc": 3.5 / 4, "average_precision": (1 + 2 / 3) / 2})


@pytest.mark.parametrize("start", [b"", b"ab", b"zz"])
def test_the_ngram_models_chances_sum_to_one(start):
    cost = baselines.ngram(3, 0.75, [b"abc\n", b"abd\n", b"abc\n", b"cab\n"])
    assert math.fsum(2 ** (cost(start) - cost(start + bytes([x]))) for x in range(256)) == pytest.approx(1)


def test_the_log_study_hides_the_labels_and_finds_a_plain_alert(tmp_path, monkeypatch):
    chance, seen = random.Random(0), []
    lines = [f"- 1 2 3 4 5 RAS APP INFO job {chance.randrange(1000)} has finished" for _ in range(120)]
    lines[5] = lines[100] = "LABEL 1 2 3 4 5 RAS APP FATAL %&?! #kernel (panic)"
    (log := tmp_path / "log").write_text("\n".join(lines))
    monkeypatch.setattr(logs, "VIEWS", {"whole line": logs.VIEWS["whole line"]})
    tiny = {"hidden_size": 16, "num_hidden_layers": 1}
    monkeypatch.setattr(logs, "load_recipe", partial(logs.load_recipe, model=tiny, mixed_precision="no"))
    score = logs.tricore_bits
    monkeypatch.setattr(logs, "tricore_bits", lambda *given: seen.extend(given[0] + given[1]) or score(*given))
    logs.main(log, tmp_path, seeds=[0], steps=2)
    assert [x for x in seen if "FATAL" in x] == [lines[100].removeprefix("LABEL ") + "\n"]
    assert [x["auroc"] for x in read_rows(tmp_path / "logs.jsonl") if x["method"] != "TriCore"] == [1, 1, 1]
    assert "| whole line | TriCore | 2 steps |" in (tmp_path / "logs.md").read_text("utf-8")


def test_the_costs_of_streams_are_measured_and_drawn(tmp_path):
    streams.main(tmp_path, smoke=True)
    rows = read_rows(tmp_path / "streams.jsonl")
    assert next(x["gap"] for x in rows if x["part"] == "agreement") < 1e-4
    assert rows[-1]["bytes"] == 4 * 2 * 2 * 8 * 128 * 4  # streams, layers, keys and values, tokens, width, bytes
    assert (tmp_path / "streams.md").read_text("utf-8").count("\n## ") == 4
