"""Trains and times what a study's records lack, and stores each record as its run ends."""

import gc
import sys
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import asdict, replace
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

import torch

from evaluation.command import check_names
from evaluation.comparison import Comparison, Job, Study, identity
from evaluation.records import Row, add_rows, provenance, read_rows
from evaluation.timing import Call, default_device, time_together
from tricore_hf.train.card_text import without_paths
from tricore_hf.train.loop import Training
from tricore_hf.train.recipe import Recipe


def next_step(training: Training) -> Call:
    steps = cycle(range(training.recipe.steps))
    return lambda: training.step(next(steps))


def _record(job: Job, measured: Row) -> Row:
    """A run that was kept from earlier names its own commit and hardware."""
    return job.labels | provenance(default_device()) | measured | {"recipe": without_paths(asdict(job.recipe))}


def train(job: Job) -> Row:
    gc.collect()
    torch.cuda.empty_cache()  # other processes may share the GPU
    training = Training(job.recipe)
    try:
        row = job.probe(training)
    except FloatingPointError:
        if job.labels["stage"] != "sweep":
            raise
        return _record(job, {"metrics": None, "validation": None})
    if "validation" not in row:  # a corpus has one held-out part, and a track has two
        row["validation"] = row["metrics"] if job.recipe.text else training.evaluate(final=False)
    history = row["history"]
    row["history"] = [x for x in history if "validation" in x] or history[:: max(1, len(history) // 10)]
    row.pop("data", None)  # it names local paths, and the setup identifies the corpus
    return _record(job, row)


class Runner:
    """Goes on from the records in a folder. Several runners may share one.

    Args:
        arms: Only these arms, as in `--arms [gpt2]`.
        seeds: These seeds, in place of each arm's own.
        jobs: How many runs to train at once, each in a process of its own.
        cuda_graph: false trains without CUDA graphs, which changes only the speed.
        redo: Whether to run everything again, in place of what the records hold.
        smoke: A quick check that everything runs, with a few tiny steps.
    """

    def __init__(
        self,
        study: Study,
        setups: Sequence[Row],
        records: Path,
        arms: list[str] | None = None,
        seeds: list[int] | None = None,
        jobs: int = 1,
        cuda_graph: bool = True,
        redo: bool = False,
        smoke: bool = False,
    ) -> None:
        if jobs < 1:
            raise ValueError(f"--jobs must be at least 1, got {jobs}.")
        self.path, self.seeds, self.jobs, self.cuda_graph = study.path(records), seeds, jobs, cuda_graph
        rows = [] if redo else read_rows(self.path)
        self.comparisons = [Comparison(study, setup, smoke, rows) for setup in setups]
        every = [(x, name, name.partition(":")[0]) for x in self.comparisons for name in x.arms]
        check_names("arm", arms, dict.fromkeys(family for *_, family in every))
        self.chosen = [(x, name) for x, name, family in every if not arms or family in arms]

    def missing(self) -> list[Job]:
        """The most important first. More may follow once these are recorded."""
        jobs = (job for x, name in self.chosen for job in x.jobs(name, self.seeds) if not x.record(job))
        eager: Row = {} if self.cuda_graph else {"cuda_graph": False}
        return sorted((replace(x, recipe=x.recipe.changed(**eager)) for x in jobs), key=lambda job: job.priority)

    def train(self) -> None:
        if self.jobs > 1:
            return self._train_in_processes()
        while missing := self.missing():
            self._store(train(missing[0]))

    def _train_in_processes(self) -> None:
        """A run that fails does not stop the others."""
        threads, started, failures = max(1, torch.get_num_threads() // self.jobs), [], 0
        running: dict[Future[Row], Job] = {}
        with ProcessPoolExecutor(self.jobs, get_context("spawn"), torch.set_num_threads, (threads,)) as pool:
            while True:
                for job in self.missing():
                    if len(running) < self.jobs and (run := (job.labels["setup"], job.recipe)) not in started:
                        running[pool.submit(train, job)] = job
                        started.append(run)
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    job = running.pop(future)
                    if error := future.exception():
                        failures += 1
                        print(f"{_title(job.labels, job.recipe)} failed: {error.__cause__ or error}", file=sys.stderr)
                    else:
                        self._store(future.result())
        if failures:
            raise ChildProcessError(f"{failures} runs failed. The others are in {self.path}.")

    def time(self, names: Sequence[str]) -> None:
        """Time steps apart from the runs, which may have shared the machine. If one arm has no time, all take turns."""
        for comparison in self.comparisons:
            chosen = [name for x, name in self.chosen if x is comparison and name in names]
            if all(map(comparison.timing, chosen)):
                continue
            jobs = {name: comparison.job(name, "timing", comparison.arms[name].recipe) for name in chosen}
            steps = {name: next_step(Training(job.recipe)) for name, job in jobs.items()}
            seconds, rounds = (0, 1) if comparison.smoke else (10, 10)
            for name, times in time_together(steps, default_device(), seconds, warm_up=4, rounds=rounds).items():
                self._store(_record(jobs[name], {"step_seconds": times["median"]}))

    def _store(self, row: Row) -> None:
        add_rows(self.path, [row], identity)
        for comparison in self.comparisons:
            comparison.add(row)
        shown = row | (row.get("metrics") or {})
        names = ("step_seconds", "accuracy", "mean_accuracy", "bits_per_byte", "train_seconds")
        scores = ", ".join(f"{name} {shown[name]:.4g}" for name in names if name in shown)
        print(f"{_title(row, Recipe.from_dict(row['recipe']))}: {scores or 'diverged'}", flush=True)


def _title(labels: Row, recipe: Recipe) -> str:
    name = f"{next(iter(labels['setup'].values()))} {labels['arm']} {labels['stage']}"
    return f"{name}, learning rate {recipe.learning_rate}, seed {recipe.seed}"
