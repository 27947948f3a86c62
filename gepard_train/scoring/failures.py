"""The one definition of a failed sample, for choosing a step, for DPO's pairs and for `eval`."""

from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from gepard_train.text.spoken_words import words
from gepard_train.text.wer import word_errors

CLEAN = "clean"
CAPPED = "capped"
RUNAWAY = "runaway"
NOTHING_HEARD = "nothing heard"
CUT_SHORT = "cut short"
WRONG_WORDS = "wrong words"
# A sample with several faults is reported under the first.
OUTCOMES = (CLEAN, CAPPED, RUNAWAY, NOTHING_HEARD, CUT_SHORT, WRONG_WORDS)


@dataclass(frozen=True)
class Limits:
    max_wer: float = 0.2
    # In multiples of the time that the text is expected to take.
    longest: float = 2.0
    shortest: float = 0.0


def ends_early(text: str, heard: str, language: str = "en") -> bool:
    """Whether what was heard is the start of the text, without its last three words or its last fifth."""
    expected = words(text, language)
    found = words(heard, language)
    missing = len(expected) - len(found)
    if not found or missing < min(3, len(expected) / 5):
        return False
    # Words that were skipped in the middle, or run together, also make the transcript short.
    from_the_start = Levenshtein.distance(expected[: len(found)], found)
    from_the_end = Levenshtein.distance(expected[missing:], found)
    return from_the_start <= min(len(found) / 2, from_the_end) and (from_the_start == 0 or expected[-1] != found[-1])


def faults(
    text: str, heard: str, stopped: bool, relative_length: float, limits: Limits, language: str = "en"
) -> tuple[str, ...]:
    """`relative_length` is the sample's length over the expected one."""
    found = {
        CAPPED: not stopped,
        RUNAWAY: relative_length > limits.longest,
        NOTHING_HEARD: not words(heard, language),
        CUT_SHORT: stopped and (relative_length < limits.shortest or ends_early(text, heard, language)),
        WRONG_WORDS: word_errors(text, heard, language).rate > limits.max_wer,
    }
    return tuple(name for name, is_so in found.items() if is_so)
