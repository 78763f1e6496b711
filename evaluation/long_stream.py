"""Feeds millions of tokens through TriCoreStream, and reports whether the state stays finite and memory flat."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import psutil
import torch

from evaluation.command import run_command
from evaluation.pages import table
from tricore_hf import TriCoreConfig, TriCoreForCausalLM, TriCoreStream
from tricore_hf.decoding_tricore import flatten
from tricore_hf.train.record import hardware

WRITES: dict[str, dict[str, Any]] = {
    "delta rule": {},
    "delta rule, no decay": {"fast_decay_init": 30},
    "Hebbian, no decay": {"fast_decay_init": 30, "enable_delta_rule": False},
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
FEEDS = 100


@dataclass(frozen=True)
class Reading:
    tokens: int
    largest_state_entry: float
    finite_logits: bool
    resident_bytes: int


def follow_stream(write: str, dtype: torch.dtype, tokens: int, seed: int = 0) -> list[Reading]:
    """A reading after each hundredth of a stream of random bytes through an untrained model."""
    if tokens < FEEDS:
        raise ValueError(f"tokens must be at least {FEEDS}, got {tokens}.")
    torch.manual_seed(seed)
    config = TriCoreConfig(hidden_size=64, head_dim=16, **WRITES[write])
    stream, readings = TriCoreStream(TriCoreForCausalLM(config).to(dtype).eval()), []
    for feed in range(1, FEEDS + 1):
        length = tokens * feed // FEEDS - stream.cache.seen_tokens
        logits = stream.feed(torch.randint(config.vocab_size, (1, length)))
        largest = torch.stack([x.abs().max() for x in flatten(stream.cache.states)]).max().item()
        resident = psutil.Process().memory_info().rss
        readings.append(Reading(stream.cache.seen_tokens, largest, bool(logits.isfinite().all()), resident))
    return readings


def main(tokens: int = 10_000_000, seed: int = 0) -> None:
    """Print each figure after the first tenth of the stream and at its end.

    Args:
        tokens: The length of each stream.
        seed: Seeds the weights and the tokens.
    """
    rows = []
    for write, precision in product(WRITES, DTYPES):
        readings = follow_stream(write, DTYPES[precision], tokens, seed)
        shown = readings[FEEDS // 10 - 1], readings[-1]
        largest = " → ".join(f"{x.largest_state_entry:,.2f}" for x in shown)
        resident = " → ".join(f"{x.resident_bytes / 2**20:.1f}" for x in shown)
        rows.append([write, precision, largest, "yes" if all(x.finite_logits for x in readings) else "no", resident])
    print(f"{tokens:,} tokens, seed {seed}, {hardware(torch.device('cpu'))}\n")
    print(table(["Write", "Weights", "Largest state entry", "Finite logits", "Resident MiB"], rows))


if __name__ == "__main__":
    run_command("long_stream", main)
