"""Training and scoring on a synthetic task."""

import hashlib
from statistics import fmean

import torch

from tricore_hf.data.tasks.task import Samples, Task, answers_of, stream_seed
from tricore_hf.data.tokenizers import task_tokenizer
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.metrics import formulas
from tricore_hf.train.recipe import Recipe
from tricore_hf.train.sources.base import Batch, Metrics, Predict, Source, shifted, shuffled_item

ROWS_PER_BLOCK = 4096  # making samples is mostly overhead per call, so many steps' are made at once
SAMPLES_PER_SHAPE = 256


def longest_row(recipe: Recipe) -> int:
    """In training or scoring."""
    *stages, task = recipe.tasks()
    return max(x.sample_length for x in (*stages, task, task.stretched() or task, *task.scored_shapes().values()))


class TaskSource(Source):
    """Fresh samples, generated on the training device."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.stages = recipe, recipe.tasks()
        self.task = self.stages[-1]
        self.tokenizer = task_tokenizer(self.task)
        self.row_length, self.longest_row = max(x.sample_length for x in self.stages), longest_row(recipe)
        self.generation_defaults = {"max_new_tokens": 1}
        self.next_token_weight = self.task.next_token_weight
        self._block: Batch = {}
        self._block_key: tuple[Task, int, torch.device] | None = None

    def load(self) -> None:
        if ":" in str(self.recipe.track):  # a user's code may be edited between two runs
            samples = self.task.sample(SAMPLES_PER_SHAPE, 0, torch.device("cpu"))
            content = [self.task.token_names(), samples["input_ids"].tolist(), samples["targets"].tolist()]
            self.fingerprint = hashlib.sha256(repr(content).encode()).hexdigest()

    def task_at(self, step: int) -> Task:
        recipe, easier = self.recipe, len(self.recipe.curriculum)
        if not easier:
            return self.task
        return self.stages[min(easier, int(easier * step / recipe.steps / recipe.curriculum_fraction))]

    def training_block(self, task: Task, index: int, count: int, device: torch.device) -> Samples:
        return task.sample(count, stream_seed(self.recipe.seed, "train", index), device)

    def held_out(self, split: str) -> Samples:
        return self.task.held_out(split)

    def batch(self, step: int, rows: slice, device: torch.device) -> Batch:
        steps = max(1, ROWS_PER_BLOCK // self.recipe.batch_size)
        (index, offset), task = divmod(step, steps), self.task_at(step)
        if self._block_key != (task, index, device):
            samples = self.training_block(task, index, steps * self.recipe.batch_size, device)
            self._block = {name: samples[name] for name in ("input_ids", "targets")}
            self._block_key = (task, index, device)
        return {name: x.unflatten(0, (steps, -1))[offset, rows] for name, x in self._block.items()}

    def evaluate(self, predict: Predict, final: bool) -> Metrics:
        metrics = score_samples(predict, self.task, self.held_out("test" if final else "validation"))
        if final and (longer := self.task.stretched()):
            metrics["stretched_accuracy"] = score_samples(predict, longer, longer.held_out("test"))["accuracy"]
        if final and (shapes := self.task.scored_shapes()):
            scores = {
                f"{name}_accuracy": score_samples(predict, x, x.held_out("test", SAMPLES_PER_SHAPE))["accuracy"]
                for name, x in shapes.items()
            }
            metrics |= scores | {"mean_accuracy": fmean(scores.values())}
        return metrics


class StoredTaskSource(TaskSource):
    """The rows of a dataset that `tricore data` wrote."""

    def load(self) -> None:
        from datasets import load_dataset
        from datasets.fingerprint import Hasher

        recipe = self.recipe
        dataset = load_dataset(recipe.dataset, recipe.track)
        if (stored := dataset["train"][0].get("task")) != repr(self.task):
            raise ValueError(
                f"The {recipe.track} rows of {recipe.dataset} are samples of {stored}, not of {self.task}. "
                "Pass the --task options that they were exported with."
            )
        self.fingerprint = Hasher.hash(repr([(len(x), x[:64]["text"], x[-64:]["text"]) for x in dataset.values()]))
        self.splits = dataset.remove_columns(["text", "task"]).with_format("torch")

    def _rows(self, split: str, rows: list[int] | slice) -> Samples:
        samples = self.splits[split][rows]
        samples["targets"] = shifted(samples.pop("labels"))
        return samples

    def training_block(self, task: Task, index: int, count: int, device: torch.device) -> Samples:
        stored = len(self.splits["train"])
        rows = [shuffled_item(self.recipe.seed, index * count + i, stored) for i in range(count)]
        return {name: x.to(device) for name, x in self._rows("train", rows).items()}

    def held_out(self, split: str) -> Samples:
        return self._rows(split, slice(None))


def score_samples(predict: Predict, task: Task, samples: Samples) -> Metrics:
    """A model's scores on samples of a task, and the floor on the same samples."""
    ids, targets, answers = samples["input_ids"], samples["targets"], answers_of(samples)
    losses, likeliest = predict({"input_ids": ids, "targets": shifted(ids) if task.next_token_weight else targets})
    predictions = likeliest[targets != IGNORED_LABEL].view_as(answers)
    metrics: Metrics = formulas.query_accuracy(predictions, answers)
    metrics["floor"] = formulas.query_accuracy(task.guess(ids), answers)["accuracy"]
    if "hot" in samples:
        metrics |= formulas.mutation_scores(predictions, answers, samples["hot"], samples["earlier_values"])
    if task.next_token_weight:
        metrics |= formulas.perplexity(losses.double().numpy(), ids[:, 1:].numel())
    return metrics
