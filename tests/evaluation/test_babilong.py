"""BABILong's builder and study, on a few made-up stories in bAbI's format."""

import random
import re
import shlex
from pathlib import Path

import pytest

from evaluation.babilong import scoring
from evaluation.babilong.__main__ import main as run_study
from evaluation.babilong.definition import READER, TASKS, arms
from evaluation.babilong.report import with_interval
from evaluation.records import DOCS, read_rows
from tests.train.example_rows import PROSE
from training import babilong
from tricore_hf.cli import main as tricore
from tricore_hf.data.babilong import questions, samples, training_samples
from tricore_hf.train.models import count_parameters

PEOPLE, PLACES = ["Mary", "John", "Sandra"], ["garden", "kitchen", "office", "hallway"]


def story(draw):
    lines, places = [], {}
    for _ in range(2):
        for _ in range(3):
            name = draw.choice(PEOPLE)
            places[name] = draw.choice(PLACES)
            lines.append(f"{name} went to the {places[name]}.")
        asked = draw.choice(list(places))
        lines.append(f"Where is {asked}? \t{places[asked]}\t1")
    return "".join(f"{number} {line}\n" for number, line in enumerate(lines, 1))


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(babilong, "training_samples", lambda babi, task, _: training_samples(babi, task, 200))
    Path("BABI").mkdir()
    draw = random.Random(0)
    for name in ("qa1_single-supporting-fact_train.txt", "qa1_test.txt", "qa10_train.txt"):
        Path("BABI", name).write_text("".join(story(draw) for _ in range(40)))
    Path("BOOKS").write_text(PROSE)
    Path("HELD_OUT_BOOKS").write_text("".join(f"It rained {i} times. " for i in range(4000)))


def solve(text, question):
    return re.findall(rf"{question.split()[-1][:-1]} went to the (\w+)", text)[-1]


def test_the_splits_are_apart_and_renamed_copies_stay_right():
    train, validation, test = (questions("BABI", "qa1", x) for x in ("train", "validation", "test"))
    assert (len(validation), len(test), {len(x.facts) for x in test}) == (8, 80, {3, 6})
    rows = list(training_samples("BABI", "qa1", renamed=2000))
    assert len({x["input"] for x in rows}) > 10 * len(train)
    assert all(solve(x["input"], x["question"]) == x["target"] for x in rows)
    assert not {(x["input"], x["question"]) for x in rows} & {(" ".join(x.facts), x.question) for x in validation}


def test_samples_hide_the_facts_in_order_in_text_that_does_not_repeat():
    short, long = (list(samples("BABI", "qa1", "test", "HELD_OUT_BOOKS", tokens, 6)) for tokens in (0, 20_000))
    for alone, buried in zip(short, long, strict=True):
        assert buried | {"input": " ".join(re.sub(r"It rained \d+ times\.", "", buried["input"]).split())} == alone
        assert 79_950 < len(buried["input"]) <= 80_000
        assert len(days := re.findall(r"\d+", buried["input"])) == len(set(days))
    assert list(samples("BABI", "qa1", "test", "HELD_OUT_BOOKS", 20_000, 6, first=4)) == long[4:]
    with pytest.raises(ValueError, match="so that none repeats"):
        next(samples("BABI", "qa1", "test", "HELD_OUT_BOOKS", 30_000))


def test_the_guide_runs_with_fewer_steps_and_samples(capsys):
    page, shorter = (DOCS / "babilong.md").read_text("utf-8"), ["--steps=2", "--evaluations=0", "--batch_size=1"]
    for words in map(shlex.split, re.search(r"```bash\n(.*?)```", page, re.S)[1].replace("200", "1").splitlines()):
        babilong.main(words[3:]) if words[0] == "python" else tricore(words[1:] + shorter * (words[1] == "train"))
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert re.search(r"commonest_answer +100.00%\nloss.*\nWhere is \w+\? \w+ 15\d\d\d\n$", capsys.readouterr().out)


def test_every_arm_is_within_the_budget():
    found = {task: arms(task, "examples", "books") for task in (*TASKS, READER)}
    assert [len(x) for x in found.values()] == [5, 13, 1, 1, 1, 1]
    sizes = [count_parameters(x.recipe.model, 2048, 4096) for x in found["qa2"].values()]
    assert max(sizes) < 1.5 * min(sizes) < 2_000_000


def test_a_stopped_study_goes_on_within_a_cell(monkeypatch):
    def run():
        run_study(Path("BABI"), "BOOKS", "HELD_OUT_BOOKS", tasks=["qa1"], arms=["tricore"], smoke=True)

    scored = []

    def right_until_stopped(model, tokenizer, group):
        scored.extend(group)
        if len(scored) == 4:
            raise KeyboardInterrupt
        return {"exact_match": 1.0}

    monkeypatch.setattr(scoring, "_TOKENS_PER_STORE", 1)
    monkeypatch.setattr(scoring, "score_model", right_until_stopped)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    with pytest.raises(KeyboardInterrupt):
        run()
    run()
    assert (len(scored), scored[3]) == (5, scored[4])
    assert len(read_rows(Path("runs/babilong/babilong.jsonl"))) == 1
    page = Path("runs/babilong/pages/babilong.md").read_text("utf-8")
    assert "| 2/2 (34–100) | 2/2 (34–100) |\n" in page
    assert "validation stories" in page
    assert with_interval({"correct": 19, "samples": 20}) == "19/20 (76–99)"
    with pytest.raises(ValueError, match="which training reads"):
        run_study(Path("BABI"), "BOOKS", "BOOKS")
