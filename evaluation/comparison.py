"""What a study is, and the one rule that says which of its records count.

A record counts if the study would ask for it now: it has the setup and the recipe of an arm, at the learning rate that
the arm's sweep chooses. The runner trains what is missing by that rule, and the reports show what is there.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from evaluation.records import Row, read_rows
from tricore_hf.train.card_text import without_paths
from tricore_hf.train.loop import Training
from tricore_hf.train.model_recipe import settings_of
from tricore_hf.train.recipe import Recipe, SpeedOptions

SEEDS = (42, 100, 2026, 1, 2)
EXTENSIONS = 2  # how often a sweep may grow where an end is best
Probe = Callable[[Training], Row]  # trains in place of `Training.run`, and adds measurements of its own to the record


@dataclass(frozen=True)
class Sweep:
    """Runs at three learning rates, `factor` apart around the recipe's own. Validation data choose between them."""

    recipe: Recipe
    factor: float
    probe: Probe = Training.run


@dataclass(frozen=True)
class Arm:
    """One model in a comparison. Arms with equal sweeps share its runs."""

    label: str
    recipe: Recipe
    seeds: Sequence[int] = SEEDS[:1]
    sweep: Sweep | None = None
    probe: Probe = Training.run
    priority: float = 0  # the lowest runs first, and each further seed counts as one more
    is_needed: "Callable[[Comparison], bool]" = lambda _: True


@dataclass(frozen=True)
class Job:
    """A run to make. `labels` starts its record: the setup, the arm, the stage and whether it is a smoke run."""

    labels: Row
    recipe: Recipe
    probe: Probe
    priority: float


@dataclass(frozen=True)
class Study:
    """`arms` takes a setup, such as a track or a corpus, as keywords. `--arms` selects an arm `a:b` by `a`."""

    name: str
    arms: Callable[..., dict[str, Arm]]

    def path(self, records: Path) -> Path:
        return records / f"{self.name}.jsonl"

    def comparisons(self, records: Path) -> "list[Comparison]":
        """One for each setup that has a finished run. Smoke runs count only where there are no others."""
        rows = read_rows(self.path(records))
        rows = [row for row in rows if not row["smoke"]] or rows
        setups = {json.dumps(row["setup"]): row["setup"] for row in rows}.values()
        found = (Comparison(self, setup, rows[0]["smoke"], rows) for setup in setups)
        return [comparison for comparison in found if comparison.finished]


def _settings(recipe: Recipe) -> str:
    """What decides a run's result, but for its seed."""
    values, model = asdict(recipe), sorted(settings_of(recipe.model.architecture))
    values |= {"seed": None, "model": [values["model"][name] for name in model]} | asdict(SpeedOptions())
    return json.dumps(without_paths(values))


def identity(row: Row) -> object:
    """A stored recipe is read as today's, so a field that was added since, with a neutral default, is no change."""
    recipe = Recipe.from_dict(row["recipe"])
    return row["setup"], row["smoke"], row["stage"], _settings(recipe), recipe.seed


def tuning_loss(row: Row) -> float:
    if (scores := row["validation"]) is None:  # it diverged
        return math.inf
    return scores["loss"] if "bits_per_byte" in scores else -scores.get("mean_accuracy", scores["accuracy"])


class Comparison:
    """A study's arms in one setup, with their records."""

    def __init__(self, study: Study, setup: Row, smoke: bool, rows: Sequence[Row]) -> None:
        self.arms, self.setup, self.smoke = study.arms(**setup), without_paths(setup), smoke
        self._by_seed: dict[tuple[str, str], dict[int, Row]] = {}
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        if (row["setup"], row["smoke"]) == (self.setup, self.smoke):
            recipe = Recipe.from_dict(row["recipe"])
            self._by_seed.setdefault((row["stage"], _settings(recipe)), {})[recipe.seed] = row

    def job(self, name: str, stage: str, recipe: Recipe, probe: Probe = Training.run, later: int = 0) -> Job:
        if self.smoke:  # five steps reach a CUDA graph's replay
            text: Row = {"context": 16, "validation_max_tokens": 1024} if recipe.is_text else {}
            text |= {"minutes": None, "context": 256} if recipe.examples else {}
            steps, evaluations = max(5, recipe.steps // 200), min(2, recipe.evaluations)
            recipe = recipe.changed(**text, steps=steps, batch_size=2, evaluations=evaluations, compile=False)
        labels = {"setup": self.setup, "arm": name, "stage": stage, "smoke": self.smoke}
        return Job(labels, recipe, probe, self.arms[name].priority + later)

    def _seeds(self, job: Job) -> dict[int, Row]:
        """A sweep's trial also serves as a run of the same recipe."""
        stage, settings = job.labels["stage"], _settings(job.recipe)
        trials = self._by_seed.get(("sweep", settings), {}) if stage == "run" else {}
        return trials | self._by_seed.get((stage, settings), {})

    def record(self, job: Job) -> Row | None:
        return self._seeds(job).get(job.recipe.seed)

    def sweep(self, name: str) -> tuple[list[Job], float | None]:
        """The trials that the arm's sweep asks for so far and, once they are all recorded, the rate that it chooses."""
        if (sweep := self.arms[name].sweep) is None:
            return [], self.arms[name].recipe.learning_rate
        powers = {-1, 0, 1}
        for _ in range(1 if self.smoke else 1 + EXTENSIONS):
            rates = {x: round(sweep.recipe.learning_rate * sweep.factor**x, 6) for x in sorted(powers, key=abs)}
            recipes = {x: sweep.recipe.changed(learning_rate=rate) for x, rate in rates.items()}
            trials = {x: self.job(name, "sweep", recipe, sweep.probe) for x, recipe in recipes.items()}
            losses = {x: tuning_loss(row) for x, job in trials.items() if (row := self.record(job))}
            if len(losses) < len(trials):
                return list(trials.values()), None
            best = min(losses, key=losses.__getitem__)  # of equals, the nearest to the centre
            powers |= {best - 1, best + 1}
        return list(trials.values()), rates[best]

    def jobs(self, name: str, seeds: Sequence[int] | None = None) -> Iterator[Job]:
        """All that the arm asks for so far, recorded or not."""
        arm, (trials, rate) = self.arms[name], self.sweep(name)
        yield from trials
        if rate is not None and arm.is_needed(self):
            for place, seed in enumerate(seeds or arm.seeds[: 2 if self.smoke else None]):
                yield self.job(name, "run", arm.recipe.changed(learning_rate=rate, seed=seed), arm.probe, place)

    def runs(self, name: str) -> list[Row]:
        """A record for each seed that has one."""
        if name not in self.arms or (rate := self.sweep(name)[1]) is None:
            return []
        found = self._seeds(self.job(name, "run", self.arms[name].recipe.changed(learning_rate=rate)))
        seeds = dict.fromkeys([*SEEDS, *sorted(found)])
        return [found[seed] for seed in seeds if seed in found and found[seed]["metrics"]]

    @property
    def finished(self) -> dict[str, list[Row]]:
        return {name: runs for name in self.arms if (runs := self.runs(name))}

    @property
    def rows(self) -> list[Row]:
        return [row for runs in self.finished.values() for row in runs]

    def values(self, name: str, metric: str = "accuracy", scale: float = 1) -> list[float]:
        return [scale * row["metrics"][metric] for row in self.runs(name) if row["metrics"].get(metric) is not None]

    def mean(self, name: str, metric: str = "accuracy") -> float:
        return fmean(self.values(name, metric))

    def timing(self, name: str) -> Row | None:
        return self.record(self.job(name, "timing", self.arms[name].recipe))
