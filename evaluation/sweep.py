"""The search for a learning rate."""

from collections.abc import Callable

EXTENSIONS = 2


def best_rate(loss_at: Callable[[float], float], centre: float, factor: float, extensions: int = EXTENSIONS) -> float:
    """The best of three rates a `factor` apart. Where an end is best, the sweep grows there.

    `loss_at` is asked again for the same rates, and should remember its runs.
    """

    def rate(power: int) -> float:
        return round(centre * factor**power, 6)

    def best(powers: set[int]) -> int:
        return min(sorted(powers), key=lambda power: loss_at(rate(power)))

    powers = {-1, 0, 1}
    for _ in range(extensions):
        winner = best(powers)
        powers |= {winner - 1, winner + 1}
    return rate(best(powers))
