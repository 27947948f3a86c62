"""From paired samples to differences with intervals, and from those to one sentence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gepard_train.evaluation.cases import case_of
from gepard_train.scoring.bootstrap import paired_interval, smallest_detectable
from gepard_train.scoring.measures import WER, Measure, total
from gepard_train.scoring.scores import Scored

BETTER = "better"
WORSE = "worse"
UNCLEAR = "no clear difference"
CONFIDENCE = 0.95
_NAMED_IN_VERDICT = 3
# An evaluation that could miss a larger change in WER than this cannot call two models alike.
_WER_THAT_MATTERS = 0.05


@dataclass(frozen=True)
class Check:
    """One set of cases as each system spoke it. The real recordings cover only some, and are not paired."""

    name: str
    measures: Sequence[Measure]
    candidate: list[Scored]
    baseline: list[Scored] | None = None
    ceiling: list[Scored] = field(default_factory=list)
    recordings: list[Scored] = field(default_factory=list)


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


def compare(check: Check, measure: Measure, confidence: float = CONFIDENCE) -> Comparison | None:
    """Over the cases where both systems' samples can be measured."""
    both = zip(check.candidate, check.baseline or check.candidate, strict=True)
    pairs = [pair for pair in both if all(measure.of(one) is not None for one in pair)]
    pairs = [pair for pair in pairs if pair[1].errors.rate <= measure.baseline_max_wer]
    ours, theirs = [one for one, _ in pairs], [one for _, one in pairs]
    if (value := total(measure, ours)) is None:
        return None
    baseline = interval = None
    if check.baseline:
        first, second = (np.array([measure.of(one) for one in samples], float) for samples in (ours, theirs))
        baseline = total(measure, theirs)
        interval = paired_interval(first, second, [case_of(one.sample).subject for one in ours], confidence)
    real = total(measure, check.ceiling), total(measure, check.recordings)
    detectable = interval and smallest_detectable(interval, confidence)
    return Comparison(check.name, measure, len(pairs), value, baseline, *real, interval, detectable)


def compare_all(checks: Sequence[Check]) -> list[Comparison]:
    """Each interval is widened so that all hold together: of twelve at 95%, one would often mislead."""
    asked = [(check, measure) for check in checks for measure in check.measures]
    deciding = sum(measure.decides and total(measure, check.candidate) is not None for check, measure in asked)
    found = (compare(check, measure, 1 - (1 - CONFIDENCE) / max(deciding, 1)) for check, measure in asked)
    return [comparison for comparison in found if comparison]


def _listed(comparisons: Sequence[Comparison]) -> str:
    more = len(comparisons) - _NAMED_IN_VERDICT
    return ", ".join(map(str, comparisons[:_NAMED_IN_VERDICT])) + (f" and {more} more" if more > 0 else "")


def _sharpest_on_words(comparisons: Sequence[Comparison]) -> Comparison | None:
    """That of the most texts. A few texts can give a narrow interval by chance."""
    on_words = [one for one in comparisons if one.measure is WER and one.detectable is not None]
    return max(on_words, key=lambda one: one.count, default=None)


def sensitivity(comparisons: Sequence[Comparison]) -> str | None:
    """What this evaluation could have missed."""
    if (one := _sharpest_on_words(comparisons)) is None:
        return None
    points = 100 * (one.detectable or 0)
    return f"The smallest change in WER that its {one.count:,} texts could detect is about {points:.1f} points."


def verdict(comparisons: Sequence[Comparison]) -> tuple[str, str]:
    """The outcome and its sentence. Any regression makes it worse, whatever was gained."""
    deciding = [one for one in comparisons if one.measure.decides]
    better, worse = ([one for one in deciding if one.outcome == outcome] for outcome in (BETTER, WORSE))
    if worse:
        return WORSE, f"Worse: {_listed(worse)}" + (f", although better in {_listed(better)}." if better else ".")
    judged = {one.check for one in deciding if one.interval}
    unjudged = list(dict.fromkeys(one.check for one in deciding if one.check not in judged))
    ending = f"; there were too few texts to judge {', '.join(unjudged)}." if unjudged else "."
    sharpest = _sharpest_on_words(deciding)
    is_blunt = sharpest is not None and sharpest.is_blunt
    if better and sharpest and is_blunt and not any(one.measure is WER for one in better):
        return BETTER, f"Better: {_listed(better)}. The texts are too few to tell about {sharpest}{ending}"
    if better:
        return BETTER, f"Better: {_listed(better)}, and nothing is clearly worse{ending}"
    if all(one.baseline is None for one in deciding):
        return "no baseline", f"No baseline to compare with: {_listed(deciding)}."
    if all(one.interval is None for one in deciding):
        return UNCLEAR, "No clear difference: there are too few texts to tell."
    if is_blunt:
        return UNCLEAR, f"The texts are too few to tell: {sharpest} may be chance, and may be real{ending}"
    return UNCLEAR, f"No clear difference: no measure moved notably and beyond its interval{ending}"
