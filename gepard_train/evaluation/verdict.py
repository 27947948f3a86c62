"""From paired samples to comparisons, and from those to one sentence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gepard_train.evaluation.cases import case_of
from gepard_train.scoring.comparisons import BETTER, UNCLEAR, WORSE, Comparison, paired_interval, smallest_detectable
from gepard_train.scoring.measures import WER, Measure, total
from gepard_train.scoring.panel import Scored

CONFIDENCE = 0.95
_NAMED_IN_VERDICT = 3


@dataclass(frozen=True)
class Check:
    """One set of cases as each system spoke it. The real recordings cover only some, and are not paired."""

    name: str
    measures: Sequence[Measure]
    candidate: list[Scored]
    baseline: list[Scored] | None = None
    ceiling: list[Scored] = field(default_factory=list)
    recordings: list[Scored] = field(default_factory=list)
    other_speakers: float | None = None  # The similarity that strangers have to the references.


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
    return Comparison(
        check.name, measure, len(pairs), value, baseline, *real, interval, detectable, check.other_speakers
    )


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
