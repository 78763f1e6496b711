"""How the commands print scores."""

from collections.abc import Mapping

_SHARES = ("accuracy", "floor", "confusion", "exact_match", "commonest_answer")


def format_metrics(metrics: Mapping[str, float | None]) -> str:
    return "\n".join(
        f"{name:<20}{value:.2%}" if name.endswith(_SHARES) else f"{name:<20}{value:.4f}"
        for name, value in metrics.items()
        if value is not None
    )
