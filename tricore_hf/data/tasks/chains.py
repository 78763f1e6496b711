"""Multi-hop recall: follow a chain of facts from its first entity to its last."""

from dataclasses import dataclass, replace
from string import ascii_lowercase

from torch import Tensor

from tricore_hf.data.tasks.task import END, Draws, Samples, Task, assemble, padded_vocabulary, statements


@dataclass(frozen=True)
class Chains(Task):
    """For each hop the facts `from to ;`, then `gap` tokens of distractors `entity ;`, then the queries `key ;`."""

    hops: int = 2
    chains: int = 4
    gap: int = 12
    queries: int = 4
    tier_size: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(1 <= self.hops < len(ascii_lowercase), "needs 1 to 25 hops")
        self.require(1 <= self.queries <= self.chains <= self.tier_size, "needs 1 ≤ queries ≤ chains ≤ tier_size")
        self.require(self.gap % 2 == 0, "the gap must be even")

    def generate(self, draws: Draws) -> Samples:
        entities = draws.entities(self.hops + 1, self.tier_size, self.chains)
        facts = draws.shuffled(statements(entities[:, :-1], entities[:, 1:], END))
        # Drawn uniformly: distractors in chain order would let position stand in for hops.
        distractors = entities.flatten(1).gather(1, draws.below(self.hops * self.chains, self.gap // 2))
        asked = draws.orders(self.chains)[:, : self.queries]
        queries = statements(entities[:, 0].gather(1, asked), END)
        return assemble([facts, statements(distractors, END)], queries, entities[:, -1].gather(1, asked), asked_at=0)

    def token_names(self) -> list[str | None]:
        names: list[str | None] = [";"]
        names += [f"{tier}{i + 1}" for tier in ascii_lowercase[: self.hops + 1] for i in range(self.tier_size)]
        return names + [None] * (padded_vocabulary(len(names)) - len(names))

    def guess(self, input_ids: Tensor) -> Tensor:
        """The value of the last fact, which ends one of the chains."""
        return input_ids[:, 3 * self.hops * self.chains - 2, None].expand(-1, self.queries)

    def stretched(self) -> "Chains":
        return replace(self, gap=4 * self.gap)
