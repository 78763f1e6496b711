import math
from dataclasses import asdict

import pytest

from evaluation import runner
from evaluation.records import read_rows
from evaluation.time_to_loss import __main__ as time_to_loss
from evaluation.time_to_loss.definition import MODELS, STUDY, SWEPT, TARGET, VOCABULARY, arms
from evaluation.time_to_loss.report import curve, seconds_needed, steps_needed
from tests.train.conftest import TEXT
from tricore_hf.train.models import count_parameters

SETUP = {"text": "a.txt", "validation_text": "b.txt", "precision": "bf16", "corpus": "any", "training_tokens": 10**7}


def test_the_models_have_one_size_and_one_tokenizer():
    recipes = [arms(**SETUP)[f"{model}:{SWEPT}"].recipe for model in MODELS]
    sizes = [count_parameters(x.model, x.context, VOCABULARY) for x in recipes]
    assert sizes == pytest.approx([sizes[0]] * 4, rel=0.05)
    assert {(x.train_tokenizer, x.validation_text) for x in recipes} == {(VOCABULARY, None)}


@pytest.mark.parametrize(("needed", "lengths"), [(900, [640, 1280]), (2000, [1280, 2560]), (3000, [1280, 2560, 5120])])
def test_lengths_are_added_until_they_enclose_the_target(needed, lengths, tmp_path, monkeypatch):
    def train(job):
        scores = {"loss": 1, "bits_per_byte": TARGET - 0.1 * math.log(job.recipe.steps / needed)}
        return job.labels | {"recipe": asdict(job.recipe), "metrics": scores, "validation": scores}

    monkeypatch.setattr(runner, "train", train)
    runner.Runner(STUDY, [SETUP], tmp_path, arms=["gpt2"]).train()
    bits = curve(STUDY.comparisons(tmp_path)[0], "gpt2")
    assert list(bits) == lengths
    assert steps_needed(bits) == pytest.approx(needed)
    assert steps_needed({steps: x for steps, x in bits.items() if x > TARGET}) is None


def test_the_rate_is_chosen_on_one_text_and_the_time_reported_on_the_other(tmp_path, monkeypatch):
    (text := tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    (other := tmp_path / "b.txt").write_text("".join(map(chr, range(0x400, 0x500))) * 2, encoding="utf-8")
    monkeypatch.setattr("evaluation.time_to_loss.definition._lies_towards_the_target", lambda _, n, __: n == 2560)
    for timing in (True, False):
        time_to_loss.main(str(text), str(other), tmp_path, timing=timing, arms=["gpt2"], smoke=True)
    timed, *sweep, longer = read_rows(tmp_path / "time_to_loss.jsonl")
    best = min(sweep, key=lambda row: row["validation"]["loss"])
    assert longer["recipe"]["learning_rate"] == best["recipe"]["learning_rate"]
    assert longer["metrics"]["bits_per_byte"] > 2 * longer["validation"]["bits_per_byte"]  # it has seen no Cyrillic
    assert f"1,280: {best['metrics']['bits_per_byte']:.3f}" in (tmp_path / "pages" / "time_to_loss.md").read_text()

    monkeypatch.setattr("evaluation.time_to_loss.report.steps_needed", lambda bits: 2000 if bits else None)
    assert seconds_needed(STUDY.comparisons(tmp_path)[0]) == {"gpt2": 2000 * timed["step_seconds"]}
