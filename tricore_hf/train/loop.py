"""The training loop."""

import math
import time
from dataclasses import asdict
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor
from tqdm import tqdm

from tricore_hf.train import run_folder
from tricore_hf.train.models import build_model
from tricore_hf.train.optimizer import learning_rate
from tricore_hf.train.recipe import Recipe, RunOptions
from tricore_hf.train.record import Record, describe_model, hardware, versions
from tricore_hf.train.scoring import predict
from tricore_hf.train.sources import load_source
from tricore_hf.train.sources.base import Batch, Metrics
from tricore_hf.train.step import Stepper

STEPS_PER_REPORT = 10  # reading the loss waits for the device


class Training:
    """One recipe's model, data and optimizer. `run` trains and scores it, and writes nothing."""

    def __init__(self, recipe: Recipe) -> None:
        self.source = load_source(recipe)
        flags = recipe.model
        has_unused_parameters = not (
            flags.enable_surprise_gate and flags.enable_fast_weight and flags.enable_adaptive_loop
        )
        self.accelerator = accelerator = Accelerator(
            mixed_precision=recipe.mixed_precision,
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=has_unused_parameters)],
        )
        self.recipe = recipe.changed(mixed_precision=accelerator.mixed_precision)
        parts = accelerator.num_processes * recipe.gradient_accumulation_steps
        if recipe.batch_size % parts:
            raise ValueError(
                f"batch_size {recipe.batch_size} must be a multiple of {parts}: the processes times "
                "gradient_accumulation_steps."
            )
        share = recipe.batch_size // accelerator.num_processes
        self.rows = slice(accelerator.process_index * share, (accelerator.process_index + 1) * share)

        torch.manual_seed(recipe.seed)
        self.model = build_model(recipe.model, self.source)
        tokens = share * self.source.row_length
        self.stepper = Stepper(self.model, recipe, accelerator, tokens, self.source.next_token_weight)

    def step(self, index: int) -> Tensor:
        batch = self.source.batch(index, self.rows, self.accelerator.device)
        return self.stepper(batch, learning_rate(self.recipe, index))

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return predict(self.stepper.model, self.accelerator, batch)

    def evaluate(self, final: bool) -> Metrics:
        return self.source.evaluate(self.predict, final)

    def run(self, progress: bool = False) -> Record:
        recipe, accelerator = self.recipe, self.accelerator
        validate_after = {recipe.steps * (i + 1) // recipe.evaluations for i in range(recipe.evaluations)}
        history: list[Record] = []
        losses: list[Tensor] = []
        shown: dict[str, str] = {}
        seconds, resumed_at = 0.0, time.perf_counter()
        with tqdm(total=recipe.steps, unit="step", disable=not (progress and accelerator.is_main_process)) as bar:
            for step in range(1, recipe.steps + 1):
                losses.append(self.step(step - 1))
                if step % STEPS_PER_REPORT and step not in validate_after and step < recipe.steps:
                    continue
                loss = accelerator.reduce(torch.stack(losses).mean(), "mean").item()
                if not math.isfinite(loss):
                    raise FloatingPointError(f"The loss is {loss} by step {step}. Try a lower --learning_rate.")
                seconds += time.perf_counter() - resumed_at
                history.append({"step": step, "seconds": round(seconds, 3), "loss": round(loss, 5)})
                shown["loss"] = f"{loss:.3f}"
                if step in validate_after:
                    history[-1]["validation"] = scores = self.evaluate(final=False)
                    shown["validation"] = f"{scores['loss']:.3f}" if "loss" in scores else f"{scores['accuracy']:.1%}"
                bar.set_postfix(shown, refresh=False)
                bar.update(len(losses))
                losses.clear()
                resumed_at = time.perf_counter()
        return {
            "recipe": asdict(recipe),
            "metrics": self.evaluate(final=True),
            **describe_model(self.model),
            "train_seconds": round(seconds, 2),
            "hardware": hardware(accelerator.device),
            "cuda_graph": self.stepper.graphed,
            "processes": accelerator.num_processes,
            "versions": versions(),
            "history": history,
        }


def train(recipe: Recipe, options: RunOptions) -> Record:
    """Train a recipe, and save the model, its tokenizer and the run record."""
    training = Training(recipe)
    run_folder.claim(options)
    record = training.run(options.progress)
    if training.accelerator.is_main_process:
        run_folder.publish(Path(options.output_dir), training.model, training.source.tokenizer, record)
    training.accelerator.end_training()
    return record
