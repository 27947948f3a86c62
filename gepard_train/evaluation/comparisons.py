"""From paired takes to differences with intervals, and from those to one sentence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gepard_train.evaluation.bootstrap import paired_interval
from gepard_train.evaluation.measures import Measure
from gepard_train.evaluation.takes import Take

BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
CONFIDENCE = 0.95
_NAMED_IN_VERDICT = 3


@dataclass(frozen=True)
class Check:
    """One set of cases as each system spoke it. The real recordings cover only some, and are not paired."""

    name: str
    measures: Sequence[Measure]
    candidate: list[Take]
    baseline: list[Take] | None = None
    ceiling: list[Take] = field(default_factory=list)
    recordings: list[Take] = field(default_factory=list)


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

    @property
    def outcome(self) -> str:
        if self.baseline is None or self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return UNCLEAR
        change, measure = self.candidate - self.baseline, self.measure
        if measure.direction:
            gain, notable = change * measure.direction, measure.notable
        else:  # The right pace is the speaker's own, where that is known, and otherwise the baseline's.
            target = self.baseline if self.ceiling is None else self.ceiling
            gain, notable = abs(self.baseline - target) - abs(self.candidate - target), measure.notable * target
        return UNCLEAR if abs(gain) < notable else BETTER if gain > 0 else WORSE

    def __str__(self) -> str:
        values = [self.measure.shown(value) for value in (self.baseline, self.candidate) if value is not None]
        return f"{self.measure.name} {' to '.join(values)} ({self.check})"


def total(measure: Measure, takes: Sequence[Take]) -> float | None:
    fractions = [fraction for take in takes if (fraction := measure.of(take)) is not None]
    denominator = sum(below for _, below in fractions)
    return sum(above for above, _ in fractions) / denominator if denominator else None


def compare(check: Check, measure: Measure, confidence: float = CONFIDENCE) -> Comparison | None:
    """Over the cases where both systems' takes can be measured."""
    both = zip(check.candidate, check.baseline or check.candidate, strict=True)
    pairs = [pair for pair in both if all(measure.of(take) is not None for take in pair)]
    pairs = [pair for pair in pairs if pair[1].errors.rate <= measure.baseline_max_wer]
    ours, theirs = [take for take, _ in pairs], [take for _, take in pairs]
    if (value := total(measure, ours)) is None:
        return None
    baseline = interval = None
    if check.baseline:
        first, second = (np.array([measure.of(take) for take in takes], float) for takes in (ours, theirs))
        baseline = total(measure, theirs)
        interval = paired_interval(first, second, [take.case.subject for take in ours], confidence)
    real = total(measure, check.ceiling), total(measure, check.recordings)
    return Comparison(check.name, measure, len(pairs), value, baseline, *real, interval)


def compare_all(checks: Sequence[Check]) -> list[Comparison]:
    """Each interval is widened so that all hold together: of twelve at 95%, one would often mislead."""
    asked = [(check, measure) for check in checks for measure in check.measures]
    deciding = sum(measure.decides and total(measure, check.candidate) is not None for check, measure in asked)
    found = (compare(check, measure, 1 - (1 - CONFIDENCE) / max(deciding, 1)) for check, measure in asked)
    return [comparison for comparison in found if comparison]


def _listed(comparisons: Sequence[Comparison]) -> str:
    more = len(comparisons) - _NAMED_IN_VERDICT
    return ", ".join(map(str, comparisons[:_NAMED_IN_VERDICT])) + (f" and {more} more" if more > 0 else "")


def verdict(comparisons: Sequence[Comparison]) -> tuple[str, str]:
    """The outcome and its sentence. Any regression makes it worse, whatever was gained."""
    deciding = [one for one in comparisons if one.measure.decides]
    better, worse = ([one for one in deciding if one.outcome == outcome] for outcome in (BETTER, WORSE))
    if worse:
        return WORSE, f"Worse: {_listed(worse)}" + (f", although better in {_listed(better)}." if better else ".")
    judged = {one.check for one in deciding if one.interval}
    unjudged = list(dict.fromkeys(one.check for one in deciding if one.check not in judged))
    ending = f"; there were too few texts to judge {', '.join(unjudged)}." if unjudged else "."
    if better:
        return BETTER, f"Better: {_listed(better)}, and nothing is clearly worse{ending}"
    if all(one.baseline is None for one in deciding):
        return "no baseline", f"No baseline to compare with: {_listed(deciding)}."
    if all(one.interval is None for one in deciding):
        return UNCLEAR, "No clear difference: there are too few texts to tell."
    return UNCLEAR, f"No clear difference: no measure moved notably and beyond its interval{ending}"
