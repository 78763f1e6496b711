"""Lays examples out as rows. TriCore resets its state between those in a row, and other models get a row for each."""

from collections.abc import Sequence

import numpy as np
import torch

from tricore_hf.data.examples.encoding import ids_of
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.train.sources.base import Batch

_OPEN_ROWS = 16  # enough to leave little room unused


def pack(lengths: np.ndarray, width: int, random: np.random.Generator) -> list[np.ndarray]:
    """Each row's examples, by their places in `lengths`. One that is longer than `width` has a row to itself."""
    rooms: dict[int, int] = {}
    row_of, count, order = np.empty(len(lengths), np.int64), 0, random.permutation(len(lengths))
    for place, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (row := next((x for x, room in rooms.items() if room >= length), None)) is None:
            row, count = count, count + 1
            if len(rooms) == _OPEN_ROWS:
                del rooms[min(rooms, key=rooms.__getitem__)]
        row_of[place], rooms[row] = row, rooms.get(row, width) - length
    return np.split(np.argsort(row_of, kind="stable"), np.cumsum(np.bincount(row_of))[:-1])


def packed_batch(rows: Sequence[Sequence[np.ndarray]], width: int) -> Batch:
    """Rows of encoded examples. Each pad at a row's end is a document of its own, which has no target."""
    ids, positions = np.zeros((2, len(rows), width), np.int64)
    targets = np.full_like(ids, IGNORED_LABEL)
    for row, examples in enumerate(rows):
        start = 0
        for encoded in examples:
            columns = slice(start, start := start + len(encoded) - 1)  # nothing follows the last token
            ids[row, columns], positions[row, columns] = ids_of(encoded[:-1]), np.arange(len(encoded) - 1)
            targets[row, columns] = np.where(encoded[1:] < 0, ~encoded[1:], IGNORED_LABEL)
    arrays = {"input_ids": ids, "targets": targets, "position_ids": positions}
    return {name: torch.from_numpy(x) for name, x in arrays.items()}


def padded_batch(examples: Sequence[np.ndarray]) -> Batch:
    """A row for each. Pads on the right need no mask, since no causal model looks ahead. No examples give one pad."""
    batch = packed_batch([[x] for x in examples] or [[]], max(map(len, examples), default=2) - 1)
    return {name: batch[name] for name in ("input_ids", "targets")}
