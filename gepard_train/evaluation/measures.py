"""What is measured on a take. Each measure is a numerator and a denominator, so that it can be summed over takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gepard_train.evaluation.takes import CLEAN, Take
from gepard_train.wer import WordErrors, character_errors, errors_by_kind, words

Fraction = tuple[float, float] | None
Unit = Literal["share", "cosine", "MOS", "seconds", "characters a second"]


@dataclass(frozen=True)
class Measure:
    name: str
    unit: Unit
    of: Callable[[Take], Fraction]
    # +1 if higher is better, -1 if lower is, and 0 if any change is a fault.
    direction: int
    # A smaller difference is nothing that a listener would notice, however sure it is. Relative, for direction 0.
    notable: float
    decides: bool = True
    # Cases where the baseline's WER is higher are left out.
    baseline_max_wer: float = math.inf

    def shown(self, value: float, signed: bool = False) -> str:
        sign = "+z" if signed else ""
        if self.unit == "share":
            return f"{100 * value:{sign}.1f}" + ("" if signed else "%")
        return f"{value:{sign}.{ {'cosine': 3, 'characters a second': 1}.get(self.unit, 2) }f}"


def _mean(value: float | None) -> Fraction:
    return None if value is None else (value, 1)


def _errors(counted: WordErrors) -> Fraction:
    """At most all of a clip is wrong. On babble Whisper loops, and one such clip would outweigh a hundred."""
    return (min(counted), counted.words) if counted.words else None


def _rate(take: Take) -> Fraction:
    """Misheard clips count, since rushed speech is misheard. One that never ends tells nothing about pace."""
    is_telling = take.stopped and take.heard.speech_seconds > 0
    # A digit is said as a word of about four letters.
    letters = sum(4 if word.isdecimal() else len(word) for word in words(take.case.text))
    return (letters, take.heard.speech_seconds) if is_telling else None


def _of_kind(digits: bool) -> Callable[[Take], Fraction]:
    return lambda take: _errors(errors_by_kind(take.case.text, take.heard.text)[digits])


def _missed_terms(take: Take) -> Fraction:
    heard = words(take.heard.text)
    # Any run of whole words: where a recogniser puts the spaces in a strange name is its own affair.
    runs = (
        {"".join(heard[start:end]) for end in range(len(heard) + 1) for start in range(end)} if take.case.terms else ()
    )
    missed = sum("".join(words(term)) not in runs for term in take.case.terms)
    return (missed, len(take.case.terms)) if take.case.terms else None


MISSED_TERMS = Measure("terms missed", "share", _missed_terms, -1, 0.01)
WER = Measure("WER", "share", lambda take: _errors(take.errors), -1, 0.005)
CER = Measure("CER", "share", lambda take: _errors(character_errors(take.case.text, take.heard.text)), -1, 0.005, False)
WORDS_ALONE = Measure("WER without digits", "share", _of_kind(digits=False), -1, 0.005, False)
DIGITS_ALONE = Measure("digit errors", "share", _of_kind(digits=True), -1, 0.005, False)
FAILURES = Measure("failures", "share", lambda take: (take.outcome != CLEAN, 1), -1, 0.01)
CAPPED = Measure("clips that never stop", "share", lambda take: (not take.stopped, 1), -1, 0.01)
SIMILARITY = Measure("speaker similarity", "cosine", lambda take: _mean(take.heard.similarity), 1, 0.01)
QUALITY = Measure("DNSMOS", "MOS", lambda take: _mean(take.heard.quality), 1, 0.1)
# A baseline that skips half its text must not set the pace.
RATE = Measure("speaking rate", "characters a second", _rate, 0, 0.1, baseline_max_wer=0.5)
SILENCE = Measure("leading silence", "seconds", lambda take: (take.heard.leading_silence, 1), -1, 0.15)
