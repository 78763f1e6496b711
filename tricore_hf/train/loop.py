"""The training loop."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tricore_hf.data.tasks.task import stream_seed
from tricore_hf.digest_tricore import weights_digest
from tricore_hf.train.checkpoint import Progress
from tricore_hf.train.hardware import start_accelerator, with_precision
from tricore_hf.train.memory_estimate import check_fits
from tricore_hf.train.models import build_model
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import Record, commit, describe_model, hardware, versions
from tricore_hf.train.schedule import learning_rate, steps_within_epochs, validations_due
from tricore_hf.train.scoring import predict
from tricore_hf.train.sharding import whole
from tricore_hf.train.sources import open_source
from tricore_hf.train.sources.base import Batch, Metrics
from tricore_hf.train.step import Stepper

STEPS_PER_REPORT = 10  # reading the loss waits for the device
_PATIENCE = 20  # reports for which a loss may be absurd, and still recover
_FIRST_PLAN = 1000  # steps, for a budget in minutes until the speed is known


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

    def __init__(
        self, recipe: Recipe, trackers: Sequence[str] = (), log_dir: str | None = None, device: str | None = None
    ) -> None:
        self.commit = commit()
        self.accelerator = accelerator = start_accelerator(recipe, device, trackers, log_dir)
        self.recipe = recipe = with_precision(recipe, accelerator.device)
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
        self.model = build_model(recipe, self.source)
        parent = {"name": recipe.init_from, "digest": weights_digest(self.model)} if recipe.init_from else None
        if accelerator.process_index:  # or every process would drop the same units
            torch.manual_seed(stream_seed(recipe.seed, "dropout", accelerator.process_index))
        tokens = share * self.source.row_length
        is_regular = self.source.has_one_shape and self.source.row_length <= (recipe.longest_piece or math.inf)
        self.stepper = Stepper(self.model, recipe, accelerator, tokens, self.source.next_token_weight, is_regular)
        self.progress = Progress(parent=parent)
        self.total_steps = self._at_most(_FIRST_PLAN if recipe.minutes else recipe.steps)

    def _at_most(self, steps: int) -> int:
        return steps_within_epochs(self.recipe, steps, self.source.training_tokens)

    def restore(self, progress: Progress) -> None:
        self.progress = progress
        if self.recipe.minutes and len(progress.history) > 1:
            self.total_steps = self._steps_within_minutes(progress.history[-1], progress.history[:-1])

    def step(self, index: int) -> Tensor:
        batch = self.source.batch_in_run(index, self.total_steps, self.rows, self.accelerator.device)
        return self.stepper(batch, learning_rate(self.recipe, index, self.total_steps))

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return predict(self.stepper.model, self.accelerator, batch)

    def evaluate(self, final: bool) -> Metrics:
        """Always in fp32, so that `tricore evaluate` gives the saved model the same score."""
        return self.source.evaluate(self.predict, final)

    def progress_bar(self, visible: bool) -> tqdm:
        hidden = not (visible and self.accelerator.is_main_process)
        counts = {"total": self.total_steps, "initial": self.progress.step}
        return tqdm(**counts, unit="step", disable=hidden, file=_ErrorStream(), dynamic_ncols=True)

    @property
    def is_done(self) -> bool:
        return self.progress.step >= self.total_steps

    def advance(self, bar: tqdm, should_pause: Callable[[], bool] = lambda: False) -> None:
        """Train to the end, or until `should_pause` holds after a step. The processes must agree on that."""
        recipe, progress = self.recipe, self.progress
        if recipe.keep_best and recipe.init_from and progress.best is None:
            self._note_if_best(self.evaluate(final=False))  # fine-tuning may only do harm
        losses: list[Tensor] = []
        validated = validations_due(recipe, progress.step, self.total_steps) if progress.step else 0
        paused, started = False, perf_counter()
        while not (self.is_done or paused):
            losses.append(self.step(progress.step))
            progress.tokens += self.source.tokens_in(progress.step, self.total_steps)
            progress.step += 1
            bar.update()
            if progress.step == 1:
                progress.first_loss = self.accelerator.reduce(losses[0], "mean").item()
            paused, due = should_pause(), validations_due(recipe, progress.step, self.total_steps)
            is_regular = progress.step % STEPS_PER_REPORT == 0 or (recipe.minutes and progress.step < STEPS_PER_REPORT)
            if paused or due > validated or is_regular or self.is_done:
                loss = self.accelerator.reduce(torch.stack(losses).mean(), "mean").item()
                progress.seconds += perf_counter() - started
                if recipe.minutes and not self.is_done:
                    now = {"step": progress.step, "seconds": progress.seconds}
                    bar.total = self.total_steps = self._steps_within_minutes(now, progress.history)
                    due = validations_due(recipe, progress.step, self.total_steps)
                self._report(loss, due > validated or (self.is_done and due > 0), bar)
                losses, validated, started = [], max(validated, due), perf_counter()

    def _steps_within_minutes(self, now: Record, history: list[Record]) -> int:
        """The steps that fill the budget at the recent speed. The first step compiles, and does not count."""
        if not history:
            return self.total_steps
        since = history[max(0, len(history) - 10)]
        each = max(now["seconds"] - since["seconds"], 1e-3) / (now["step"] - since["step"])
        left = 60 * float(self.recipe.minutes or 0) - (now["seconds"] - history[0]["seconds"])
        wish = torch.tensor([now["step"] + max(0, int(left / each))], device=self.accelerator.device)
        return max(now["step"], self._at_most(int(self.accelerator.gather(wish).min())))

    def _report(self, loss: float, validates: bool, bar: tqdm) -> None:
        step, history = self.progress.step, self.progress.history
        history.append({"step": step, "seconds": round(self.progress.seconds, 3), "loss": round(loss, 6)})
        if self.progress.tokens:
            history[-1]["tokens"] = self.progress.tokens
        self._check_not_diverged()
        logged = {"train/loss": loss, "train/learning_rate": learning_rate(self.recipe, step - 1, self.total_steps)}
        if validates:
            history[-1]["validation"] = scores = self.evaluate(final=False)
            if self.recipe.keep_best:
                self._note_if_best(scores)
            logged |= {f"validation/{name}": value for name, value in scores.items() if value is not None}
            score = f"accuracy {scores['accuracy']:.1%}" if "floor" in scores else f"loss {scores['loss']:.3f}"
            if "exact_match" in scores:
                score = f"exact match {scores.get('buried_exact_match', scores['exact_match']):.1%}"
            bar.set_description(f"validation {score}", refresh=False)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self.accelerator.log(logged, step)

    def _absurd_loss(self) -> float:
        """Twice that of a uniform guess, unless the model began even worse."""
        uniform = math.log(self.model.config.vocab_size) * (1 + self.source.next_token_weight)
        return max(2 * uniform, 1.5 * self.progress.first_loss)

    def _check_not_diverged(self) -> None:
        history = self.progress.history
        loss, step = history[-1]["loss"], history[-1]["step"]
        lasting = [x["loss"] > self._absurd_loss() for x in history[-_PATIENCE:]]
        if not math.isfinite(loss) or sum(lasting) == _PATIENCE or (self.is_done and lasting[-1]):
            raise FloatingPointError(f"The run diverged: the loss is {loss:,.1f} by step {step}.")

    def _note_if_best(self, scores: Metrics) -> None:
        error = 1 - scores["accuracy"] if "floor" in scores else scores.get("buried_loss", scores["loss"])
        progress = self.progress
        if progress.best is None or error <= progress.best["error"]:
            progress.best = {"step": progress.step, "error": error}
            progress.best_weights = {name: whole(x).clone() for name, x in self.model.named_parameters()}

    def finish(self) -> Record:
        """Score the model on the test set, and describe the run."""
        best = self.progress.best
        if best is not None:
            self.stepper.set_weights(self.progress.best_weights)
        metrics = self.evaluate(final=True)
        # The last step may have ruined the model. Unfamiliar held-out text can cost much too, though never this much.
        if not metrics.get("loss", 0) <= 5 * self._absurd_loss():
            raise FloatingPointError(f"The run diverged: the held-out loss is {metrics['loss']:,.1f} at its end.")
        extras = {"parent": self.progress.parent, "data": self.source.account, "kept_step": best and best["step"]}
        return {
            "recipe": asdict(self.recipe),
            "metrics": metrics,
            **describe_model(self.model),
            "steps": self.progress.step,
            "train_seconds": round(self.progress.seconds, 2),
            "hardware": hardware(self.accelerator.device),
            "cuda_graph": self.stepper.graphed,
            "muon_precision": self.stepper.muon_precision,
            "processes": self.accelerator.num_processes,
            "versions": versions(),
            "commit": self.commit,
            "data_fingerprint": self.source.fingerprint,
            **{name: value for name, value in extras.items() if value is not None},
            "history": self.progress.history,
        }

    def run(self) -> Record:
        self.advance(self.progress_bar(visible=False))
        return self.finish()
