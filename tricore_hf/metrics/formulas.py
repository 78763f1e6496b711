"""Each metric's formula. Shares are fractions from 0 to 1, and None where no query is of the kind asked about."""

import math

import numpy as np
from numpy.typing import ArrayLike

_LARGEST_EXPONENT = 709  # past it lies infinity, which JSON cannot hold


def _share(holds: np.ndarray) -> float | None:
    return float(holds.mean()) if holds.size else None


def query_accuracy(predictions: ArrayLike, references: ArrayLike) -> dict[str, float | None]:
    return {"accuracy": _share(np.asarray(predictions) == np.asarray(references))}


def mutation_scores(
    predictions: ArrayLike, references: ArrayLike, hot: ArrayLike, earlier_values: ArrayLike
) -> dict[str, float | None]:
    """Accuracy on static and on hot variables, and stale confusion.

    Stale confusion is the share of hot queries answered with an earlier, different value of that variable.
    `earlier_values` has one more axis than the others, filled with -1 where a variable has fewer values.
    """
    predicted, is_hot = np.asarray(predictions), np.asarray(hot, bool)
    right = predicted == np.asarray(references)
    stale = ~right & (np.asarray(earlier_values) == predicted[..., None]).any(-1)
    return {
        "static_accuracy": _share(right[~is_hot]),
        "hot_accuracy": _share(right[is_hot]),
        "stale_confusion": _share(stale[is_hot]),
    }


def perplexity(nats: ArrayLike, tokens: ArrayLike) -> dict[str, float]:
    """The loss per token and its exponential, from the summed losses and the token counts of any number of texts."""
    loss = float(np.asarray(nats).sum() / np.asarray(tokens).sum())
    return {"loss": loss, "perplexity": math.exp(min(loss, _LARGEST_EXPONENT))}


def bits_per_byte(nats: ArrayLike, byte_counts: ArrayLike) -> dict[str, float]:
    """The loss in a unit that does not depend on the tokenizer."""
    return {"bits_per_byte": float(np.asarray(nats).sum() / np.asarray(byte_counts).sum()) / math.log(2)}
