"""The training loop."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor
from tqdm import tqdm

from tricore_hf.data.task import stream_seed
from tricore_hf.train.checkpoint import Progress
from tricore_hf.train.memory_estimate import check_fits
from tricore_hf.train.models import build_model
from tricore_hf.train.optimizer import learning_rate
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import Record, describe_model, hardware, versions
from tricore_hf.train.scoring import predict
from tricore_hf.train.sources import open_source
from tricore_hf.train.sources.base import Batch, Metrics
from tricore_hf.train.step import Stepper

STEPS_PER_REPORT = 10  # reading the loss waits for the device


class _ErrorStream:
    """stderr, for as long as it lasts. Ctrl-C also ends a `| tee`, and the run must live on to save."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            sys.stderr.flush()


class Training:
    """One recipe's model, data and optimizer. It trains and scores, and writes nothing."""

    def __init__(self, recipe: Recipe, trackers: Sequence[str] = (), log_dir: str | None = None) -> None:
        flags = recipe.model
        uses_all_parameters = flags.enable_surprise_gate and flags.enable_fast_weight and flags.enable_adaptive_loop
        self.accelerator = accelerator = Accelerator(
            mixed_precision=recipe.mixed_precision,
            cpu=not torch.accelerator.is_available(),  # unless told, several CPU processes would not join up
            log_with=list(trackers) or None,
            project_dir=log_dir,
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=not uses_all_parameters)],
        )
        if missing := set(trackers) - set(map(str, accelerator.log_with)):  # accelerate would skip it silently
            raise ValueError(f"The tracker {missing.pop()} is not installed.")
        self.recipe = recipe = recipe.changed(mixed_precision=accelerator.mixed_precision)
        parts = accelerator.num_processes * recipe.gradient_accumulation_steps
        if recipe.batch_size % parts:
            raise ValueError(
                f"batch_size {recipe.batch_size} must be a multiple of {parts}: the processes times "
                "gradient_accumulation_steps."
            )
        share = recipe.batch_size // accelerator.num_processes
        self.rows = slice(accelerator.process_index * share, (accelerator.process_index + 1) * share)
        self.source = open_source(recipe)
        check_fits(recipe, self.source, accelerator)
        self.source.load()

        torch.manual_seed(recipe.seed)
        self.model = build_model(recipe.model, self.source)
        if accelerator.process_index:  # or every process would drop the same units
            torch.manual_seed(stream_seed(recipe.seed, "dropout", accelerator.process_index))
        tokens = share * self.source.row_length
        self.stepper = Stepper(self.model, recipe, accelerator, tokens, self.source.next_token_weight)
        self.progress = Progress()

    def step(self, index: int) -> Tensor:
        batch = self.source.batch(index, self.rows, self.accelerator.device)
        return self.stepper(batch, learning_rate(self.recipe, index))

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return predict(self.stepper.model, self.accelerator, batch)

    def evaluate(self, final: bool) -> Metrics:
        return self.source.evaluate(self.predict, final)

    def progress_bar(self, visible: bool) -> tqdm:
        hidden = not (visible and self.accelerator.is_main_process)
        counts = {"total": self.recipe.steps, "initial": self.progress.step}
        return tqdm(**counts, unit="step", disable=hidden, file=_ErrorStream(), dynamic_ncols=True)

    def advance(self, bar: tqdm, should_pause: Callable[[], bool] = lambda: False) -> None:
        """Train to the end, or until `should_pause` holds after a step. The processes must agree on that."""
        recipe, progress = self.recipe, self.progress
        validate_after = {recipe.steps * (i + 1) // recipe.evaluations for i in range(recipe.evaluations)}
        losses: list[Tensor] = []
        paused, started = False, time.perf_counter()
        while progress.step < recipe.steps and not paused:
            losses.append(self.step(progress.step))
            progress.step += 1
            bar.update()
            paused, validates = should_pause(), progress.step in validate_after
            if paused or validates or progress.step % STEPS_PER_REPORT == 0 or progress.step == recipe.steps:
                loss = self.accelerator.reduce(torch.stack(losses).mean(), "mean").item()
                progress.seconds += time.perf_counter() - started
                self._report(loss, validates, bar)
                losses, started = [], time.perf_counter()

    def _report(self, loss: float, validates: bool, bar: tqdm) -> None:
        step, history = self.progress.step, self.progress.history
        if not math.isfinite(loss):
            raise FloatingPointError(f"The loss is {loss} by step {step}.")
        history.append({"step": step, "seconds": round(self.progress.seconds, 3), "loss": round(loss, 6)})
        logged = {"train/loss": loss, "train/learning_rate": learning_rate(self.recipe, step - 1)}
        if validates:
            history[-1]["validation"] = scores = self.evaluate(final=False)
            logged |= {f"validation/{name}": value for name, value in scores.items() if value is not None}
            score = f"accuracy {scores['accuracy']:.1%}" if "floor" in scores else f"loss {scores['loss']:.3f}"
            bar.set_description(f"validation {score}", refresh=False)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self.accelerator.log(logged, step)

    def finish(self) -> Record:
        """Score the model on the test set, and describe the run."""
        return {
            "recipe": asdict(self.recipe),
            "metrics": self.evaluate(final=True),
            **describe_model(self.model),
            "train_seconds": round(self.progress.seconds, 2),
            "hardware": hardware(self.accelerator.device),
            "cuda_graph": self.stepper.graphed,
            "processes": self.accelerator.num_processes,
            "versions": versions(),
            "data_fingerprint": self.source.fingerprint,
            "history": self.progress.history,
        }

    def run(self) -> Record:
        self.advance(self.progress_bar(visible=False))
        return self.finish()
