"""Finds token roles in unlabelled sequences."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

MINIMUM_COUNT = 6


def discover_roles(sequences: Iterable[Sequence[int] | Tensor]) -> dict[str, list[int]]:
    """The role fields of `TriCoreConfig` for a closed grammar, from unpadded sequences of token ids.

    A token is structural when most sequences hold it at least max(6, length // 10) times. Structural tokens are not
    written. The one that ends most sequences resets the trace; any other holds it if it mostly follows a token that
    is not structural.
    """
    rows = [np.asarray(row.cpu() if isinstance(row, Tensor) else row) for row in sequences]
    if not rows or any(row.ndim != 1 or row.size == 0 or row.dtype.kind not in "iu" for row in rows):
        raise ValueError("discover_roles needs one or more non-empty sequences of token ids, such as a [N, T] tensor.")

    frequent_in: Counter[int] = Counter()
    for row in rows:
        tokens, counts = np.unique(row, return_counts=True)
        frequent_in.update(tokens[counts >= max(MINIMUM_COUNT, len(row) // 10)].tolist())
    structural = sorted(token for token, count in frequent_in.items() if 2 * count > len(rows))

    endings = Counter(int(row[-1]) for row in rows)
    delimiters = [token for token in structural if 2 * endings[token] > len(rows)]
    everything = np.concatenate(rows)
    after_content = np.concatenate([row[1:][~np.isin(row[:-1], structural)] for row in rows])
    holders = [
        token
        for token in structural
        if token not in delimiters and 2 * np.sum(after_content == token) > np.sum(everything == token)
    ]
    return {"no_write_token_ids": structural, "hold_trace_token_ids": holders, "reset_trace_token_ids": delimiters}
