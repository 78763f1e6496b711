"""Multi-query associative recall, the benchmark of Arora and others' Zoology (2023)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tricore_hf.data.tasks.task import Draws, Samples, Task, statements
from tricore_hf.loss_tricore import IGNORED_LABEL

# The (tokens, pairs) whose mean accuracy is the benchmark's score.
SCORED_SHAPES = ((64, 4), (64, 8), (64, 16), (128, 32), (256, 64), (512, 128), (1024, 256))
_SLOT_EXPONENT = -0.99


@dataclass(frozen=True)
class Mqar(Task):
    """The pairs `key value`, then random tokens among which each key is asked once, more often early than late."""

    tokens: int = 256
    pairs: int = 64
    vocabulary: int = 8192

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.tokens % 2 == 0 and self.vocabulary % 2 == 0, "tokens and vocabulary must be even")
        self.require(1 <= self.pairs <= self.tokens // 4, "needs 1 ≤ pairs ≤ tokens / 4")
        self.require(self.pairs < self.vocabulary // 2, "needs pairs < vocabulary / 2")

    def generate(self, draws: Draws) -> Samples:
        first_value, slots = self.vocabulary // 2, self.tokens // 2 - self.pairs
        keys = 1 + draws.distinct(torch.ones(first_value - 1), self.pairs)
        values = first_value + draws.distinct(torch.ones(first_value), self.pairs)
        asked_at = 2 * (self.pairs + draws.distinct(torch.arange(1.0, slots + 1) ** _SLOT_EXPONENT, self.pairs))
        input_ids = torch.cat([statements(keys, values).flatten(1), draws.below(self.vocabulary, 2 * slots)], 1)
        targets = torch.full_like(input_ids, IGNORED_LABEL).scatter(1, asked_at, values)
        return {"input_ids": input_ids.scatter(1, asked_at, keys), "targets": targets}

    def token_names(self) -> list[str | None]:
        half = self.vocabulary // 2
        return ["_", *(f"k{i}" for i in range(1, half)), *(f"v{i}" for i in range(1, half + 1))]

    def guess(self, input_ids: Tensor) -> Tensor:
        """The values in their order: the first keys tend to draw the first slots."""
        return input_ids[:, 1 : 2 * self.pairs : 2]

    def scored_shapes(self) -> dict[str, "Mqar"]:
        return {f"pairs_{n}": replace(self, tokens=t, pairs=n) for t, n in SCORED_SHAPES}
