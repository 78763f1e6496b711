"""Runs survive signals, kills, full disks and diverging, and never go on as a different run."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

from tests.conftest import HAS_GPU
from tricore_hf.train import memory_estimate
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe, RunOptions
from tricore_hf.train.record import read_record
from tricore_hf.train.run_folder import RunFolder


def header(checkpoint):
    with safe_open(checkpoint, "pt") as file:
        return json.loads(file.metadata()["tricore_training"])


def weights(run):
    return (run / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("number", "precision"), [(signal.SIGINT, "no"), (signal.SIGTERM, "fp16")])
def test_a_signal_saves_and_resuming_ends_with_the_same_weights(train, before_step, run, capsys, number, precision):
    train("--mixed_precision", precision)
    undisturbed = load_file(run / "model.safetensors")
    undisturbed = {name: x.clone() for name, x in undisturbed.items()}

    before_step(4, lambda _: os.kill(os.getpid(), number))
    with pytest.raises(SystemExit) as stop:
        train("--mixed_precision", precision, "--overwrite")
    assert stop.value.code == 128 + number
    assert "saved at step 5" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="--resume"):
        train("--mixed_precision", precision)

    before_step(0, lambda _: pytest.fail("started again"))
    train("--mixed_precision", precision, "--resume")
    exactly = {} if HAS_GPU else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(load_file(run / "model.safetensors"), undisturbed, **exactly)
    assert not (run / "checkpoint.safetensors").exists()


@pytest.mark.skipif(HAS_GPU, reason="only a CPU repeats itself to the bit")
def test_resuming_is_exact_with_muon_and_dropout(train, before_step, run):
    options = ("--optimizer=muon", "--model.dropout=0.2")
    train(*options)
    undisturbed = weights(run)
    before_step(4, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(*options, "--overwrite")
    train(*options, "--resume")
    assert weights(run) == undisturbed


def test_the_random_state_is_restored(train, before_step):
    states = []

    def draw_and_stop(_):
        torch.rand(3)
        states.append(torch.get_rng_state())
        os.kill(os.getpid(), signal.SIGTERM)

    before_step(2, draw_and_stop)
    with pytest.raises(SystemExit):
        train()
    before_step(3, lambda _: states.append(torch.get_rng_state()))
    train("--resume")
    assert torch.equal(*states)


@pytest.mark.skipif(HAS_GPU, reason="CUDA does not survive a fork")
def test_a_run_killed_twenty_times_ends_with_exactly_the_same_weights(tmp_path):
    small = {"hidden_size": 32, "num_heads": 2}
    recipe = Recipe.for_track("two_hop_small").changed(small, steps=150, batch_size=4, evaluations=0)
    command = [
        sys.executable,
        Path(__file__).parent / "scripts" / "killed.py",
        tmp_path,
        "20",
        json.dumps(asdict(recipe)),
    ]
    during_a_save = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=300)
    assert int(during_a_save) > 0
    assert weights(tmp_path / "killed") == weights(tmp_path / "undisturbed")
    assert not list((tmp_path / "killed").glob(".saving-*/"))


def test_a_full_disk_loses_no_earlier_checkpoint(stopped, train, run):
    earlier, limits = stopped.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) // 2, limits[1]))
    try:
        with pytest.raises(SystemExit, match="Could not write"):
            train("--resume", "--checkpoint_seconds=0")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stopped.read_bytes() == earlier
    train("--resume")
    assert read_record(run)["history"][-1]["step"] == 12


@pytest.mark.parametrize("damage", ["weight", "gradient"])
def test_a_non_finite_step_stops_the_run_and_keeps_the_last_good_checkpoint(train, before_step, run, damage):
    def poison(training):
        weight = training.model.lm_head.weight
        if damage == "weight":
            weight.detach().fill_(torch.inf)
        else:  # the loss of this step is still finite
            weight.register_hook(lambda grad: grad * torch.nan)

    before_step(3, poison)
    with pytest.raises(SystemExit, match="checkpoint of step 3 is kept"):
        train("--checkpoint_seconds=0", "--cuda_graph=false")
    assert header(run / "checkpoint.safetensors")["progress"]["step"] == 3
    assert all(x.isfinite().all() for x in load_file(run / "checkpoint.safetensors").values())


def test_a_different_recipe_is_refused(stopped, train):
    earlier = stopped.read_bytes()
    with pytest.raises(SystemExit, match=r"model\.max_loops was 0 and is now 1; steps was 12 and is now 13"):
        train("--resume", "--steps=13", "--model.max_loops=1")
    assert stopped.read_bytes() == earlier
    train("--resume", "--gradient_accumulation_steps=2")
    with pytest.raises(SystemExit, match="seed was 42 and is now 1"):
        train("--resume", "--seed=1")


def test_changed_data_is_refused_and_moved_data_is_not(stopped, train, text_file):
    text = text_file.read_text(encoding="utf-8")
    text_file.write_text(text.replace("fox", "cat"), encoding="utf-8")
    with pytest.raises(SystemExit, match="data has changed"):
        train("--resume")
    moved = text_file.with_name("moved.txt")
    moved.write_text(text, encoding="utf-8")
    assert "saved in" in train("--resume", "--text", moved)


def test_a_truncated_or_newer_checkpoint_is_refused(stopped, train):
    whole, newer = stopped.read_bytes(), header(stopped) | {"format_version": 99}
    save_file({}, stopped, {"tricore_training": json.dumps(newer)})
    with pytest.raises(SystemExit, match="format version 99"):
        train("--resume")
    stopped.write_bytes(whole[:-100])
    with pytest.raises(SystemExit, match="truncated or damaged"):
        train("--resume")


def test_two_runs_never_share_a_folder(stopped, train, run):
    with RunFolder(RunOptions(str(run), resume=True)).held(), pytest.raises(SystemExit, match="Another run"):
        train("--resume")


def test_replacing_a_run_removes_its_files_and_no_others(train, run):
    train()
    (run / "mine.py").touch()
    train("--overwrite", "--model.architecture=gpt2")
    assert [x.name for x in run.glob("*.py")] == ["mine.py"]


@pytest.mark.parametrize(
    ("options", "advice"),
    [(["--model.hidden_size=1000000"], "hidden_size"), (["--batch_size=1000000000"], "gradient_accumulation_steps")],
)
def test_a_run_that_cannot_fit_is_refused_at_once(train, run, options, advice):
    with pytest.raises(SystemExit, match=f"needs at least .* GiB.*{advice}"):
        train(*options)
    assert not run.exists()


@pytest.mark.parametrize("architecture", ["tricore", "gpt2", "mamba2"])
def test_the_estimate_is_no_more_than_a_step_really_keeps(architecture):
    recipe = Recipe.for_track("mutation", architecture).changed(
        {"num_hidden_layers": 2}, batch_size=16, cuda_graph=False
    )
    training, kept = Training(recipe), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        training.step(0)
    estimate = memory_estimate.least_memory(recipe, training.source, training.accelerator)["activations"]
    assert sum(kept.values()) / 10 < estimate < sum(kept.values())


def test_trackers_get_the_curve(train, run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train("--trackers=[tensorboard]")
    logged = events.EventAccumulator(str(run / "logs" / "tricore")).Reload().Scalars("train/loss")
    assert {x.step: x.value for x in logged} == pytest.approx(
        {x["step"]: x["loss"] for x in read_record(run)["history"]}
    )


def test_a_tracker_that_is_not_installed_is_refused(train):
    with pytest.raises(SystemExit, match="aim is not installed"):
        train("--trackers=[aim]")


def test_a_closed_output_pipe_does_not_prevent_the_save(train, before_step, run, monkeypatch):
    def broken(*_):
        raise BrokenPipeError

    def close_pipe_and_stop(_):
        monkeypatch.setattr(sys.stderr, "write", broken)
        time.sleep(0.11)  # until the bar redraws
        os.kill(os.getpid(), signal.SIGTERM)

    before_step(4, close_pipe_and_stop)
    with pytest.raises((SystemExit, BrokenPipeError)):
        train("--progress")
    monkeypatch.undo()
    assert header(run / "checkpoint.safetensors")["progress"]["step"] == 5


def test_a_run_that_finished_while_another_was_starting_is_not_replaced(train, run):
    late = RunFolder(RunOptions(str(run)))
    train()
    with pytest.raises(FileExistsError, match="since this one started"), late.held():
        pass


def test_a_finished_run_is_neither_resumed_nor_scored_on_changed_data(train, tricore, text_file, run):
    train()
    assert "saved in" in train("--resume")
    text_file.write_text(text_file.read_text(encoding="utf-8")[:-900], encoding="utf-8")
    for command in (lambda: train("--resume"), lambda: tricore("evaluate", run)):
        with pytest.raises(SystemExit, match="data has changed"):
            command()


def test_a_stop_while_publishing_never_passes_for_a_finished_run(train, tricore, run, monkeypatch):
    train()
    plain_replace = Path.replace

    def replace(source, target):
        if source.name == "model.safetensors":
            raise KeyboardInterrupt
        return plain_replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        with pytest.raises(SystemExit):
            train("--overwrite", "--seed=1")
    for command in (["generate", run, "--prompt=a"], ["evaluate", run]):
        with pytest.raises(SystemExit, match="has not finished"):
            tricore(*command)
    train("--resume", "--seed=1")
    assert read_record(run)["recipe"]["seed"] == 1
    assert len({(run / name).stat().st_mode for name in read_record(run)["files"]}) == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("checkpoint.safetensors", save({"mine": torch.ones(1)}), "not a run's"),
        ("run.json", b'{"mine": 1}', "not the record"),
        ("run.json", b'{"rec', r"run\.json is truncated"),
    ],
    ids=["checkpoint", "record", "truncated"],
)
def test_other_files_with_a_runs_names_are_never_replaced(train, run, name, content, cause):
    run.mkdir()
    (run / name).write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        train("--overwrite")
    assert (run / name).read_bytes() == content
