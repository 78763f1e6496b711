"""The tracks: tasks with a fixed model size and training length."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from tricore_hf.data.chains import Chains
from tricore_hf.data.programs import Bytecode, Infix, Mutation
from tricore_hf.data.task import Task


@dataclass(frozen=True)
class Track:
    task: Task | None  # None for source code, which is text
    hidden_size: int
    steps: int
    max_loops: int = 2
    learning_rate: float = 3e-3


SOURCE_CODE_CONTEXT = 96
TRACKS = {
    "two_hop": Track(Chains(hops=2, chains=6, gap=16, tier_size=20), hidden_size=128, steps=500),
    "bytecode": Track(Bytecode(), hidden_size=128, steps=450),
    "three_hop": Track(Chains(hops=3, tier_size=15), hidden_size=128, steps=450),
    "source_code": Track(None, hidden_size=128, steps=300),
    "two_hop_small": Track(Chains(hops=2, gap=8, tier_size=20), hidden_size=64, steps=350),
    "infix": Track(Infix(), hidden_size=64, steps=350),
    "four_hop": Track(Chains(hops=4, tier_size=19), hidden_size=128, steps=500, max_loops=3),
    "mutation": Track(Mutation(), hidden_size=64, steps=400),
    "eight_hop": Track(Chains(hops=8, tier_size=16), hidden_size=256, steps=700, max_loops=7, learning_rate=1e-3),
}


def get_track(name: str) -> Track:
    if name not in TRACKS:
        raise ValueError(f"There is no track {name!r}. The tracks are {', '.join(TRACKS)}.")
    return TRACKS[name]


def get_task(name: str, parameters: Mapping[str, int] | None = None) -> Task:
    """A synthetic track's task, with some of its parameters changed."""
    task = get_track(name).task
    if task is None:
        raise ValueError(f"The {name} track is text, and has no task parameters.")
    known = [parameter.name for parameter in fields(task)]
    if unknown := sorted(set(parameters or ()) - set(known)):
        raise ValueError(f"The {name} track has no parameter {unknown[0]!r}. It has {', '.join(known)}.")
    return replace(task, **parameters or {})
