"""Tasks in which aliases name variables, variables hold literals, and a query asks for an alias's literal."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tricore_hf.data.tasks.task import END, Draws, Samples, Task, assemble, padded_vocabulary, statements


@dataclass(frozen=True)
class ProgramTask(Task):
    """Three tiers of ids, for aliases, variables and literals, and keywords at the end of the vocabulary."""

    variables: int = 4
    nops: int = 4
    queries: int = 4
    tier_size: int = 16
    keywords: ClassVar[tuple[str, ...]] = ("=", "LET", "SET", "RET", "NOP")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(1 <= self.queries <= self.variables <= self.tier_size, "needs 1 ≤ queries ≤ variables ≤ tier_size")

    def token_names(self) -> list[str | None]:
        names: list[str | None] = [";"]
        names += [f"{prefix}{i + 1}" for prefix in ("a", "v", "") for i in range(self.tier_size)]
        used = len(names) + len(self.keywords)
        return [*names, *[None] * (padded_vocabulary(used) - used), *self.keywords]

    def keyword_ids(self) -> range:
        vocab_size = len(self.token_names())
        return range(vocab_size - len(self.keywords), vocab_size)

    def _idle_variables(self, draws: Draws, variables: Tensor) -> Tensor:
        """What the NOPs mention: the variables in turn, in an order that tells nothing."""
        turns = torch.arange(self.nops, device=draws.device) % self.variables
        return variables.gather(1, draws.orders(self.variables))[:, turns]


@dataclass(frozen=True)
class Infix(ProgramTask):
    """`LET alias = var ;`, `SET var = literal ;`, `NOP var = ; ;` and then `RET alias = ; ;`."""

    def generate(self, draws: Draws) -> Samples:
        equals, let, assign, ret, nop = self.keyword_ids()
        aliases, variables, literals = draws.entities(3, self.tier_size, self.variables).unbind(1)
        asked = draws.orders(self.variables)[:, : self.queries]
        assigned, assigned_values, final_values, extras = self._assignments(draws, variables, literals, asked)
        body = [
            draws.shuffled(statements(let, aliases, equals, variables, END)),
            statements(assign, assigned, equals, assigned_values, END),
            statements(nop, self._idle_variables(draws, variables), equals, END, END),
        ]
        queries = statements(ret, aliases.gather(1, asked), equals, END, END)
        return assemble(body, queries, final_values.gather(1, asked), asked_at=2) | extras

    def _assignments(
        self, draws: Draws, variables: Tensor, literals: Tensor, asked: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Samples]:
        """The SET statements' variables and literals in order, each variable's final value, and extra columns."""
        return variables, literals, literals, {}

    def _literals_set(self, input_ids: Tensor) -> Tensor:
        words = input_ids.unflatten(1, (-1, 5))
        return words[:, self.variables : -self.nops - self.queries, 3]

    def guess(self, input_ids: Tensor) -> Tensor:
        return self._literals_set(input_ids)[:, :1].expand(-1, self.queries)


@dataclass(frozen=True)
class Mutation(Infix):
    """Infix, where the `hot` variables are SET again in every round, and the latest value counts."""

    nops: int = 6
    hot: int = 2
    rounds: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(1 <= self.hot <= self.variables and self.rounds >= 1, "needs 1 ≤ hot ≤ variables, and a round")

    def _assignments(
        self, draws: Draws, variables: Tensor, literals: Tensor, asked: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Samples]:
        static = self.variables - self.hot
        picks = draws.orders(self.rounds, self.variables)[..., : self.hot]
        hot_values = literals[:, None].take_along_dim(picks, -1)  # [count, rounds, hot]
        rounds = draws.shuffled(statements(variables[:, None, static:].expand_as(hot_values), hot_values))
        assignments = torch.cat([statements(variables, literals)[:, :static], rounds.flatten(1, 2)], 1)
        final_values = torch.cat([literals[:, :static], hot_values[:, -1]], 1)
        # A static variable has no earlier values: -1 stands for none.
        earlier = torch.nn.functional.pad(hot_values[:, :-1].mT, (0, 0, static, 0), value=-1)
        extras = {"hot": asked >= static, "earlier_values": earlier.take_along_dim(asked[..., None], 1)}
        return assignments[..., 0], assignments[..., 1], final_values, extras

    def guess(self, input_ids: Tensor) -> Tensor:
        literals = self._literals_set(input_ids)
        final_values = torch.cat([literals[:, : self.variables - self.hot], literals[:, -self.hot :]], 1)
        return final_values.mode(1, keepdim=True).values.expand(-1, self.queries)


@dataclass(frozen=True)
class Bytecode(ProgramTask):
    """`LET alias var ;`, `ALIAS var literal ;`, `NOP var ; ;` and then `RET alias literal ;`."""

    variables: int = 6
    tier_size: int = 18
    keywords: ClassVar[tuple[str, ...]] = ("LET", "ALIAS", "NOP", "RET")
    next_token_weight: ClassVar[float] = 0.25

    def generate(self, draws: Draws) -> Samples:
        let, alias, nop, ret = self.keyword_ids()
        aliases, variables, literals = draws.entities(3, self.tier_size, self.variables).unbind(1)
        body = [
            statements(let, aliases, variables, END),
            draws.shuffled(statements(alias, variables, literals, END)),
            statements(nop, self._idle_variables(draws, variables), END, END),
        ]
        queries = draws.shuffled(statements(ret, aliases, literals, END))[:, : self.queries]
        return assemble(body, queries, queries[..., 2], asked_at=1)

    def guess(self, input_ids: Tensor) -> Tensor:
        """The first literal that has not been returned yet."""
        literals = input_ids.unflatten(1, (-1, 4))[..., 2]
        declared, returned = literals[:, self.variables : 2 * self.variables], literals[:, -self.queries :]
        is_returned = (returned[..., None] == declared[:, None]).long()
        return declared.gather(1, (is_returned.cumsum(1) - is_returned).argmin(-1))
