import math
import socket

import pytest

from tricore_hf import metrics
from tricore_hf.metrics import formulas

MUTATION = {
    "predictions": [5, 9, 7, 6, 8, 6],
    "references": [5, 6, 7, 7, 7, 6],
    "hot": [False, False, True, True, True, True],
    # Only the fourth is stale: the third and sixth repeat an earlier value but are right, and 8 was never set.
    "earlier_values": [[-1, -1], [-1, -1], [7, 5], [5, 6], [5, 6], [6, 6]],
}
CASES = {
    "query_accuracy": ({"predictions": [1, 2, 3, 4], "references": [1, 2, 3, 0]}, {"accuracy": 0.75}),
    "mutation_scores": (MUTATION, {"static_accuracy": 0.5, "hot_accuracy": 0.5, "stale_confusion": 0.25}),
    "perplexity": (
        {"nats": [math.log(2), 3 * math.log(32)], "tokens": [1, 3]},
        {"loss": math.log(16), "perplexity": 16},
    ),
    "bits_per_byte": ({"nats": [math.log(2), math.log(32)], "byte_counts": [1, 3]}, {"bits_per_byte": 1.5}),
}


@pytest.mark.parametrize("name", metrics.NAMES)
def test_modules_load_offline_and_compute_the_right_value(name, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    columns, expected = CASES[name]
    module = metrics.load(name)
    for rows in (slice(0, 1), slice(1, None)):
        module.add_batch(**{column: values[rows] for column, values in columns.items()})
    assert module.compute() == pytest.approx(expected)


def test_a_share_of_no_queries_is_none():
    assert formulas.mutation_scores([1], [1], [True], [[2]])["static_accuracy"] is None
