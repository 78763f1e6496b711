"""What one delta-rule memory recalls on MQAR with random codes and perfect gates, and no training."""

from statistics import fmean

import torch
from torch.nn import functional

from evaluation.command import run_command
from tricore_hf.data.tasks.mqar import Mqar
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.ops_tricore import TORCH_OPERATORS

_QUERIES = 16384  # of each shape


def recall(task: Mqar, codes: torch.Tensor, rate: float, writes_filler: bool) -> float:
    """Each value that follows a key is written under it. In the filler, only the context tells that it is no pair."""
    samples, first_value = task.sample(_QUERIES // task.pairs, seed=0), task.vocabulary // 2
    keys, following, labels = samples["input_ids"][:, ::2], samples["input_ids"][:, 1::2], samples["targets"][:, ::2]
    written = (keys < first_value) & (following >= first_value)
    written[:, task.pairs :] &= writes_filler
    # A key is read before what follows it is written, so the writes run one place behind.
    addresses, values, rates = (x.roll(1, 1)[:, :, None] for x in (codes[keys], codes[following], rate * written))
    rates[:, 0], size = 0, codes.shape[1]
    no_decay, no_hops, empty = torch.zeros(1), torch.zeros(0, 1, size, size), torch.zeros(len(keys), 1, size, size)
    reads, one_read, no_events = codes[keys][:, :, None], torch.ones_like(rates), torch.zeros_like(keys).byte()
    recalled, _ = TORCH_OPERATORS.memory(
        addresses, values, reads, rates, no_decay, no_hops, one_read, empty, no_events, True
    )
    asked = labels != IGNORED_LABEL
    answers = first_value + (recalled[asked][:, 0] @ codes[first_value:].T).argmax(-1)
    return (answers == labels[asked]).float().mean().item()


def main(head_dim: int = 64) -> None:
    """Print the mean accuracy at several rates of writing.

    Args:
        head_dim: The size of the memory's keys and values.
    """
    task = Mqar()
    codes = torch.randn(task.vocabulary, head_dim, generator=torch.Generator().manual_seed(0))
    codes = functional.normalize(codes, dim=-1)
    for writes_filler in (True, False):
        for rate in (0.01, 0.05, 0.2):
            mean = fmean(recall(shape, codes, rate, writes_filler) for shape in task.scored_shapes().values())
            print(f"rate {rate}, filler {'written' if writes_filler else 'skipped'}: {mean:.3f}")


if __name__ == "__main__":
    run_command("hard_tasks.ideal_memory", main)
