"""The hold schedule, extending a run, and a budget in minutes."""

import itertools
import os
import signal

import pytest

from tests.conftest import HAS_GPU
from tricore_hf.train import loop
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import read_record
from tricore_hf.train.schedule import learning_rate, validations_due

HOLD = ("--schedule=hold", "--warmup_fraction=0")


def test_hold_stays_at_the_peak_and_then_falls_in_a_line():
    recipe = Recipe(track="infix", schedule="hold", warmup_fraction=0.1, decay_fraction=0.2, learning_rate=2.0)
    rates = [learning_rate(recipe, step, 100) for step in (0, 9, 50, 80, 90, 99)]
    assert rates == pytest.approx([0.2, 2, 2, 2, 1, 0.1])


@pytest.mark.parametrize(("steps", "evaluations"), [(12, 4), (10, 3), (2, 5), (7, 0)])
def test_validations_are_spread_evenly(steps, evaluations):
    recipe = Recipe(track="infix", evaluations=evaluations)
    due = [validations_due(recipe, step, steps) for step in range(steps + 1)]
    after = {step for step in range(1, steps + 1) if due[step] > due[step - 1]}
    assert after == {steps * (i + 1) // evaluations for i in range(evaluations)} - {0}


@pytest.mark.skipif(HAS_GPU, reason="only a CPU repeats itself to the bit")
@pytest.mark.parametrize("stop", [None, 3, 10], ids=["finished", "holding", "decaying"])
def test_an_extended_run_has_the_weights_of_one_that_was_planned_so(train, before_step, run, stop):
    train(*HOLD, "--steps=20")
    planned = (run / "model.safetensors").read_bytes()
    if stop is None:
        train(*HOLD, "--overwrite")
    else:
        before_step(stop, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit):
            train(*HOLD, "--overwrite")
    before_step(2, lambda _: pytest.fail("started again"))
    train("--resume", "--steps=20")
    assert (run / "model.safetensors").read_bytes() == planned
    assert "before_decay.safetensors" not in read_record(run)["files"]


def test_only_a_held_run_is_extended_and_only_to_more_steps(train, run):
    train(*HOLD)
    with pytest.raises(SystemExit, match="only be made longer"):
        train("--resume", "--steps=10")
    with pytest.raises(SystemExit, match="seed was 42"):
        train("--resume", "--steps=20", "--seed=1")
    train("--overwrite")
    assert not (run / "before_decay.safetensors").exists()
    with pytest.raises(SystemExit, match=r"--schedule hold.*--init_from"):
        train("--resume", "--steps=20")


@pytest.mark.parametrize("stops", [False, True])
def test_minutes_are_filled_and_the_rate_ends_near_zero(tricore, text_file, run, before_step, monkeypatch, stops):
    """On a clock by which a step takes a second, but for the first, which compiles for a minute."""
    now, rates, plain = [0.0], [], loop.Stepper.__call__
    seconds = itertools.chain([60], itertools.repeat(1))

    def step(stepper, batch, rate):
        now[0] += next(seconds)
        rates.append(rate)
        return plain(stepper, batch, rate)

    monkeypatch.setattr(loop.Stepper, "__call__", step)
    monkeypatch.setattr(loop, "perf_counter", lambda: now[0])
    command = ["train", "--text", text_file, "--output_dir", run, "--model.hidden_size=16", "--context=8"]
    if stops:
        before_step(14, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit):
            tricore(*command, "--minutes=0.75")
    tricore(*command, "--minutes=0.75", "--resume")
    record = read_record(run)
    assert record["steps"] == len(rates) == 46
    assert rates[-1] < 0.01 * max(rates)
    assert max(rates) == pytest.approx(record["recipe"]["learning_rate"], rel=0.01)
    assert sum("validation" in x for x in record["history"]) == 4


def test_a_run_that_its_epochs_ended_is_extended_by_raising_them(train, run):
    train(*HOLD, "--steps=100", "--max_epochs=0.25")
    assert read_record(run)["steps"] == 10
    with pytest.raises(SystemExit, match=r"max_epochs 0\.25 limits this run"):
        train("--resume", "--steps=200")
    train("--resume", "--steps=100", "--max_epochs=0.5")
    assert read_record(run)["steps"] == 19
    train("--resume", "--steps=30", "--max_epochs=null")
    assert read_record(run)["steps"] == 30


def test_a_run_is_not_extended_from_the_branch_point_of_another(train, before_step, run):
    train(*HOLD)
    before_step(10, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(*HOLD, "--seed=1", "--overwrite")
    (run / "checkpoint.safetensors").unlink()
    with pytest.raises(SystemExit, match="is another run's"):
        train("--resume", "--steps=20")
