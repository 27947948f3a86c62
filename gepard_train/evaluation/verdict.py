"""From paired samples to comparisons, and from those to what got better, what got worse and what is not known."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gepard_train.evaluation.cases import case_of
from gepard_train.scoring.comparisons import BETTER, UNCLEAR, WORSE, Comparison, paired_interval, smallest_detectable
from gepard_train.scoring.measures import WER, Measure, total
from gepard_train.scoring.panel import Scored

CONFIDENCE = 0.95
_NAMED_IN_A_SENTENCE = 4
# These need no word after their figures.
_BARE_UNITS = ("share", "cosine", "MOS", "number")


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


def unit_of(measure: Measure) -> str:
    return "" if measure.unit in _BARE_UNITS else measure.unit


def _figures(one: Comparison, adverb: str = "") -> str:
    """As in "WER rose from 3.0% to 4.9%". It uses only what every measure has, so a new one needs no wording."""
    measure = one.measure
    now = f"{measure.shown(one.candidate)} {unit_of(measure)}".rstrip()
    if one.baseline is None:
        return f"{measure.name} {now}"
    before = measure.shown(one.baseline)
    if before == measure.shown(one.candidate):
        return f"{measure.name} {adverb}stayed at {now}"
    change = f"{measure.name} {adverb}{'rose' if one.candidate > one.baseline else 'fell'} from {before} to {now}"
    # Where neither more nor less is better, the figures mean nothing without their mark.
    has_a_mark = not measure.direction and one.ceiling is not None
    return f"{change}, against the speaker's {measure.shown(one.target)}" if has_a_mark else change


def _listed(phrases: Sequence[str]) -> str:
    more = len(phrases) - _NAMED_IN_A_SENTENCE
    return "; ".join(phrases[:_NAMED_IN_A_SENTENCE]) + (f"; and {more} more" if more > 0 else "")


def _with_checks(comparisons: Iterable[Comparison]) -> str:
    return _listed([f"{_figures(one)} ({one.check})" for one in comparisons])


def _one_for_each_measure(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """That of the most clips. Several checks share their samples, and would say the same twice."""
    names = dict.fromkeys(one.measure.name for one in comparisons)
    return [max((one for one in comparisons if one.measure.name == name), key=lambda one: one.count) for name in names]


def _with_outcome(outcome: str, comparisons: Sequence[Comparison]) -> list[Comparison]:
    return [one for one in comparisons if one.outcome == outcome]


def _on_the_goal(goal: str, own: Sequence[Comparison]) -> tuple[list[Comparison], str]:
    """The comparisons that the sentence names, and the sentence."""
    where = f"the job's goal ({goal})"
    for opening, named in (
        (f"Worse at {where}", _with_outcome(WORSE, own)),
        (f"Better at {where}", _with_outcome(BETTER, own)),
        (f"No clear change at {where}, since this may be chance", [one for one in own if one.interval]),
        (f"Not known for {where}, since the texts are too few to tell", list(own)),
    ):
        if named:
            return named, f"{opening}: {_listed([_figures(one) for one in named])}."
    return [], f"Not known: {where} was not measured."


def _doubts(paired: Sequence[Comparison], said: Sequence[Comparison]) -> list[str]:
    """A loss that may be chance, WER where a large change could go unseen, and the checks that gave no interval."""
    unsaid = [one for one in paired if one not in said]
    harmed = {one.measure.name for one in _with_outcome(WORSE, paired)}
    doubted = [one for one in _with_outcome(UNCLEAR, unsaid) if one.interval and one.gain < -one.notable]
    sharpest = _sharpest_on_words(paired)
    is_settled = any(one.measure is WER and one.outcome != UNCLEAR for one in paired)
    if sharpest and sharpest in unsaid and sharpest.is_blunt and not is_settled:
        doubted.insert(0, sharpest)
    doubted = [one for one in _one_for_each_measure(doubted) if one.measure.name not in harmed]
    phrases = [f"whether {_figures(one, 'really ')} ({one.check})" for one in doubted]
    judged = {one.measure.name for one in paired if one.interval}
    for check in dict.fromkeys(one.check for one in unsaid if not one.interval):
        names = [one.measure.name for one in unsaid if one.check == check and not one.interval]
        phrases.append(f"whether {' or '.join([n for n in names if n not in judged] or names[:1])} changed ({check})")
    return phrases


def verdict(comparisons: Sequence[Comparison], goal: str | None = None) -> tuple[str, str]:
    """The outcome, and a sentence each on what got worse, what got better and what is not known.

    `goal` names the check that the job is after, and a sentence on that comes first. Any regression makes the outcome
    worse, whatever was gained, unless it has been accepted as that goal's price.
    """
    deciding = sorted((one for one in comparisons if one.measure.decides), key=lambda one: one.check != goal)
    paired = [one for one in deciding if one.baseline is not None]
    if not paired:
        return "no baseline", f"No baseline to compare with: {_with_checks(deciding)}."
    counted = [one for one in paired if not one.is_accepted]
    outcome = next((found for found in (WORSE, BETTER) if _with_outcome(found, counted)), UNCLEAR)
    said: list[Comparison] = []
    sentences = []
    if goal:
        said, sentence = _on_the_goal(goal, [one for one in paired if one.check == goal])
        sentences.append(sentence)
    if outcome != UNCLEAR:
        for side in (outcome, BETTER if outcome == WORSE else WORSE):
            named = {one.measure.name for one in _with_outcome(side, said)}
            rest = [one for one in _with_outcome(side, paired) if one.measure.name not in named]
            if rest:
                opening = "The price of that" if (outcome, side) == (BETTER, WORSE) else side.capitalize()
                sentences.append(f"{opening}: {_with_checks(_one_for_each_measure(rest))}.")
            elif not named:
                sentences.append(f"Nothing is clearly {side}.")
    elif any(one.interval for one in paired):
        sentences.append("No clear difference: nothing is clearly better or worse.")
    if doubts := _doubts(paired, said):
        sentences.append(f"Not known, since the texts are too few to tell: {_listed(doubts)}.")
    return outcome, " ".join(sentences)


def leading_check(comparisons: Sequence[Comparison], goal: str | None = None) -> str | None:
    """The one that the verdict names first. None if nothing changed, and the job has no goal."""
    if any(one.check == goal for one in comparisons):
        return goal
    deciding = [one for one in comparisons if one.measure.decides]
    changed = _one_for_each_measure(_with_outcome(WORSE, deciding) or _with_outcome(BETTER, deciding))
    return changed[0].check if changed else None
