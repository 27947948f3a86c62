"""Word errors, counted after a normalisation that keeps only what can be heard."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = {word: n for n, word in enumerate(_SMALL.split())} | {w: 20 + 10 * n for n, w in enumerate(_TENS.split())}
_SCALES = {"hundred": 100, "thousand": 1_000, "million": 1_000_000, "billion": 1_000_000_000}
_SPELLINGS = {"ok": "okay", "mr": "mister", "mrs": "missus", "dr": "doctor"}
_ORDINALS = (
    dict(
        zip(
            "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth".split(),  # noqa: SIM905
            _SMALL.split()[1:],
            strict=False,
        )
    )
    | {re.sub("y$", "ie", word) + "th": word for word, value in _NUMBERS.items() if value > 12}
)
# Symbols that a recogniser writes where the text may have words, and the other way round.
_REWRITES = (
    (re.compile("[\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u0652]"), ""),  # Hebrew and Arabic vowel points are optional.
    (re.compile(r"(?<=\d)(st|nd|rd|th)\b"), ""),
    (re.compile(r"\$ ?(\d+(?:,\d{3})*)\b(?!\.\d)"), r"\1 dollars"),
    (re.compile(r"\bdollar\b"), "dollars"),
    (re.compile(r"(?<=\d) ?%"), " percent"),
    (re.compile(r"(?<=\w) & (?=\w)"), " and "),
)
# Scripts written without spaces are scored by the character: Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"\d|[{_UNSPACED}]|[^\s\d{_UNSPACED}]+")


def _read_number(tokens: list[str], start: int) -> tuple[int, int]:
    """The longest English number at `start`, and the position after it."""
    total, group, room, position = 0, 0, 100, start  # `room`: what may still be added must be smaller.
    while position < len(tokens):
        word = tokens[position]
        value = _NUMBERS.get(word)
        after_scale = position > start and tokens[position - 1] in _SCALES
        if value is not None and value < room and (value or position == start):
            group, room = group + value, 10 if value >= 20 else 0
        elif word == "hundred" and 0 < group < 100:
            group, room = group * 100, 100
        elif _SCALES.get(word, 0) > 100 and group:
            total, group, room = total + group * _SCALES[word], 0, 100
        elif not (word == "and" and after_scale and any(_NUMBERS.get(w) for w in tokens[position + 1 : position + 2])):
            break
        position += 1
    return total + group, position


def words(text: str) -> list[str]:
    """Lower-case words. Numbers become single digits, so "472", "4-7-2" and "four seven two" are the same."""
    text = re.sub(r"['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    # Marks count as letters: many scripts write their vowels with them.
    tokens = _TOKEN.findall("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text))
    tokens = [_ORDINALS.get(token, token) for token in tokens]
    result: list[str] = []
    position = 0
    while position < len(tokens):
        token = tokens[position]
        if token in _NUMBERS:
            number, position = _read_number(tokens, position)
            result.extend(str(number))
        else:
            result.append(str(int(token)) if token.isdecimal() else _SPELLINGS.get(token, token))
            position += 1
    return result


class WordErrors(NamedTuple):
    errors: int
    words: int

    @property
    def rate(self) -> float:
        return self.errors / max(self.words, 1)


def word_errors(reference: str, heard: str) -> WordErrors:
    expected = words(reference)
    return WordErrors(Levenshtein.distance(expected, words(heard)), len(expected))


def marked_words(reference: str, heard: str) -> list[tuple[str, str]]:
    """What was heard, word by word, each marked as right, wrong or extra. A word that was left out is missing."""
    expected = words(reference)
    found = words(heard)
    marks = {"equal": "right", "replace": "wrong", "insert": "extra"}
    marked: list[tuple[str, str]] = []
    for tag, start, end, heard_start, heard_end in Levenshtein.opcodes(expected, found).as_list():
        if tag == "delete":
            marked += [(word, "missing") for word in expected[start:end]]
        else:
            marked += [(word, marks[tag]) for word in found[heard_start:heard_end]]
    return marked


def character_errors(reference: str, heard: str) -> WordErrors:
    """Spaces do not count, so that "Sunday" and "sun day" agree."""
    expected = "".join(words(reference))
    return WordErrors(Levenshtein.distance(expected, "".join(words(heard))), len(expected))


def errors_by_kind(reference: str, heard: str) -> tuple[WordErrors, WordErrors]:
    """The errors among words, and those among digits. A recogniser is least reliable in how it writes numbers."""
    expected, found = words(reference), words(heard)

    def among(digits: bool) -> WordErrors:
        wanted, given = ([word for word in side if word.isdecimal() == digits] for side in (expected, found))
        return WordErrors(Levenshtein.distance(wanted, given), len(wanted))

    return among(digits=False), among(digits=True)


def total_word_errors(pairs: Iterable[tuple[str, str]]) -> WordErrors:
    counts = [word_errors(reference, heard) for reference, heard in pairs]
    return WordErrors(sum(count.errors for count in counts), sum(count.words for count in counts))


def character_disagreement(reference: str, heard: str) -> float:
    """From 0 to 1. By characters, so that a misspelt name counts for little and a missing half for much."""
    expected, found = " ".join(words(reference)), " ".join(words(heard))
    # The constant keeps one slip in a two-word clip from outranking a wrong sentence.
    return Levenshtein.distance(expected, found) / (max(len(expected), len(found)) + 5)
