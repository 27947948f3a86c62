"""Whether one system is better or worse than another that spoke the same texts. Every choice rests on this."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from gepard_train.scoring.measures import SIMILARITY, WER, Measure

BETTER = "better"
WORSE = "worse"
UNCLEAR = "no clear difference"
# An evaluation that could miss a larger change in WER than this cannot call two models alike.
_WER_THAT_MATTERS = 0.05
# Of the distance between strangers and the speaker's own recordings, by the judge that is in use.
_NOTABLE_SHARE_OF_SIMILARITY = 0.05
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


@dataclass(frozen=True)
class Comparison:
    check: str
    measure: Measure
    count: int
    candidate: float
    baseline: float | None = None
    ceiling: float | None = None
    recordings: float | None = None
    interval: tuple[float, float] | None = None
    # The smallest true change that this many samples would show, four times in five.
    detectable: float | None = None
    other_speakers: float | None = None
    # A loss that is the price of a job's goal. It is reported, and does not make the verdict worse.
    is_accepted: bool = False

    @property
    def gain(self) -> float:
        """How much better the candidate is than the baseline."""
        assert self.baseline is not None
        if not self.measure.direction:  # The right pace is the speaker's own, if known, and otherwise the baseline's.
            return abs(self.baseline - self.target) - abs(self.candidate - self.target)
        if self.measure is SIMILARITY and self.ceiling is not None:
            # A judge cannot rank speech that it finds as close as the speaker's own.
            return min(self.candidate, self.ceiling) - min(self.baseline, self.ceiling)
        return (self.candidate - self.baseline) * self.measure.direction

    @property
    def target(self) -> float:
        return (self.baseline or 0.0) if self.ceiling is None else self.ceiling

    @property
    def notable(self) -> float:
        """The smallest gain or loss that a listener would notice."""
        if self.measure is SIMILARITY and self.ceiling is not None and self.other_speakers is not None:
            return _NOTABLE_SHARE_OF_SIMILARITY * abs(self.ceiling - self.other_speakers)
        return self.measure.notable * (1 if self.measure.direction or self.measure.unit == "share" else self.target)

    @property
    def outcome(self) -> str:
        if self.baseline is None or self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return UNCLEAR
        if self.measure.needs_the_speaker and self.ceiling is None:
            return UNCLEAR
        return UNCLEAR if abs(self.gain) <= self.notable else BETTER if self.gain > 0 else WORSE

    @property
    def is_blunt(self) -> bool:
        """Whether it could have missed a change in WER that matters."""
        return self.measure is WER and (self.detectable or 0) > _WER_THAT_MATTERS

    @property
    def may_hide_a_rise(self) -> bool:
        """A wide interval hides none if it lies below the smallest notable rise."""
        return self.is_blunt and self.interval is not None and self.interval[1] > self.measure.notable

    def __str__(self) -> str:
        values = [self.measure.shown(value) for value in (self.baseline, self.candidate) if value is not None]
        return f"{self.measure.name} {' to '.join(values)} ({self.check})"
