"""Word errors, counted after a normalisation that keeps only what can be heard."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from gepard_train.text.spoken_words import standard_words, words


class WordErrors(NamedTuple):
    errors: int
    words: int

    @property
    def rate(self) -> float:
        return self.errors / max(self.words, 1)


def word_errors(reference: str, heard: str, language: str = "en") -> WordErrors:
    expected = words(reference, language)
    return WordErrors(Levenshtein.distance(expected, words(heard, language)), len(expected))


def standard_word_errors(reference: str, heard: str, language: str = "en") -> WordErrors:
    expected = standard_words(reference, language)
    return WordErrors(Levenshtein.distance(expected, standard_words(heard, language)), len(expected))


def marked_words(reference: str, heard: str, language: str = "en") -> list[tuple[str, str]]:
    """What was heard, word by word, each marked as right, wrong or extra. A word that was left out is missing."""
    expected = words(reference, language)
    found = words(heard, language)
    marks = {"equal": "right", "replace": "wrong", "insert": "extra"}
    marked: list[tuple[str, str]] = []
    for tag, start, end, heard_start, heard_end in Levenshtein.opcodes(expected, found).as_list():
        if tag == "delete":
            marked += [(word, "missing") for word in expected[start:end]]
        else:
            marked += [(word, marks[tag]) for word in found[heard_start:heard_end]]
    # Digits are compared one by one, but "2 0" would read as a mishearing of "20".
    shown = []
    for (is_number, mark), run in groupby(marked, lambda one: (one[0].isdecimal(), one[1])):
        spelt = [word for word, _ in run]
        shown += [(word, mark) for word in (["".join(spelt)] if is_number else spelt)]
    return shown


def character_errors(reference: str, heard: str, language: str = "en") -> WordErrors:
    """Spaces do not count, so that "Sunday" and "sun day" agree."""
    expected = "".join(words(reference, language))
    return WordErrors(Levenshtein.distance(expected, "".join(words(heard, language))), len(expected))


def errors_by_kind(reference: str, heard: str, language: str = "en") -> tuple[WordErrors, WordErrors]:
    """The errors among words, and those among digits. A recogniser is least reliable in how it writes numbers."""
    expected, found = words(reference, language), words(heard, language)

    def among(digits: bool) -> WordErrors:
        wanted, given = ([word for word in side if word.isdecimal() == digits] for side in (expected, found))
        return WordErrors(Levenshtein.distance(wanted, given), len(wanted))

    return among(digits=False), among(digits=True)


def total_word_errors(pairs: Iterable[tuple[str, str]]) -> WordErrors:
    counts = [word_errors(reference, heard) for reference, heard in pairs]
    return WordErrors(sum(count.errors for count in counts), sum(count.words for count in counts))


def character_disagreement(reference: str, heard: str, language: str = "en") -> float:
    """From 0 to 1. By characters, so that a misspelt name counts for little and a missing half for much."""
    expected, found = " ".join(words(reference, language)), " ".join(words(heard, language))
    # The constant keeps one slip in a two-word clip from outranking a wrong sentence.
    return Levenshtein.distance(expected, found) / (max(len(expected), len(found)) + 5)
