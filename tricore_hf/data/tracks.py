"""The tracks: tasks with a fixed model size and training length."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tricore_hf.data.chains import Chains
from tricore_hf.data.mqar import Mqar
from tricore_hf.data.programs import Bytecode, Infix, Mutation
from tricore_hf.data.task import Task


@dataclass(frozen=True)
class Track:
    task: Task | None  # None for source code, which is text
    hidden_size: int
    steps: int
    max_loops: int = 2
    learning_rate: float = 3e-3
    batch_size: int = 64
    tricore: Mapping[str, Any] = field(default_factory=dict)  # where the model differs from the other tracks'


SOURCE_CODE_CONTEXT = 96
# The largest state of 17,408 bytes that has one head. MQAR has no syntax, and so no roles.
_MQAR_MODEL = {
    "num_heads": 1,
    "head_dim": 64,
    "discover_roles": False,
    "use_token_gate_table": False,
    "tie_word_embeddings": True,
    "text_init": True,
    "gate_gain": 1.0,
    "trace_gate_init": 3.0,
    "readout_init": 64.0,
    "lookback": True,  # by which the write gate tells the pairs from the filler
    "dropout": 0.3,  # or the training rows are soon too easy to teach it that
}
TRACKS = {
    "two_hop": Track(Chains(hops=2, chains=6, gap=16, tier_size=20), hidden_size=128, steps=500),
    "bytecode": Track(Bytecode(), hidden_size=128, steps=450),
    "three_hop": Track(Chains(hops=3, tier_size=15), hidden_size=128, steps=450),
    "source_code": Track(None, hidden_size=128, steps=300, batch_size=32),
    "two_hop_small": Track(Chains(hops=2, gap=8, tier_size=20), hidden_size=64, steps=350),
    "infix": Track(Infix(), hidden_size=64, steps=350),
    "four_hop": Track(Chains(hops=4, tier_size=19), hidden_size=128, steps=500, max_loops=3),
    "mutation": Track(Mutation(), hidden_size=64, steps=400),
    "eight_hop": Track(Chains(hops=8, tier_size=16), hidden_size=256, steps=700, max_loops=7, learning_rate=1e-3),
    "mqar": Track(Mqar(), 192, steps=1600, max_loops=0, learning_rate=4e-3, batch_size=16, tricore=_MQAR_MODEL),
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
