"""What the synthetic tasks share: random streams, drawing without replacement, and the layout of a sample."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tricore_hf.loss_tricore import IGNORED_LABEL

Samples = dict[str, Tensor]
END = 0  # the id of `;`
HELD_OUT_SAMPLES = {"validation": 256, "test": 2048}
_LARGEST_PARAMETER = 10**8


def stream_seed(seed: int, stream: str, index: int = 0) -> int:
    """Unrelated seeds for each named stream and block, so that no split ever replays another."""
    return int(np.random.SeedSequence([seed, zlib.crc32(stream.encode()), index]).generate_state(1, np.uint64)[0])


class Draws:
    """Random choices for a batch of samples, all made on one device."""

    def __init__(self, count: int, seed: int, device: torch.device | str) -> None:
        self.count, self.device = count, device
        self.generator = torch.Generator(device).manual_seed(seed)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(self.count, *shape, generator=self.generator, device=self.device)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, (self.count, *shape), generator=self.generator, device=self.device)

    def orders(self, *shape: int) -> Tensor:
        """Independent permutations along the last axis."""
        return self.uniform(*shape).argsort(-1)

    def distinct(self, weights: Tensor, number: int) -> Tensor:
        """[count, number] indices into `weights`, drawn in proportion to them and without replacement."""
        return weights.to(self.device).expand(self.count, -1).multinomial(number, generator=self.generator)

    def entities(self, tiers: int, tier_size: int, per_tier: int) -> Tensor:
        """[count, tiers, per_tier] distinct ids. Tier i holds the ids from 1 + i·tier_size."""
        first_ids = 1 + tier_size * torch.arange(tiers, device=self.device)
        return self.orders(tiers, tier_size)[..., :per_tier] + first_ids[:, None]

    def shuffled(self, statements: Tensor) -> Tensor:
        """Reorder [count, ..., n, words] along n."""
        return statements.take_along_dim(self.orders(*statements.shape[1:-1])[..., None], -2)


def statements(*words: Tensor | int) -> Tensor:
    """Stack ids of one shape [count, ..., n], and constant ids, into statements [count, ..., n, words]."""
    like = next(word for word in words if isinstance(word, Tensor))
    return torch.stack([word if isinstance(word, Tensor) else torch.full_like(like, word) for word in words], -1)


def assemble(body: list[Tensor], queries: Tensor, answers: Tensor, asked_at: int) -> Samples:
    """Join statements into rows that end with the queries. Word `asked_at` of a query must predict its answer."""
    input_ids = torch.cat([part.flatten(1) for part in (*body, queries)], 1)
    targets = torch.full_like(input_ids, IGNORED_LABEL)
    targets[:, -queries[0].numel() + asked_at :: queries.shape[-1]] = answers
    return {"input_ids": input_ids, "targets": targets}


def answers_of(samples: Samples) -> Tensor:
    """[count, queries]."""
    targets = samples["targets"]
    return targets[targets != IGNORED_LABEL].view(len(targets), -1)


@dataclass(frozen=True)
class Task(ABC):
    """A generator of samples. Its fields are its parameters."""

    next_token_weight: ClassVar[float] = 0.0  # of the next-token loss on every position, beside the answers' loss

    def __post_init__(self) -> None:
        for parameter in fields(self):
            self.require(not hasattr(Task, parameter.name), f"Task uses the name {parameter.name}, so choose another")
            value = getattr(self, parameter.name)
            rule = f"{parameter.name} must be a whole number from 0 to {_LARGEST_PARAMETER:,}"
            self.require(type(value) is int and 0 <= value <= _LARGEST_PARAMETER, rule)

    def require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise ValueError(f"Impossible task {self}: {rule}.")

    def sample(self, count: int, seed: int, device: torch.device | str = "cpu") -> Samples:
        """`count` samples, which depend only on the seed and the kind of device."""
        return self.generate(Draws(count, seed, device))

    @property
    def sample_length(self) -> int:
        return self.sample(1, 0)["input_ids"].shape[1]

    def held_out(self, split: str, count: int | None = None) -> Samples:
        """The validation or test samples. They do not follow a run's seed, so all runs are scored on the same ones."""
        return self.sample(count or HELD_OUT_SAMPLES[split], stream_seed(0, split))

    @abstractmethod
    def generate(self, draws: Draws) -> Samples:
        """`input_ids` and `targets` [draws.count, length], and whatever else the task's metrics need.

        A target is what the model must predict after reading that position, or -100. All rows have equally many.
        """

    @abstractmethod
    def token_names(self) -> list[str | None]:
        """A readable name for each id of the vocabulary; None for ids that are never used."""

    def guess(self, input_ids: Tensor) -> Tensor:
        """The answers [count, queries] of the best known rule that looks nothing up. Its accuracy is the floor.

        Unless a task knows better, that is always the answer that is commonest in the validation samples.
        """
        answers = answers_of(self.held_out("validation"))
        return answers.flatten().mode().values.expand(len(input_ids), answers.shape[1])

    def stretched(self) -> "Task | None":
        """The longer version on which a trained model is also tested, if there is one."""
        return None

    def scored_shapes(self) -> "Mapping[str, Task]":
        """By name, the versions over which a benchmark takes its mean accuracy, if the task is such a benchmark."""
        return {}


def padded_vocabulary(used: int) -> int:
    return max(64, -(-used // 32) * 32)
