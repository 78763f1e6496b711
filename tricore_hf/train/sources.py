"""What a run trains and is scored on. A batch depends only on the seed and the step, on any number of processes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tricore_hf.data.task import Samples, Task, answers_of, stream_seed
from tricore_hf.data.text import python_source, read_text
from tricore_hf.data.tokenizers import byte_tokenizer, task_tokenizer
from tricore_hf.data.tracks import get_task
from tricore_hf.metrics import formulas
from tricore_hf.modeling_tricore import IGNORED_LABEL
from tricore_hf.train.recipe import Recipe

# `input_ids`, and the `targets` that the same positions must predict.
Batch = dict[str, Tensor]
# Gives a batch's loss and likeliest next token at each position, on the CPU.
Predict = Callable[[Batch], tuple[Tensor, Tensor]]
Metrics = dict[str, Any]

# Held-out samples do not follow the run's seed, so that all runs are scored on the same ones.
HELD_OUT_SEED = 0
HELD_OUT_SAMPLES = {"validation": 256, "test": 2048}


def shifted(tokens: Tensor) -> Tensor:
    """What follows each position."""
    return torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED_LABEL)


class Source(ABC):
    tokenizer: PreTrainedTokenizerBase
    longest_row: int  # that training or scoring will feed
    generation_defaults: dict[str, Any]
    next_token_weight = 0.0

    @abstractmethod
    def batch(self, step: int, rows: slice, device: torch.device) -> Batch:
        """Some rows of one step's batch."""

    @abstractmethod
    def evaluate(self, predict: Predict, final: bool) -> Metrics:
        """Score a quick validation sample or, when `final`, the whole held-out set."""


class TaskSource(Source):
    """Fresh samples of a synthetic task."""

    STEPS_PER_BLOCK = 64  # generating is mostly launch overhead, so many steps are made at once

    def __init__(self, task: Task, recipe: Recipe) -> None:
        self.task, self.recipe = task, recipe
        self.tokenizer = task_tokenizer(task)
        self.longest_row = (task.stretched() or task).sample(1, 0)["input_ids"].shape[1]
        self.generation_defaults = {"max_new_tokens": 1}
        self.next_token_weight = task.next_token_weight
        self._block: Batch = {}
        self._block_key: tuple[int, torch.device] | None = None

    def batch(self, step: int, rows: slice, device: torch.device) -> Batch:
        index, offset = divmod(step, self.STEPS_PER_BLOCK)
        if self._block_key != (index, device):
            seed = stream_seed(self.recipe.seed, "train", index)
            samples = self.task.sample(self.STEPS_PER_BLOCK * self.recipe.batch_size, seed, device)
            self._block = {"input_ids": samples["input_ids"], "targets": shifted(samples["labels"])}
            self._block_key = (index, device)
        return {name: x.unflatten(0, (self.STEPS_PER_BLOCK, -1))[offset, rows] for name, x in self._block.items()}

    def evaluate(self, predict: Predict, final: bool) -> Metrics:
        split: Literal["test", "validation"] = "test" if final else "validation"
        metrics = score_samples(predict, self.task, held_out(self.task, split))
        if final and (longer := self.task.stretched()):
            metrics["stretched_accuracy"] = score_samples(predict, longer, held_out(longer, split))["accuracy"]
        return metrics


def held_out(task: Task, split: Literal["validation", "test"]) -> Samples:
    return task.sample(HELD_OUT_SAMPLES[split], stream_seed(HELD_OUT_SEED, split))


def score_samples(predict: Predict, task: Task, samples: Samples) -> Metrics:
    """A model's scores on samples of a task, and the floor on the same samples."""
    ids, answers = samples["input_ids"], answers_of(samples)
    losses, likeliest = predict({"input_ids": ids, "targets": shifted(ids)})
    predictions = likeliest[shifted(samples["labels"]) != IGNORED_LABEL].view_as(answers)
    metrics: Metrics = formulas.query_accuracy(predictions, answers)
    metrics["floor"] = formulas.query_accuracy(task.guess(ids), answers)["accuracy"]
    if "hot" in samples:
        metrics |= formulas.mutation_scores(predictions, answers, samples["hot"], samples["earlier_values"])
    if task.next_token_weight:
        metrics |= formulas.perplexity(losses.double().numpy(), ids[:, 1:].numel())
    return metrics


class TextSource(Source):
    """Windows of a text whose end is held out. No window crosses the cut."""

    QUICK_VALIDATION_TOKENS = 32768

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.tokenizer = byte_tokenizer()
        self.longest_row = recipe.context
        self.generation_defaults = {"max_new_tokens": 400, "do_sample": True, "temperature": 0.8}
        self.training, self.validation = split_text(recipe)
        if min(len(self.training), len(self.validation)) <= recipe.context:
            raise ValueError(
                f"{recipe.text or recipe.track} is too short: it leaves {len(self.training)} tokens to train on and "
                f"{len(self.validation)} to validate on, and each part needs more than the context of "
                f"{recipe.context}. Use more text or a smaller --context."
            )

    def _window_start(self, index: int) -> int:
        """Each epoch visits disjoint windows once, from a new offset and in a new order, without storing the order."""
        context, spare = self.recipe.context, len(self.training) - 1
        windows = max(1, spare // context - 1)
        epoch, place = divmod(index, windows)
        random = np.random.default_rng(stream_seed(self.recipe.seed, "train", epoch))
        offset, first = int(random.integers(spare - windows * context + 1)), int(random.integers(windows))
        stride = int(windows * random.uniform(0.58, 0.64))  # near the golden ratio, which spreads neighbours apart
        while math.gcd(stride, windows) != 1:
            stride += 1
        return offset + (first + place * stride) % windows * context

    def batch(self, step: int, rows: slice, device: torch.device) -> Batch:
        size, context = self.recipe.batch_size, self.recipe.context
        starts = [self._window_start(step * size + row) for row in range(size)[rows]]
        windows = torch.from_numpy(np.stack([self.training[x : x + context + 1] for x in starts])).to(device).long()
        return {"input_ids": windows[:, :-1], "targets": windows[:, 1:]}

    def evaluate(self, predict: Predict, final: bool) -> Metrics:
        tokens = self.validation if final else self.validation[: self.QUICK_VALIDATION_TOKENS + 1]
        return score_text(predict, tokens, self.recipe.context)


def split_text(recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    """The tokens to train on, and those held out."""
    tokens = python_source() if recipe.text is None else read_text(recipe.text)
    cut = int(len(tokens) * (1 - recipe.validation_fraction))
    return tokens[:cut], tokens[cut:]


def score_text(predict: Predict, tokens: np.ndarray, context: int) -> Metrics:
    """Score every token but the first, in consecutive windows that each start from an empty state."""
    text = torch.from_numpy(tokens.astype(np.int64))
    count = len(text) - 1
    context = min(context, count)
    padding = (0, -count % context)
    inputs = torch.nn.functional.pad(text[:-1], padding).view(-1, context)
    targets = torch.nn.functional.pad(text[1:], padding, value=IGNORED_LABEL).view(-1, context)
    losses, likeliest = predict({"input_ids": inputs, "targets": targets})
    nats = float(losses.double().sum())
    return (
        formulas.perplexity(nats, count)
        | formulas.bits_per_byte(nats, count)
        | formulas.query_accuracy(likeliest.flatten()[:count], text[1:])
    )


def load_source(recipe: Recipe) -> Source:
    return TextSource(recipe) if recipe.is_text else TaskSource(get_task(str(recipe.track), recipe.task), recipe)
