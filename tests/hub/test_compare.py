"""`tricore compare`, and the GPT-2 twin."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.hub.conftest import AWKWARD_NAME, contents
from tests.train.conftest import TEXT, TINY
from tricore_hf import comparison
from tricore_hf.data.tokenizers import byte_tokenizer
from tricore_hf.train.loop import Training
from tricore_hf.train.record import read_record


@pytest.fixture(autouse=True)
def _in_a_folder_of_runs(runs, tmp_path, monkeypatch):
    for name in ("text", "text_gpt2", "track"):
        shutil.copytree(runs / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


def plotted(*names):
    """The y label, and the first run's training curve and validations against tokens."""
    axes = comparison.plot([comparison.read_run(x) for x in names]).axes[0]
    return axes.get_ylabel(), *(x.get_xydata().tolist() for x in axes.lines[:2])


def test_runs_on_the_same_data_stand_in_a_table_and_a_plot(tricore):
    _, *rows, blank, wrote = tricore("compare", "text", "text_gpt2").splitlines()
    for row, name, model in zip(rows, ("text", "text_gpt2"), ("TriCore", "GPT-2"), strict=True):
        record = read_record(name)
        assert row.split()[:4] == [name, model, f"{record['parameters']:,}", "256"]
        assert row.split()[5:7] == [f"{record['metrics'][x]:.4f}" for x in ("bits_per_byte", "loss")]
    assert (blank, wrote) == ("", "Wrote compare.png.")
    history = read_record("text")["history"]
    assert plotted("text", "text_gpt2") == (
        "Loss in nats a token",
        [[128 * x["step"], x["loss"]] for x in history],
        [[128 * x["step"], x["validation"]["loss"]] for x in history],
    )
    tricore("compare", "text")
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")


def test_different_tokenizers_are_compared_in_bits_a_byte(tricore, runs):
    byte_tokenizer().train_new_from_iterator([TEXT], 280).save_pretrained("words")
    tricore("train", "--text", runs / AWKWARD_NAME, "--tokenizer=words", *TINY, "--steps=2", "--output_dir=bpe")
    printed, record = tricore("compare", "bpe", "text"), read_record("bpe")
    assert printed.splitlines()[0].endswith("Seconds  Bits/byte")
    assert "The tokenizers differ" in printed
    assert "NOT COMPARABLE" not in printed
    label, curve, validations = plotted("bpe", "text")
    assert (label, validations[-1][1]) == ("Bits a byte", pytest.approx(record["metrics"]["bits_per_byte"]))
    assert curve[-1][1] == pytest.approx(validations[-1][1], rel=0.1)
    shutil.rmtree("words")
    assert "The tokenizers differ" not in tricore("compare", "bpe", "--twin")


def test_what_makes_a_comparison_unfair_is_said(tricore, runs):
    options = ["--text", runs / AWKWARD_NAME, *TINY, "--steps=1", "--validation_fraction=0.2", "--context=8"]
    tricore("train", *options, "--output_dir=other")
    shutil.copy("other/model.safetensors", "text")
    printed = tricore("compare", "text", "other", "text_gpt2", "track")
    assert "NOT COMPARABLE: these were scored on different held-out data" in printed
    assert ": text and text_gpt2; other; track." in printed
    assert "at least 50.0% in common" in tricore("compare", "text", "other")
    assert "16 for text and text_gpt2; 8 for other" in printed
    assert "The weights in text have changed" in printed


def test_the_twin_matches_the_run_resumes_and_is_reused(tricore, monkeypatch, capsys):
    taken, plain_step = [], Training.step

    def step(training, index):
        taken.append(index)
        if index == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return plain_step(training, index)

    monkeypatch.setattr(Training, "step", step)
    with pytest.raises(SystemExit):
        tricore("compare", "text/", "--twin")
    assert "run the same command again" in capsys.readouterr().err
    printed, files = tricore("compare", "text/", "--twin"), contents(Path("text-twin"))
    assert "learning rate is not tuned" in printed
    assert "NOT COMPARABLE" not in printed
    assert tricore("compare", "text", "text-twin", "--twin").count("GPT-2  ") == 1
    assert (taken, contents(Path("text-twin"))) == ([0, 1], files)
    ours, twin = read_record("text"), read_record("text-twin")
    assert twin["parameters"] == pytest.approx(ours["parameters"], rel=0.03)
    assert twin["recipe"] | {"model": None} == ours["recipe"] | {"model": None}
    assert [twin["recipe"]["model"][x] for x in ("architecture", "hidden_size", "num_hidden_layers")] == ["gpt2", 32, 1]


@pytest.mark.parametrize("holder", ["run", "notes"])
def test_a_twin_replaces_nothing(tricore, holder):
    shutil.copytree("text_gpt2", "text-twin", ignore=shutil.ignore_patterns("run.json" * (holder == "notes")))
    before = contents(Path("text-twin"))
    with pytest.raises(SystemExit, match="is not the twin of text"):
        tricore("compare", "text", "--twin", "--overwrite")
    assert contents(Path("text-twin")) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("text --twin --output a.txt", "no kind of picture"), ("text_gpt2 --twin", "GPT-2 already"), (".", "no run.json")],
)
def test_bad_input_is_refused_before_any_training(tricore, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        tricore("compare", *arguments.split())
    assert not list(Path().glob("*-twin"))
