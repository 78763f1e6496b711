"""The metrics. Each formula stands once in `formulas`; `load` gives it as an `evaluate` module."""

from pathlib import Path
from typing import Any

NAMES = ("query_accuracy", "mutation_scores", "perplexity", "bits_per_byte")


def load(name: str, **settings: Any) -> Any:
    """One of `NAMES`, through `evaluate.load` and without the network."""
    import evaluate

    if name not in NAMES:
        raise ValueError(f"There is no metric {name!r}. The metrics are {', '.join(NAMES)}.")
    return evaluate.load(str(Path(__file__).with_name(f"{name}.py")), **settings)
