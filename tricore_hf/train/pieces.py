"""Trains on rows of any length in the memory of one piece, with the gradients of the whole rows.

A first pass without gradients keeps only the state before each piece. The pieces are then read again from the last to
the first, and each hands the gradient of its starting state to the piece before it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tricore_hf.loss_tricore import IGNORED_LABEL, penalty_weights
from tricore_hf.train.sources.base import Batch

State = Sequence[Tensor]  # h, F and p of each layer, or nothing for the empty state
# Gives a piece's share of the loss, and the state after it.
Forward = Callable[[Batch, State], tuple[Tensor, State]]


def random_modules(device: torch.device) -> dict[str, Any]:
    """The modules whose random state a model on this device draws from, by the kind of their device."""
    return {"cpu": torch} | ({} if device.type == "cpu" else {device.type: torch.get_device_module(device)})


class _Shelf:
    """Keeps copies of `count` lists of tensors, none larger than the first, in memory that is allocated at once.

    Small tensors that outlive each piece would otherwise break up the heap, and the process would grow with the row.
    """

    def __init__(self, count: int) -> None:
        self.free, self.blocks = count, list[Tensor]()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.blocks = self.blocks or [x.new_empty(self.free, *x.shape) for x in tensors]
        self.free -= 1
        return [block[self.free, : len(x)].copy_(x) for block, x in zip(self.blocks, tensors, strict=True)]


def _cut(batch: Batch, length: int, keeps_rows: bool) -> Iterator[Batch]:
    """A row is left out after its last target, so that short rows cost little beside a long one.

    One row always stays, because every process must make the same calls.
    """
    is_labelled = batch["targets"] != IGNORED_LABEL
    whole = {name: x for name, x in batch.items() if x.ndim}
    if "write_weights" not in whole:
        whole["write_weights"] = penalty_weights(is_labelled, None, batch.get("position_ids"))
    count, width = batch.get("count", is_labelled.sum()), is_labelled.shape[1]
    ends = [width] * len(is_labelled) if keeps_rows else (width - is_labelled.flip(1).byte().argmax(1)).tolist()
    order = sorted(range(len(ends)), key=ends.__getitem__, reverse=True)
    for start in range(0, width, length):
        rows = [x for x in order if ends[x] > start] or order[:1]
        yield {name: x[rows, start : start + length] for name, x in whole.items()} | {"count": count}


def backward_in_pieces(
    batch: Batch,
    length: int,
    forward: Forward,
    scale: Callable[[Tensor], Tensor],
    synchronising: Callable[[bool], Any],
    state: State | None = None,
) -> tuple[Tensor, State]:
    """Add the batch's gradients to the model's, and return its loss.

    Args:
        batch: Rows of any length.
        length: The tokens of each row in one piece.
        forward: Reads a piece.
        scale: Multiplies a loss, against underflow in fp16.
        synchronising: A context for each forward and backward pass, which is told whether that is the last.
        state: What the rows go on from. If there is one, even an empty one, the state after them is returned too.
    """
    pieces, generators = list(_cut(batch, length, state is not None)), random_modules(batch["targets"].device).values()
    starts, draws, keep = [], [], _Shelf(len(pieces))
    state, drawn = state or (), [x.get_rng_state() for x in generators]
    for number, piece in enumerate(pieces, 1):
        starts.append([x[: len(piece["targets"])] for x in state])
        draws.append(drawn)  # so that dropout drops the same units again
        if number < len(pieces):
            with torch.no_grad():
                _, end = forward(piece, starts[-1])
            kept = keep([*end, *(x.get_rng_state() for x in generators)])
            state, drawn = kept[: len(end)], kept[len(end) :]

    def draw_from(states: list[Tensor]) -> None:
        for generator, saved in zip(generators, states, strict=True):
            generator.set_rng_state(saved.clone())  # it would read a view from the start of its storage

    losses: list[Tensor] = []
    later: State = ()
    while pieces:
        start = [x.detach().requires_grad_() for x in starts.pop()]
        draw_from(draws.pop())
        with synchronising(len(pieces) == 1):
            loss, end = forward(pieces.pop(), start)
            handed_on = [(x[: len(y)] * y.grad).sum() for x, y in zip(end, later, strict=False) if y.grad is not None]
            sum(handed_on, scale(loss)).backward()
        if not losses:
            state, last_draws = [x.detach() for x in end], [x.get_rng_state() for x in generators]
        losses.append(loss.detach())
        later = start
    draw_from(last_draws)
    return torch.stack(losses).sum(), state
