"""`--init_from`."""

import json
import os
import random
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.train.conftest import TEXT, TINY
from tricore_hf.cli import main
from tricore_hf.digest_tricore import folder_digest
from tricore_hf.train.evaluation import evaluate_model
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import read_record


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    main(["train", "--text", str(folder / "text.txt"), "--output_dir", str(folder / "run"), *TINY, "--steps=80"])
    return folder / "run"


@pytest.fixture
def tune(tricore, parent, text_file, run):
    def tune(*options, source=parent):
        tricore("train", "--text", text_file, "--init_from", source, "--output_dir", run, "--context=16", *options)
        return read_record(run)

    return tune


@pytest.fixture
def noise(text_file):
    """A text that can be learned by heart, and in no other way."""
    text_file.write_text("".join(random.Random(0).choices("abcdefgh", k=600)))


def test_it_starts_from_the_parents_weights_and_names_it(tune, parent, run):
    record = tune("--steps=1", "--learning_rate=1e-9")
    torch.testing.assert_close(load_file(run / "model.safetensors"), load_file(parent / "model.safetensors"))
    assert record["parent"] == {"name": str(parent), "digest": folder_digest(parent)}
    assert record["metrics"]["loss"] == pytest.approx(read_record(parent)["metrics"]["loss"], abs=1e-4)
    assert AutoTokenizer.from_pretrained(run).get_vocab() == AutoTokenizer.from_pretrained(parent).get_vocab()


def test_the_length_follows_a_small_text_unless_it_is_given(tune, noise):
    record = tune()
    assert record["steps"] == -(-record["recipe"]["max_epochs"] * 540 // (8 * 16))
    assert tune("--steps=30", "--overwrite")["steps"] == 30


@pytest.mark.parametrize("stops", [False, True])
def test_the_best_weights_are_kept(tune, tricore, noise, run, before_step, stops):
    options = ("--steps=160", "--learning_rate=0.01")
    if stops:
        before_step(130, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit):
            tune(*options)
    record = tune(*options, "--resume")
    losses = {x["step"]: x["validation"]["loss"] for x in record["history"] if "validation" in x}
    assert record["kept_step"] == min(losses, key=losses.get) < 130
    assert record["metrics"]["loss"] == pytest.approx(min(losses.values()))
    assert record["metrics"]["loss"] < losses[160] - 0.2
    assert f"{record['metrics']['loss']:.4f}" in tricore("evaluate", run)


def test_the_parent_is_kept_if_training_only_harms(tune, parent, run):
    assert tune("--steps=2", "--learning_rate=0.1")["kept_step"] == 0
    assert folder_digest(run) == folder_digest(parent)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--model.hidden_size=64", "hidden_size is 64, and .* has 32"),
        ("--model.lookback=false", "lookback is False"),
        ("--model.architecture=gpt2", "architecture is gpt2"),
        ("--tokenizer=someone/other", "brings the tokenizer"),
        ("--train_tokenizer=300", "brings the tokenizer"),
    ],
)
def test_options_that_contradict_the_parent_are_refused(tune, run, option, cause):
    with pytest.raises(SystemExit, match=cause):
        tune(option)
    assert not run.exists()


def test_a_trainers_folder_in_bf16_without_a_tokenizer(tune, parent, run, tmp_path):
    folder = tmp_path / "checkpoint-500"
    AutoModelForCausalLM.from_pretrained(parent, dtype=torch.bfloat16, use_cache=False).save_pretrained(folder)
    with pytest.raises(SystemExit, match=r"has no tokenizer.*--tokenizer"):
        tune(source=folder)
    tune("--steps=2", "--tokenizer", parent, "--model.dropout=0.1", "--model.hidden_size=32", source=folder)
    config = json.loads((run / "config.json").read_text())
    assert (config["dtype"], config["use_cache"], config["dropout"]) == ("float32", True, 0.1)


def test_only_a_tricore_model_of_the_right_vocabulary_is_a_parent(tricore, tune, train, parent, run, tmp_path):
    with pytest.raises(SystemExit, match="another vocabulary"):
        tricore("train", "--track=infix", "--init_from", parent, "--output_dir", run)
    with pytest.raises(ValueError, match="make_recipe"):
        Training(Recipe(text=str(tmp_path / "text.txt"), init_from=str(parent)))
    train("--model.architecture=gpt2")
    with pytest.raises(SystemExit, match="is a gpt2 model"):
        tune(source=run.rename(tmp_path / "gpt2"))


def test_a_track_goes_on_from_an_earlier_run(tricore, mutation_run, run):
    tricore(
        "train", "--track=mutation", "--task.rounds=6", "--steps=2", "--init_from", mutation_run, "--output_dir", run
    )
    assert read_record(run)["metrics"]["accuracy"] > 0.95


def test_a_stopped_run_goes_on_only_from_the_same_parent(tune, tricore, text_file, parent, before_step, tmp_path):
    other, moved = tmp_path / "other", shutil.copytree(parent, tmp_path / "moved")
    tricore("train", "--text", text_file, "--output_dir", other, *TINY, "--steps=1")

    def stop():
        before_step(2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit):
            tune("--steps=6", "--overwrite")

    stop()
    with pytest.raises(SystemExit, match="Cannot resume from another model"):
        tune("--resume", source=other)
    assert tune("--resume", source=moved)["parent"]["digest"] == folder_digest(parent)
    stop()
    assert tune("--steps=6", "--overwrite", source=other)["parent"]["digest"] == folder_digest(other)


def test_text_that_an_ancestor_was_trained_on_is_not_held_out(tune, tricore, text_file, run, tmp_path):
    first, second = (" ".join(map(str, random.Random(seed).sample(range(10**9), 900))) for seed in (0, 1))
    (seen := tmp_path / "seen.txt").write_text(first)
    tricore("train", "--text", seen, "--output_dir", tmp_path / "first", *TINY, "--steps=1")
    text_file.write_text(first)
    tune("--steps=1", source=tmp_path / "first")  # the same end is held out again
    text_file.write_text(second)
    tune("--steps=1", "--overwrite", source=tmp_path / "first")
    notes = []
    evaluate_model(str(run), str(seen), report=notes.append)
    assert any("trained on about 90%" in x for x in notes)
    text_file.write_text(first[:5000])
    for source in (tmp_path / "first", run.rename(tmp_path / "second")):
        with pytest.raises(SystemExit, match="was trained on about 100% of the held-out text"):
            tune("--steps=1", source=source)
    assert not run.exists()


def test_it_holds_out_the_bytes_that_a_parent_with_a_learned_tokenizer_did(tune, tricore, text_file, tmp_path):
    text_file.write_text(TEXT + "".join(random.Random(0).choices("0123456789", k=400)), encoding="utf-8")
    first = tmp_path / "first"
    tricore("train", "--text", text_file, "--output_dir", first, *TINY, "--steps=1", "--train_tokenizer=300")
    assert tune("--steps=1", source=first)["data"]["held_out_bytes"] == read_record(first)["data"]["held_out_bytes"]
