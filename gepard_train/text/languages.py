"""Noticing that texts are not in the English that the recogniser and the normaliser assume."""

import re
import unicodedata
from collections.abc import Sequence

from gepard_train.errors import require

_ENGLISH = "the and of to is you that it for with your this are was have what not at on be from by or"
# Common in Spanish, Portuguese, Dutch, French, German or Italian, and no words in English.
_FOREIGN = (
    "de la el que y los las una por para es está não um uma é os em com het een van ik niet dat zijn je le les et est "
    "une des pas der und ist nicht das ich ein il che di è su sus tengo tiene tienes cuesta años días minutos horas "
    "tenho tem são custa você seu sua anos dias foi heb heeft kost uur jaar uw wij voor ai avec pour vous nous sont "
    "ans heures à habe sind mit sie wir für uhr im eine wurde kostet sono anni alle número numéro nummer ¿ ¡"
)
# Model-written. Common in English, and no common words of other languages, as "to", "is", "was" and "for" are.
_ONLY_ENGLISH_WORDS = """
the and that you it with your this what from they she his him their them there these those would could should which
when where who why how were been being does did don't didn't it's i'm can't about after again into only other our out
some than then very just know like think said say going good little people right thing time well without yes please
thanks thank hello sorry okay one two three four five six seven eight nine twenty thirty forty fifty hundred thousand
"""
_ONLY_ENGLISH = frozenset(_ONLY_ENGLISH_WORDS.split())
# Those make up a quarter or more of English sentences. In other languages they come only in names and quotations.
_LEAST_ENGLISH_SHARE = 0.15
# English has a word with an accent, such as "café", far more seldom than this.
_LEAST_ACCENTED_SHARE = 0.1
_FEWEST_FOREIGN, _LEAST_FOREIGN_SHARE = 3, 0.08
# A word that stands by itself, and so is no part of an address, a code or an abbreviation.
_WORD = re.compile(r"[¿¡]|(?<![\w./@-])[^\W\d_]+(?![\w/@-]|\.\w)")

# A variable, and the small words of a name such as "Rio de Janeiro".
_NO_EVIDENCE = re.compile(r"\by\b(?! [^\W\d_]{2})|(?<=[a-z] )(?:van |de |der |di |la ){1,2}(?=[A-Z])|\bet al\b")


def _evidence(text: str) -> tuple[int, int, int]:
    """How many of its words are common English ones, how many common foreign ones, and how many it has."""
    words = _WORD.findall(text)
    # Names such as "Las Vegas" and initials say nothing about the language.
    plain = [
        word.lower()
        for word, following in zip(words, [*words[1:], ""], strict=False)
        if text.isupper() or not (word.isupper() or (word.istitle() and following.istitle()))
    ]
    english, foreign = set(_ENGLISH.split()), set(_FOREIGN.split())
    return sum(word.lower() in english for word in words), sum(word in foreign for word in plain), len(words)


def _is_in_another_script(text: str) -> bool:
    letters = "" if text.isascii() else "".join(re.findall(r"[^\W\d_]{2,}", text))
    return sum(unicodedata.name(letter, "").startswith("LATIN") for letter in letters) < len(letters) / 2


def seems_foreign(text: str) -> bool:
    """One word can decide it: English numbers in a foreign sentence are worse than digits in an English one."""
    english, foreign, count = _evidence(_NO_EVIDENCE.sub("", text))
    return _is_in_another_script(text) or (foreign > english and foreign >= _LEAST_FOREIGN_SHARE * count)


def _plain_words(texts: Sequence[str]) -> list[str]:
    """Single letters are left out, since spelling aloud is written alike in many languages."""
    text = unicodedata.normalize("NFC", " ".join(texts)).replace("’", "'")
    return re.findall(r"[^\W\d_]+'[^\W\d_]+|[^\W\d_]{2,}", text)


def _is_accented(texts: Sequence[str]) -> bool:
    """It tells languages for which there is no list of words, such as Polish, Turkish and Swedish."""
    words = _plain_words(texts)
    accented = sum(not word.isascii() and not word.istitle() for word in words)  # A name says nothing.
    english = sum(word.lower() in _ONLY_ENGLISH for word in words)
    return accented > english and accented >= max(_FEWEST_FOREIGN, _LEAST_ACCENTED_SHARE * len(words))


def look_english(texts: Sequence[str]) -> bool:
    """It takes more to say no than `seems_foreign` does, since a no stops a job or decides for a whole source."""
    text = " ".join(texts).lower()
    english, foreign, count = _evidence(text)
    has_foreign_words = foreign >= max(english, _FEWEST_FOREIGN, _LEAST_FOREIGN_SHARE * count)
    return not (has_foreign_words or _is_in_another_script(text) or _is_accented(texts))


def are_plainly_english(texts: Sequence[str]) -> bool:
    """`look_english` finds no sign of another language. This needs signs of English too."""
    words = _plain_words(texts)
    english = sum(word.lower() in _ONLY_ENGLISH for word in words)
    return english >= max(_LEAST_ENGLISH_SHARE * len(words), 1) and look_english(texts)


def check_normalising(texts: Sequence[str]) -> None:
    """For when normalising was asked for, and nothing names the language in which to say their numbers."""
    require(
        look_english(texts),
        "The texts do not look English, in which their numbers would be said. Name their language, as in normalise=es.",
    )


def check_english(texts: Sequence[str], key: str = "judges.language") -> None:
    """For when nothing names the language: a model speaks several without a tag."""
    require(
        look_english(texts),
        "The texts do not look English, which the recogniser would listen for. Name their language, as in "
        f"{key}=es (in a recipe, spoken=es).",
    )
