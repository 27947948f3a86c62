"""The one rule that says which model is better. The model that the job started from is always a candidate.

1. A candidate does harm if any guarded measure is worse than the start's, notably and beyond chance. It is out.
2. Those that are as easy to understand as the start, and keep the pace, come before those that only may be.
3. Of these, the best at the job's first aim wins. Where that cannot tell them apart, its last aim does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gepard_train.scoring import measures
from gepard_train.scoring.comparisons import BETTER, UNCLEAR, WORSE, Comparison, paired_interval

if TYPE_CHECKING:  # It would import torch.
    from gepard_train.scoring.panel import Scored

_MEASURES = {
    "wer": measures.WER,
    "run_on": measures.RUN_ON,
    "similarity": measures.SIMILARITY,
    "speaking_rate": measures.RATE,
    "failures": measures.FAILURES,
    "reward": measures.REWARD,
    "cer": measures.CER,
    "missed_terms": measures.MISSED_TERMS,
    "short_failures": measures.SHORT_FAILURES,
}
_VOICE = ("similarity", "speaking_rate")
GUARDED = ("wer", "run_on", *_VOICE)
# The aims of the jobs whose guard is the words alone, as it is in `eval`.
_WORTH_SOME_VOICE = ("short_failures", "missed_terms", "cer")
# Listening hears few texts. At the usual 95%, a rise of several points in WER would pass for chance.
_CONFIDENCE = 0.8
# Where the texts are too few for an interval, this much of a measure's value is taken for chance.
_CHANCE_WITHOUT_AN_INTERVAL = {"wer": 0.02, "run_on": 0.1, "similarity": 0.02, "failures": 0.02}


@dataclass(frozen=True)
class Heard:
    """What the judges made of one model."""

    step: int
    wer: float
    similarity: float | None = None
    speaking_rate: float | None = None  # Characters a second.
    run_on: float = 0.0
    cut_short: float = 0.0
    failures: float | None = None
    reward: float | None = None
    cer: float | None = None
    missed_terms: float | None = None
    short_failures: float | None = None
    seconds: float = 0.0  # What listening to it took.
    # By measure, each text's numerator and denominator. Hearing stops early on a model that is clearly bad.
    by_text: dict[str, list[list[float]]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, step: int, scored: Sequence[Scored], seconds: float = 0.0) -> Heard:
        texts: dict[str, list[Scored]] = {}
        for one in scored:  # The samples of one text fail together, so they count as one.
            texts.setdefault(one.text, []).append(one)
        by_text = {
            name: [np.sum([measure.of(one) or (0, 0) for one in own], 0, float).tolist() for own in texts.values()]
            for name, measure in _MEASURES.items()
        }
        figures: dict[str, Any] = measures.figures(scored)
        figures |= {name: measures.total(_MEASURES[name], scored) for name in _MEASURES.keys() - figures.keys()}
        return cls(step, **figures, seconds=seconds, by_text=by_text)

    def __str__(self) -> str:
        terms = "" if self.missed_terms is None else f"{self.missed_terms:.0%} of terms missed, "
        return f"{terms}WER {self.wer:.1%}" + ("" if self.similarity is None else f", similarity {self.similarity:.3f}")


@dataclass(frozen=True)
class Goal:
    """What a job is after, and the marks that its measures are read against."""

    aims: Sequence[str] = ("similarity", "wer")
    # Most jobs teach things that no judge hears, such as accent, so doing no harm is enough. The others must gain.
    must_gain: bool = False
    margin: float | None = None  # The user's own, for WER.
    other_speakers: float | None = None
    own_recordings: float | None = None
    own_rate: float | None = None


def compared(name: str, one: Heard, start: Heard, goal: Goal, confidence: float = _CONFIDENCE) -> Comparison | None:
    """On the texts that both have said. None if either lacks that measure."""
    ours, theirs = getattr(one, name), getattr(start, name)
    if ours is None or theirs is None:
        return None
    if name == "speaking_rate" and goal.own_rate is None and start.wer > measures.RATE.baseline_max_wer:
        return None  # A start that cannot say the texts sets no pace.
    count = min(len(side.by_text.get(name, ())) for side in (one, start))
    interval = None
    if count:
        first, second = (np.array(side.by_text[name][:count]) for side in (one, start))
        ours, theirs = (side[:, 0].sum() / max(side[:, 1].sum(), 1e-9) for side in (first, second))
        interval = paired_interval(first, second, range(count), confidence)
    margin = goal.margin if name == "wer" else None
    if interval is None or margin is not None:
        chance = _CHANCE_WITHOUT_AN_INTERVAL.get(name, 0.0) if margin is None else margin
        interval = (ours - theirs - chance, ours - theirs + chance)
    ceiling = {"similarity": goal.own_recordings, "speaking_rate": goal.own_rate}.get(name)
    return Comparison(
        "listening",
        _MEASURES[name],
        count,
        ours,
        theirs,
        ceiling,
        interval=interval,
        other_speakers=goal.other_speakers,
    )


def _changes(names: Sequence[str], outcome: str, one: Heard, start: Heard, goal: Goal) -> list[Comparison]:
    found = (compared(name, one, start, goal) for name in dict.fromkeys(names))
    return [change for change in found if change and change.outcome == outcome]


def _prices(one: Heard, start: Heard, goal: Goal) -> list[Comparison]:
    """Losses of voice or pace that a clear gain at the job's goal makes up for."""
    is_reached = goal.aims[0] in _WORTH_SOME_VOICE and _changes(goal.aims[:1], BETTER, one, start, goal)
    return _changes(_VOICE, WORSE, one, start, goal) if is_reached else []


def harms(one: Heard, start: Heard, goal: Goal) -> list[Comparison]:
    prices = _prices(one, start, goal)
    return [change for change in _changes([*GUARDED, *goal.aims], WORSE, one, start, goal) if change not in prices]


def gains(one: Heard, start: Heard, goal: Goal) -> list[Comparison]:
    return _changes(goal.aims, BETTER, one, start, goal)


def is_safe(one: Heard, start: Heard, goal: Goal) -> bool:
    """Whether it is no harder to understand than the start, even by chance, and keeps the pace."""
    pace = compared("speaking_rate", one, start, goal)
    return one.wer <= start.wer and (pace is None or abs(pace.candidate - pace.target) <= pace.notable)


def _top(candidates: Sequence[Heard], name: str) -> Heard:
    """Of equals, the later one."""
    return max(reversed(candidates), key=lambda one: _MEASURES[name].direction * (getattr(one, name) or 0))


def best(candidates: Sequence[Heard], start: Heard, goal: Goal) -> Heard:
    """One of `candidates`, or `start`."""
    sound = [one for one in candidates if not harms(one, start, goal)]
    sound = [one for one in sound if not goal.must_gain or gains(one, start, goal)]
    if not sound:
        return start
    sound = [one for one in sound if not _prices(one, start, goal)] or sound
    sound = [one for one in sound if is_safe(one, start, goal)] or sound
    leader = _top(sound, goal.aims[0])
    return _top([one for one in sound if not _changes(goal.aims[:1], WORSE, one, leader, goal)], goal.aims[-1])


def most_promising(candidates: Sequence[Heard], start: Heard, goal: Goal) -> Heard:
    """The best of `candidates` or, if the start beats them all, the one that is easiest to understand."""
    chosen = best(candidates, start, goal)
    return _top(candidates, "wer") if chosen is start else chosen


def _listed(changes: Sequence[Comparison]) -> str:
    return ", and ".join(
        f"{one.measure.name} went from {one.measure.shown(one.baseline or 0)} to {one.measure.shown(one.candidate)}"
        for one in changes
    )


def verdict(one: Heard, start: Heard, goal: Goal) -> tuple[str, str]:
    """Its outcome against the start, and the reason in words."""
    if harmed := harms(one, start, goal):
        return WORSE, f"worse than the start: {_listed(harmed)}"
    if gained := gains(one, start, goal):
        prices = _prices(one, start, goal)
        ending = f"but {_listed(prices)}" if prices else "and nothing was clearly worse"
        return BETTER, f"better than the start: {_listed(gained)}, {ending}"
    return UNCLEAR, f"not clearly different from the start: {one}, against {start}"
