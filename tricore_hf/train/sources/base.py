"""What every source provides. A batch depends only on the seed and the step, on any number of processes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tricore_hf.data.tasks.task import stream_seed
from tricore_hf.loss_tricore import IGNORED_LABEL

# `input_ids`, the `targets` that the same positions must predict and, for packed documents, `position_ids`.
# Where rows differ in their number of targets, `count` is that of the whole step over the number of processes.
Batch = dict[str, Tensor]
# Gives a batch's loss and likeliest next token at each position, on the CPU.
Predict = Callable[[Batch], tuple[Tensor, Tensor]]
Metrics = dict[str, Any]


class Source(ABC):
    tokenizer: PreTrainedTokenizerBase
    row_length: int  # in training
    longest_row: int  # in training or scoring
    generation_defaults: dict[str, Any]
    next_token_weight = 0.0
    has_one_shape = True  # whether every batch is one set of rows of a length that its stage fixes
    fingerprint = ""  # of stored data, so that a run is not resumed on other data
    account: dict[str, Any] | None = None  # of what was read and skipped
    training_tokens: int | None = None  # where they are finite

    @property
    def vocab_size(self) -> int:
        """It reaches the highest id, since a tokenizer's ids may have gaps."""
        return max(self.tokenizer.get_vocab().values()) + 1

    def describe(self) -> str:
        """The account of what was read, for people."""
        return ""

    def load(self) -> None:  # noqa: B027
        """Read any stored data, which can take long."""

    @abstractmethod
    def batch(self, step: int, rows: slice, device: torch.device) -> Batch:
        """Some rows of one step's batch."""

    def batch_in_run(self, step: int, total_steps: int, rows: slice, device: torch.device) -> Batch | list[Batch]:
        """`batch`, for a source that goes through stages, or that divides its rows into parts by itself."""
        return self.batch(step, rows, device)

    def tokens_in(self, step: int, total_steps: int) -> int:
        """Over all processes, or 0 where it follows from the recipe."""
        return 0

    @abstractmethod
    def evaluate(self, predict: Predict, final: bool) -> Metrics:
        """Score a quick validation sample or, when `final`, the whole test set."""


def on_device(batch: Batch, device: torch.device) -> Batch:
    # CUDA has read the tensor by the time that the call returns. Other devices may read it after it is freed.
    return {name: x.to(device, non_blocking=device.type == "cuda") for name, x in batch.items()}


def shifted(tokens: Tensor) -> Tensor:
    """What follows each position."""
    return torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED_LABEL)


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, count: int) -> tuple[int, int]:
    random = np.random.default_rng(stream_seed(seed, "order", epoch))
    stride = int(count * random.uniform(0.58, 0.64))  # near the golden ratio, which spreads neighbours apart
    while math.gcd(stride, count) != 1:
        stride += 1
    return int(random.integers(count)), stride


def shuffled_item(seed: int, index: int, count: int) -> int:
    """The index-th item visited, when each epoch visits all `count` items in a new order that is never stored."""
    epoch, place = divmod(index, count)
    first, stride = _epoch_order(seed, epoch, count)
    return (first + place * stride) % count
