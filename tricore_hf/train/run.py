"""A training run on disk: it checkpoints, stops cleanly, resumes and publishes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tricore_hf.data.corpus.locations import absolute
from tricore_hf.devices import pick_device
from tricore_hf.train.checkpoint import load_checkpoint, read_header, save_checkpoint
from tricore_hf.train.extension import (
    BRANCH_POINT_NAME,
    check_branch_point_is_ours,
    checkpoint_to_extend,
    is_extension,
    remove_branch_point,
)
from tricore_hf.train.hardware import with_precision
from tricore_hf.train.interrupts import Interrupted, deferred_signals
from tricore_hf.train.loop import Training
from tricore_hf.train.model_recipe import names_a_config
from tricore_hf.train.parent import check_is_parent
from tricore_hf.train.recipe import LOCATIONS, Recipe, RunOptions
from tricore_hf.train.record import Record
from tricore_hf.train.run_folder import RunFolder
from tricore_hf.train.schedule import decay_start
from tricore_hf.train.seen_text import check_held_out_of_parent
from tricore_hf.train.sharding import unsharded
from tricore_hf.train.sources import load_source
from tricore_hf.train.sources.text import TextSource


def stored_recipe(options: RunOptions) -> Recipe | None:
    """The recipe of the run that these options would resume, if there is one."""
    folder = RunFolder(options)
    stored = read_header(folder.checkpoint) if folder.is_unfinished else folder.record
    return None if stored is None else Recipe.from_dict(stored["recipe"])


def train(recipe: Recipe, options: RunOptions, say: Callable[[str], None] = lambda _: None) -> Record:
    """Train a recipe, and save the model, its tokenizer, its card and the run record. `say` is told what happens."""
    recipe, folder = _with_absolute_paths(recipe), RunFolder(options)
    stored, start = stored_recipe(options) if options.resume else None, None
    if stored is not None:
        recipe = replace(recipe, mixed_precision=recipe.mixed_precision or stored.mixed_precision)
        recipe, stored = (with_precision(x, pick_device(options.device)) for x in (recipe, stored))
        if recipe.init_from and stored.init_from not in (None, recipe.init_from):
            check_is_parent(recipe.init_from, folder.parent)
        if is_extension(recipe, stored):
            start = checkpoint_to_extend(recipe, stored, folder)
        elif folder.record is None or folder.is_unfinished:
            start = folder.checkpoint
        elif load_source(recipe).fingerprint == folder.record["data_fingerprint"]:
            return folder.current_record()
        else:
            raise ValueError(f"Cannot resume: the data has changed since the run in {folder.path} finished.")
    if recipe.schedule == "hold":
        check_branch_point_is_ours(folder.path)
    training = Training(recipe, options.trackers, str(folder.path / "logs"), options.device)
    accelerator, fingerprint = training.accelerator, training.source.fingerprint
    parent, note = training.progress.parent, ""
    if options.overwrite and folder.continues(training.recipe, fingerprint, parent):
        start = folder.checkpoint
    if start is None and parent is not None and isinstance(training.source, TextSource):
        note = check_held_out_of_parent(parent, training.source)
    if accelerator.is_main_process:
        say(f"{_introduction(training)}\n{note}".rstrip())
    accelerator.wait_for_everyone()  # all have looked at the folder before one writes to it
    with folder.held() if accelerator.is_main_process else nullcontext():
        with deferred_signals() as signals:
            if start is not None:
                training.restore(load_checkpoint(start, training.stepper, fingerprint))
                if accelerator.is_main_process:
                    say(f"Going on from step {training.progress.step:,}.")
            if start != folder.checkpoint:  # marks the folder as this run's, and finds a full disk at once
                save_checkpoint(folder.checkpoint, training.stepper, training.progress, fingerprint)
            accelerator.init_trackers("tricore", {name: str(x) for name, x in training.recipe.options().items()})
            _train_with_checkpoints(training, folder, options, signals)
        # Scoring can be interrupted at once: the last checkpoint holds the finished weights.
        with _advice_on_divergence(folder):
            record = training.finish()
        model = unsharded(training.model) if accelerator.distributed_type == "FSDP" else training.model
        if accelerator.is_main_process:
            with deferred_signals():
                if recipe.schedule != "hold":
                    remove_branch_point(folder.path)
                folder.publish(model, training.source.tokenizer, record)
            if record.get("kept_step", record["steps"]) != record["steps"]:
                say(f"Kept the weights of step {record['kept_step']:,} of {record['steps']:,}, which validated best.")
    accelerator.end_training()
    return record


def _introduction(training: Training) -> str:
    recipe = training.recipe
    length = f"{recipe.minutes:g} minutes" if recipe.minutes else f"{training.total_steps:,} steps"
    precision = "fp32" if recipe.mixed_precision == "no" else recipe.mixed_precision
    plan = (
        f"Training {training.model.num_parameters():,} parameters for {length}, with {recipe.optimizer} in "
        f"{precision} on {training.accelerator.device}."
    )
    return f"{training.source.describe()}\n{plan}".lstrip()


def _with_absolute_paths(recipe: Recipe) -> Recipe:
    """So that `tricore evaluate` finds the data from any folder, and a card never takes a path for a Hub name."""
    given = {name: getattr(recipe, name) for name in LOCATIONS}
    found: dict[str, Any] = {name: absolute(str(x)) for name, x in given.items() if x and Path(x).expanduser().exists()}
    if names_a_config(config := recipe.model.architecture) and Path(config).expanduser().exists():
        found["model"] = replace(recipe.model, architecture=absolute(config))
    return replace(recipe, **found)


@contextmanager
def _advice_on_divergence(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        step = read_header(folder.checkpoint)["progress"]["step"]
        kept = f"The checkpoint of step {step} is kept in {folder.path}"
        raise FloatingPointError(f"{error} {kept}. A new run with a lower --learning_rate may do better.") from error


def _train_with_checkpoints(training: Training, folder: RunFolder, options: RunOptions, signals: list[int]) -> None:
    accelerator, progress, fingerprint = training.accelerator, training.progress, training.source.fingerprint
    saved_at, stop_signal = time.monotonic(), 0

    def is_at_branch_point() -> bool:
        is_awaited = training.recipe.schedule == "hold" and progress.branch_step is None
        return is_awaited and progress.step >= decay_start(training.recipe, training.total_steps)

    def should_pause() -> bool:
        nonlocal stop_signal
        stop_signal, due = max(signals, default=0), time.monotonic() - saved_at >= options.checkpoint_seconds
        if accelerator.num_processes > 1:  # each has its own clock, and a signal may reach only one
            wishes = torch.tensor([[stop_signal, due]], device=accelerator.device)
            stop_signal, due = accelerator.gather(wishes).amax(0).tolist()
        return bool(stop_signal or due or is_at_branch_point())

    with training.progress_bar(options.progress) as bar, _advice_on_divergence(folder):
        while not training.is_done:
            training.advance(bar, should_pause)
            if is_at_branch_point():
                save_checkpoint(folder.path / BRANCH_POINT_NAME, training.stepper, progress, fingerprint)
                progress.branch_step = progress.step
            save_checkpoint(folder.checkpoint, training.stepper, progress, fingerprint)
            saved_at = time.monotonic()
            should_pause()  # a signal may have arrived during the save
            if stop_signal:
                accelerator.end_training()
                how = "again" if options.overwrite or options.resume else "with --resume"
                message = f"Stopped and saved at step {progress.step}. To go on, run the same command {how}."
                raise Interrupted(message, stop_signal)
