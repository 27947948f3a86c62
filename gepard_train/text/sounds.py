"""A term's place in a text, and how near to it a transcript sounds, whichever way the recogniser spells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any

from anyascii import anyascii
from rapidfuzz.distance import Levenshtein

from gepard_train.text.spoken_words import latin_letters, words

# Spellings of one sound, in the order in which they apply. C is any of the sounds of "sh", "ch" and "j".
_SPELLINGS = {
    r"(?<=[^aeiou])e\b": "",
    r"t?s?ch|[sz]h|d?j|dg|[st]i(?=o)": "C",
    r"ph": "f",
    r"\bk(?=n)|\bw(?=r)|g?h": "",
    r"a[uw]": "o",
    r"c(?=[eiy])": "s",
    r"x": "ks",
}
_ALIKE = str.maketrans("bdgcqvzeyow", "ptkkkfsiiuu")
_VOWELS = str.maketrans("iu", "aa")
# The share of a term's sounds that may differ. A wrong vowel counts half.
_MOST_WRONG_SHARE = 0.25


def _once(sounds: str) -> str:
    return "".join(sound for sound, _ in groupby(sounds))


@lru_cache(maxsize=16_384)
def _sounds(spelling: str) -> str:
    text = anyascii(spelling).lower()
    for pattern, sound in _SPELLINGS.items():
        text = re.sub(pattern, sound, text)
    return _once(re.sub("[^a-zC0-9]", "", text).translate(_ALIKE))


def sound_distance(first: str, second: str) -> float:
    """From 0 to 1, between two spellings."""
    fine = (_sounds(first), _sounds(second))
    coarse = [_once(one.translate(_VOWELS)) for one in fine]
    return (Levenshtein.normalized_distance(*fine) + Levenshtein.normalized_distance(*coarse)) / 2


def _place(term: str, written: list[str], language: str) -> tuple[int, int] | None:
    own = words(term, language)
    starts = (start for start in range(len(written)) if own and written[start : start + len(own)] == own)
    return next(((start, start + len(own)) for start in starts), None)


def holds(text: str, term: str, language: str) -> bool:
    return _place(term, words(text, language), language) is not None


def context(term: str, text: str, language: str) -> tuple[str, str]:
    """The words of `text` before the term, and after it."""
    written = words(text, language)
    first, last = _place(term, written, language) or (0, 0)
    return " ".join(written[:first]), " ".join(written[last:])


def around(term: str, text: str, heard: str, language: str) -> tuple[str, str, str]:
    """The words that were heard before the term of `text`, in its place, and after it."""
    found = words(heard, language)
    before, after = (latin_letters(side.split()) for side in context(term, text, language))
    letters, edges = latin_letters(found), list(accumulate((len(latin_letters(word)) for word in found), initial=0))
    # Of equal fits, the widest: a term that is said wrongly must not hide a syllable in its neighbour.
    start = min(range(len(edges)), key=lambda place: Levenshtein.distance(before, letters[: edges[place]]))
    end = min(
        reversed(range(start, len(edges))), key=lambda place: Levenshtein.distance(after, letters[edges[place] :])
    )
    return " ".join(found[:start]), " ".join(found[start:end]), " ".join(found[end:])


@dataclass(frozen=True)
class Term:
    written: str
    respelling: str | None = None
    # How the user's own recordings of it were spelt by the judges.
    heard: tuple[str, ...] = ()
    # A `pronunciation.Saying` of each, if there are enough and they agree. They then judge it, and no transcript does.
    examples: Sequence[Any] = field(default=(), compare=False, repr=False)

    def spelling_distance(self, text: str, heard: str, language: str) -> float:
        """Up to 1, the transcript has the term. With nothing else to go by, it should sound as it is written."""
        said = around(self.written, text, heard, language)[1]
        spellings = list(filter(None, [self.respelling, *self.heard])) or [self.written]
        return min(sound_distance(said, one) if said else 1 for one in spellings) / _MOST_WRONG_SHARE
