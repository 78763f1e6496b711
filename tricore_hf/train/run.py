"""A training run on disk: it checkpoints, stops cleanly, resumes and publishes."""

import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from tricore_hf.data.corpus import absolute
from tricore_hf.train.checkpoint import load_checkpoint, save_checkpoint, whole
from tricore_hf.train.interrupts import Interrupted, deferred_signals
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe, RunOptions
from tricore_hf.train.record import Record
from tricore_hf.train.run_folder import RunFolder
from tricore_hf.train.sources import load_source


def train(recipe: Recipe, options: RunOptions) -> Record:
    """Train a recipe, and save the model, its tokenizer, its card and the run record."""
    recipe, folder = _with_absolute_paths(recipe), RunFolder(options)
    if options.resume and folder.record is not None and not folder.is_unfinished:
        recipe.check_continues(Recipe.from_dict(folder.record["recipe"]))
        if load_source(recipe).fingerprint != folder.record["data_fingerprint"]:
            raise ValueError(f"Cannot resume: the data has changed since the run in {folder.path} finished.")
        return folder.record
    training = Training(recipe, options.trackers, str(folder.path / "logs"))
    accelerator, fingerprint = training.accelerator, training.source.fingerprint
    accelerator.wait_for_everyone()  # all have looked at the folder before one writes to it
    with folder.held() if accelerator.is_main_process else nullcontext():
        with deferred_signals() as signals:
            if options.resume and folder.is_unfinished:
                training.progress = load_checkpoint(folder.checkpoint, training.stepper, fingerprint)
            else:  # marks the folder as this run's, and finds a full disk before any time is spent
                save_checkpoint(folder.checkpoint, training.stepper, training.progress, fingerprint)
            settings = asdict(training.recipe)
            settings |= settings.pop("model")
            accelerator.init_trackers("tricore", {name: str(value) for name, value in settings.items()})
            _train_with_checkpoints(training, folder, options, signals)
        # Scoring can be interrupted at once: the last checkpoint holds the finished weights.
        record, model = training.finish(), _unsharded(training)
        if accelerator.is_main_process:
            with deferred_signals():
                folder.publish(model, training.source.tokenizer, record)
    accelerator.end_training()
    return record


def _with_absolute_paths(recipe: Recipe) -> Recipe:
    """So that `tricore evaluate` finds the data from any folder, and a card never takes a path for a Hub name."""
    given = {name: getattr(recipe, name) for name in ("text", "validation_text", "dataset", "tokenizer")}
    found: dict[str, Any] = {name: absolute(str(x)) for name, x in given.items() if x and Path(x).expanduser().exists()}
    return replace(recipe, **found)


def _train_with_checkpoints(training: Training, folder: RunFolder, options: RunOptions, signals: list[int]) -> None:
    accelerator, progress = training.accelerator, training.progress
    saved_step, saved_at, stop_signal = progress.step, time.monotonic(), 0

    def should_pause() -> bool:
        nonlocal stop_signal
        stop_signal, due = max(signals, default=0), time.monotonic() - saved_at >= options.checkpoint_seconds
        if accelerator.num_processes > 1:  # each has its own clock, and a signal may reach only one
            wishes = torch.tensor([[stop_signal, due]], device=accelerator.device)
            stop_signal, due = accelerator.gather(wishes).amax(0).tolist()
        return bool(stop_signal or due)

    with training.progress_bar(options.progress) as bar:
        while progress.step < training.recipe.steps:
            try:
                training.advance(bar, should_pause)
                save_checkpoint(folder.checkpoint, training.stepper, progress, training.source.fingerprint)
            except FloatingPointError as error:
                kept = f"The checkpoint of step {saved_step} is kept in {folder.path}"
                raise FloatingPointError(
                    f"{error} {kept}. A new run with a lower --learning_rate may do better."
                ) from error
            saved_step, saved_at = progress.step, time.monotonic()
            should_pause()  # a signal may have arrived during the save
            if stop_signal:
                accelerator.end_training()
                how = "with --resume in place of --overwrite" if options.overwrite else "with --resume"
                message = f"Stopped and saved at step {saved_step}. To go on, run the same command {how}."
                raise Interrupted(message, stop_signal)


def _unsharded(training: Training) -> PreTrainedModel:
    """FSDP changes the model's class and shards its weights, so a plain copy is saved."""
    if training.accelerator.distributed_type != "FSDP":
        return training.model
    model = AutoModelForCausalLM.from_config(training.model.config)
    model.load_state_dict({name: whole(x) for name, x in training.model.state_dict().items()})
    model.generation_config = training.model.generation_config
    return model
