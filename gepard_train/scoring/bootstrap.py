"""Intervals for the difference between two systems that spoke the same cases."""

from collections.abc import Hashable, Sequence
from statistics import NormalDist

import numpy as np

RESAMPLES = 10_000
# With fewer, a percentile interval is far too narrow to mean what it says.
FEWEST_GROUPS = 8
_POWER = 0.8
_CELLS_AT_ONCE = 2_000_000


def paired_interval(
    first: np.ndarray, second: np.ndarray, groups: Sequence[Hashable], confidence: float = 0.95
) -> tuple[float, float] | None:
    """For `first` less `second`, each [cases, 2] of numerators and denominators that are summed before dividing.

    Whole groups are resampled, since the samples of one text fail together.
    """
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    if (count := len(numbers)) < FEWEST_GROUPS:
        return None
    sums = np.zeros((count, 4))
    np.add.at(sums, [numbers[group] for group in groups], np.hstack([first, second]))
    rng, step = np.random.default_rng(0), max(_CELLS_AT_ONCE // count, 1)
    totals = np.concatenate(
        [sums[rng.integers(count, size=(min(step, RESAMPLES - n), count))].sum(1) for n in range(0, RESAMPLES, step)]
    )
    differences = totals[:, 0] / np.maximum(totals[:, 1], 1e-9) - totals[:, 2] / np.maximum(totals[:, 3], 1e-9)
    tail = _expanded_tail((1 - confidence) / 2, count)
    low, high = np.quantile(differences, [tail, 1 - tail])
    return float(low), float(high)


def smallest_detectable(interval: tuple[float, float], confidence: float) -> float:
    """The true change that an interval of this width tells from zero four times in five.

    The interval is z standard errors to each side, and that change is z + 0.84 of them.
    """
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    standard_error = (interval[1] - interval[0]) / 2 / z
    return (z + NormalDist().inv_cdf(_POWER)) * standard_error


def _expanded_tail(tail: float, count: int) -> float:
    """Hesterberg's correction: the percentiles that make the interval as wide as Student's in a small sample."""
    from scipy.special import ndtr, stdtrit

    return float(ndtr(np.sqrt(count / (count - 1)) * stdtrit(count - 1, tail)))
