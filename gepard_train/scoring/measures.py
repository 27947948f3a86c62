"""What is measured on a sample. Each measure is a numerator and a denominator, so that both can be summed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from gepard_train.scoring import failures
from gepard_train.text.spoken_words import words
from gepard_train.text.wer import WordErrors, character_errors, errors_by_kind, standard_word_errors

if TYPE_CHECKING:  # It would import torch.
    from gepard_train.scoring.panel import Scored

Fraction = tuple[float, float] | None
Unit = Literal["share", "cosine", "MOS", "seconds", "characters a second", "semitones", "number"]
_DECIMALS = {"cosine": 3, "number": 3, "characters a second": 1, "semitones": 1}


@dataclass(frozen=True)
class Measure:
    name: str
    unit: Unit
    of: Callable[[Scored], Fraction]
    # +1 if higher is better, -1 if lower is, and 0 if any change is a fault.
    direction: int
    # A smaller difference is nothing that a listener would notice, however sure it is. For direction 0 it is
    # relative, unless the measure is a share.
    notable: float
    decides: bool = True
    # Cases where the baseline's WER is higher are left out.
    baseline_max_wer: float = math.inf
    # Whether it can be better or worse only beside the speaker's own recordings.
    needs_the_speaker: bool = False

    def shown(self, value: float, signed: bool = False) -> str:
        sign = "+z" if signed else ""
        if self.unit == "share":
            return f"{100 * value:{sign}.1f}" + ("" if signed else "%")
        return f"{value:{sign}.{_DECIMALS.get(self.unit, 2)}f}"


def _mean(value: float | None) -> Fraction:
    return None if value is None else (value, 1)


def _errors(counted: WordErrors) -> Fraction:
    """At most all of a clip is wrong. On babble Whisper loops, and one such clip would outweigh a hundred."""
    return (min(counted), counted.words) if counted.words else None


def _character_errors(one: Scored) -> Fraction:
    return _errors(character_errors(one.text, one.heard, one.language))


def _standard_errors(one: Scored) -> Fraction:
    """For comparison with papers, which put no cap on a clip's errors."""
    counted = standard_word_errors(one.text, one.heard, one.language)
    return counted if counted.words else None


def spoken_letters(text: str, language: str) -> int:
    # A digit is said as a word of about four letters.
    return sum(4 if word.isdecimal() else len(word) for word in words(text, language))


def _rate(one: Scored) -> Fraction:
    """Misheard clips count, since rushed speech is misheard. One that never ends tells nothing about pace."""
    is_telling = one.sample.stopped and one.score.speech_seconds > 0
    return (spoken_letters(one.text, one.language), one.score.speech_seconds) if is_telling else None


def _pauses(one: Scored) -> Fraction:
    score = one.score
    is_telling = one.sample.stopped and score.speech_seconds > 0
    return (score.pause_seconds, score.speech_seconds) if is_telling and score.pause_seconds is not None else None


def _missed_terms(one: Scored) -> Fraction:
    said = one.terms_said
    return (len(said) - sum(said.values()), len(said)) if said else None


def is_short(text: str) -> bool:
    return len(text.split()) <= 2


def _of_kind(digits: bool) -> Callable[[Scored], Fraction]:
    return lambda one: _errors(errors_by_kind(one.text, one.heard, one.language)[digits])


def _share_with(*faults: str) -> Callable[[Scored], Fraction]:
    return lambda one: (not set(faults).isdisjoint(one.faults()), 1)


def custom(name: str) -> Measure:
    """A user's own function. Higher is better, and it takes no part in the verdict."""
    return Measure(name, "number", lambda one: _mean(one.score.custom.get(name)), 1, 0, decides=False)


def total(measure: Measure, samples: Iterable[Scored]) -> float | None:
    fractions = [fraction for one in samples if (fraction := measure.of(one)) is not None]
    denominator = sum(below for _, below in fractions)
    return sum(above for above, _ in fractions) / denominator if denominator else None


WER = Measure("WER", "share", lambda one: _errors(one.errors), -1, 0.005)
STANDARD_WER = Measure("WER, Whisper-normalised", "share", _standard_errors, -1, 0.005, False)
CER = Measure("CER", "share", _character_errors, -1, 0.005, False)
WORDS_ALONE = Measure("WER without digits", "share", _of_kind(digits=False), -1, 0.005, False)
DIGITS_ALONE = Measure("digit errors", "share", _of_kind(digits=True), -1, 0.005, False)
FAILURES = Measure("failures", "share", lambda one: (one.outcome != failures.CLEAN, 1), -1, 0.01)
CAPPED = Measure("clips that never stop", "share", lambda one: (not one.sample.stopped, 1), -1, 0.01)
RUN_ON = Measure("clips that run on", "share", _share_with(failures.CAPPED, failures.RUNAWAY), -1, 0.01, False)
CUT_SHORT = Measure("clips cut short", "share", _share_with(failures.CUT_SHORT), -1, 0.01)
SIMILARITY = Measure("speaker similarity", "cosine", lambda one: _mean(one.score.similarity), 1, 0.01)
QUALITY = Measure("DNSMOS", "MOS", lambda one: _mean(one.score.quality), 1, 0.1)
# A baseline that skips half its text must not set the pace.
RATE = Measure("speaking rate", "characters a second", _rate, 0, 0.1, baseline_max_wer=0.5)
PAUSES = Measure("time in pauses", "share", _pauses, 0, 0.08, baseline_max_wer=0.5, needs_the_speaker=True)
PITCH_RANGE = Measure(
    "pitch range", "semitones", lambda one: _mean(one.score.pitch_range), 0, 0.15, needs_the_speaker=True
)
MISSED_TERMS = Measure("terms missed", "share", _missed_terms, -1, 0.01)
SHORT_FAILURES = Measure(
    "short phrases that fail", "share", lambda one: FAILURES.of(one) if is_short(one.text) else None, -1, 0.01
)
SILENCE = Measure("leading silence", "seconds", lambda one: (one.score.leading_silence, 1), -1, 0.15)
REWARD = Measure("your rewards", "number", lambda one: _mean(sum(one.score.custom.values())), 1, 0)


def figures(samples: Sequence[Scored]) -> dict[str, float | None]:
    """The few that are logged while a run listens, and that stand in a table of several models."""
    named = {"wer": WER, "similarity": SIMILARITY, "speaking_rate": RATE, "run_on": RUN_ON, "cut_short": CUT_SHORT}
    return {name: total(measure, samples) for name, measure in named.items()}
