"""Sweeps, trains and times the arms of one setting on one corpus."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, cast

import torch

from evaluation.language.settings import SETTINGS, SWEPT, Precision, Size, arm_recipe, tricore_recipe
from evaluation.records import Row, add_row, read_rows
from evaluation.sweep import EXTENSIONS, best_rate
from evaluation.timing import Call, time_together
from tricore_hf.cards import without_paths
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.record import hardware, versions
from tricore_hf.train.sources import load_source
from tricore_hf.train.sources.text import TextSource, score_text

CONTEXT_FACTORS = (1, 2, 4, 8, 16, 32)
LONGEST_WINDOWS = 16  # how many windows of the longest context each length's tokens would fill
TUNING_TOKENS = 65536
SMOKE: dict[str, Any] = {"steps": 8, "batch_size": 2, "context": 16, "validation_max_tokens": 1024, "evaluations": 2}
_TIMED_SECONDS, _TIMED_ROUNDS, _WARM_UP_STEPS = 10.0, 10, 4


class LanguageStudy:
    """Runs what `path` does not hold yet. Several processes may share it, each with arms of its own."""

    def __init__(
        self,
        path: Path,
        name: str,
        size: Size,
        text: str,
        validation_text: str | None,
        precision: Precision,
        smoke: bool,
    ) -> None:
        self.path, self.setting = path, SETTINGS[name][size]
        self.base = tricore_recipe(self.setting, text, validation_text, precision).changed(**SMOKE if smoke else {})
        source = cast(TextSource, load_source(self.base))
        self.training_tokens = len(source.splits["train"])
        self.labels = {"setting": name, "size": size, "smoke": smoke, "corpus": source.fingerprint}

    def run(self, arm: str, seed: int) -> Row:
        recipe = self.tuned(arm).changed(seed=seed)
        return self._once("run", arm, recipe, partial(_train_and_read_longer, best_step=self.setting.reports_best_step))

    def tuned(self, arm: str) -> Recipe:
        swept = arm if arm in SWEPT else "tricore"
        recipe = arm_recipe(self.base, swept)
        best = best_rate(
            lambda rate: self._tuning_loss(swept, recipe.changed(learning_rate=rate)),
            self.setting.sweep_centre,
            self.setting.sweep_factor,
            0 if self.labels["smoke"] else EXTENSIONS,
        )
        return (recipe if arm == swept else arm_recipe(self.base, arm)).changed(learning_rate=best)

    def _tuning_loss(self, arm: str, recipe: Recipe) -> float:
        """A shorter run, scored on the end of the training text. It never reads the text that is reported on."""
        short = recipe.changed(
            steps=round(recipe.steps * self.setting.sweep_fraction),
            validation_text=None,
            text_max_tokens=self.training_tokens,
            validation_fraction=round(min(0.1, TUNING_TOKENS / self.training_tokens), 6),
            evaluations=0,
        )
        return self._once("sweep", arm, short, _train_unless_it_diverges)["metrics"]["loss"] or math.inf

    def time(self, arms: Sequence[str]) -> None:
        """Apart from the runs, which may have shared the machine. If one of `arms` has no time, all take turns."""
        recipes = {arm: arm_recipe(self.base, arm) for arm in arms}
        keys = {arm: self._key("timing", arm, recipe) for arm, recipe in recipes.items()}
        if all(map(self._recorded, keys.values())):
            return
        trainings = {arm: Training(recipe) for arm, recipe in recipes.items()}
        steps, device = {arm: _next_step(x) for arm, x in trainings.items()}, trainings[arms[0]].accelerator.device
        seconds, rounds = (0.0, 1) if self.labels["smoke"] else (_TIMED_SECONDS, _TIMED_ROUNDS)
        machine = {"hardware": hardware(device), "versions": versions()}
        for arm, times in time_together(steps, device, seconds, _WARM_UP_STEPS, rounds).items():
            add_row(self.path, keys[arm] | machine | {"step_seconds": times["median"]})
            print(f"timing {arm}: {times['median']:.4f} s a step", flush=True)

    def _key(self, stage: str, arm: str, recipe: Recipe) -> Row:
        return self.labels | {"stage": stage, "arm": arm, "recipe": without_paths(asdict(recipe))}

    def _recorded(self, key: Row) -> Row | None:
        for row in read_rows(self.path):
            row["recipe"] = asdict(Recipe.from_dict(row["recipe"]))  # with the defaults of any newer fields
            if all(row[name] == value for name, value in key.items()):
                return row
        return None

    def _once(self, stage: str, arm: str, recipe: Recipe, measure: Callable[[Training], Row]) -> Row:
        key = self._key(stage, arm, recipe)
        if row := self._recorded(key):
            return row
        training = Training(recipe)
        row = measure(training) | key
        training.accelerator.free_memory()
        row["history"] = [x for x in row.get("history", ()) if "validation" in x]
        add_row(self.path, row)
        loss = row["metrics"]["loss"] or math.inf
        print(f"{stage} {arm}, rate {recipe.learning_rate}, seed {recipe.seed}: loss {loss:.4f}", flush=True)
        return row


def _train_unless_it_diverges(training: Training) -> Row:
    try:
        return training.run()
    except FloatingPointError:
        return {"metrics": {"loss": None}}


def _train_and_read_longer(training: Training, best_step: bool) -> Row:
    """The run, and the same held-out tokens scored in ever longer windows. GPT-2 has no positions for those."""
    recipe, source = training.recipe, cast(TextSource, training.source)
    if best_step:
        source.quick_validation_tokens = recipe.validation_max_tokens
    row: Row = training.run() | {"by_context": []}
    if best_step:
        row["best_loss"] = min(x["validation"]["loss"] for x in row["history"] if "validation" in x)
    tokens = source.splits["test"][: LONGEST_WINDOWS * CONTEXT_FACTORS[-1] * recipe.context + 1]
    factors = CONTEXT_FACTORS[: 1 if recipe.model.architecture == "gpt2" else None]
    with suppress(torch.OutOfMemoryError):  # as Mamba2 is at long contexts in Transformers 5.17; the run still counts
        for context in (factor * recipe.context for factor in factors if factor * recipe.context < len(tokens)):
            scores = score_text(training.predict, tokens, recipe.changed(context=context))
            row["by_context"].append(scores | {"context": context})
    return row


def _next_step(training: Training) -> Call:
    steps = cycle(range(training.recipe.steps))
    return lambda: training.step(next(steps))
