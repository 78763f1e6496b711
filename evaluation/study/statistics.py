"""Summaries and tests over seeds."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy import stats

SIGNIFICANCE = 0.05


def mean_and_deviation(values: Sequence[float], digits: int = 2) -> str:
    """With the sample standard deviation, where there are at least two values."""
    if not values:
        return "–"
    mean = f"{np.mean(values):.{digits}f}"
    return mean if len(values) == 1 else f"{mean} ± {np.std(values, ddof=1):.{digits}f}"


def welch(first: Sequence[float], second: Sequence[float]) -> float | str:
    """The two-sided p-value of Welch's test, or why there is none."""
    if min(len(first), len(second)) < 2:
        return "undefined: one seed"
    if np.ptp(first) == np.ptp(second) == 0:
        return "undefined: both arms have zero variance"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # one constant arm is fine
        return float(stats.ttest_ind(first, second, equal_var=False).pvalue)


def describe_welch(first: Sequence[float], second: Sequence[float]) -> str:
    result = welch(first, second)
    return result if isinstance(result, str) else f"p = {result:.2g}"


def reproduces_contrast(better: Sequence[float], worse: Sequence[float], published_gap: float) -> bool:
    """Our gap is at least half the published one, and is significant or, without variance, certain."""
    if min(len(better), len(worse)) < 2 or np.mean(better) - np.mean(worse) < published_gap / 2:
        return False
    result = welch(better, worse)
    return isinstance(result, str) or result < SIGNIFICANCE
