"""Trains the arms one after another, and stores a record as each run ends."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from evaluation.records import Row, add_row, read_rows, thinned
from evaluation.study import probes
from evaluation.study.arms import arms_of, capacity_recipes, tricore_recipe
from evaluation.sweep import EXTENSIONS, best_rate
from tricore_hf.data.tasks.programs import Mutation
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.tasks import TaskSource

SMOKE_STEPS = 3
LONG_RUN_STEPS = 4  # times the track's, at least


class Study:
    """Runs what `path` does not hold yet. A smoke study takes only a few steps in each run."""

    def __init__(self, path: Path, seeds: Sequence[int], longest_recall: int, smoke: bool) -> None:
        self.path, self.seeds, self.smoke = path, seeds, smoke
        self.recall_lengths = tuple(x for x in probes.RECALL_LENGTHS if x <= longest_recall)
        self.rows = read_rows(path)
        if any(row.get("smoke", False) != smoke for row in self.rows):
            raise ValueError(f"Smoke runs and real runs cannot share {path.parent}. Choose another --output_dir.")

    def run_track(self, track: str, arms: Sequence[str] | None) -> None:
        for arm in arms_of(track):
            if arms is not None and arm not in arms:
                continue
            if arm == "gpt2_long":
                self._run_long_gpt2(track)
                continue
            recipe = self._tuned_gpt2(track) if arm == "gpt2" else tricore_recipe(track, arm)
            for seed in self.seeds:
                self._run(arm, recipe, seed)
        if track == "mutation" and "capacity" in (arms or ["capacity"]):
            for recipe in capacity_recipes()[: 2 if self.smoke else None]:
                self._run("capacity", recipe, self.seeds[0])

    def _tuned_gpt2(self, track: str) -> Recipe:
        """The rate is chosen on validation data, at the first seed. A sweep that is best at an end is extended."""
        base = Recipe.for_track(track, "gpt2")

        def loss_at(rate: float) -> float:
            scores = self._run("gpt2_sweep", base.changed(learning_rate=rate), self.seeds[0])["validation"]
            return scores["loss"] if base.is_text else -scores["accuracy"]

        return base.changed(learning_rate=best_rate(loss_at, base.learning_rate, 3.0, 0 if self.smoke else EXTENSIONS))

    def _run_long_gpt2(self, track: str) -> None:
        """One run that takes at least as long as our median run did."""
        ours = median(self._run("default", tricore_recipe(track, "default"), x)["train_seconds"] for x in self.seeds)
        recipe = self._tuned_gpt2(track)
        steps = LONG_RUN_STEPS * recipe.steps
        while True:
            seconds = self._run("gpt2_long", recipe.changed(steps=steps), self.seeds[0])["train_seconds"]
            if seconds >= ours or self.smoke:
                return
            steps *= math.ceil(1.2 * ours / seconds)

    def _run(self, arm: str, recipe: Recipe, seed: int) -> Row:
        recipe = recipe.changed(seed=seed, evaluations=0, mixed_precision="no")
        if self.smoke:
            recipe = recipe.changed(steps=SMOKE_STEPS)
        for row in self.rows:
            if row["arm"] == arm and Recipe.from_dict(row["recipe"]) == recipe:
                return row

        training = Training(recipe)
        row = {"arm": arm, "smoke": self.smoke, **training.run(), "validation": training.evaluate(final=False)}
        row["history"] = [[x["step"], x["loss"]] for x in thinned(row["history"])]
        if recipe.model.architecture == "tricore" and isinstance(training.source, TaskSource):
            self._probe(row, training, training.source)
        training.accelerator.free_memory()
        self.rows.append(row)
        add_row(self.path, row)
        print(f"{recipe.track} {arm} seed {seed}: {row['metrics']['accuracy']:.2%} in {row['train_seconds']} s")
        return row

    def _probe(self, row: Row, training: Training, source: TaskSource) -> None:
        model, task, arm = training.model.eval(), source.task, row["arm"]
        row["metrics"] |= probes.gate_statistics(model, task)
        if arm == "default":
            track = row["recipe"]["track"]
            row["metrics"]["reference_samples_accuracy"] = probes.accuracy_on_reference_samples(training.predict, track)
        if isinstance(task, Mutation) and arm in ("default", "reference"):
            row["recall_by_length"] = probes.recall_by_length(model, task, self.recall_lengths)
            row["recall_by_facts"] = probes.recall_by_facts(training.predict, task)
