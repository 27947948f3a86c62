"""Noticing that texts are not in the English that the recogniser and the normaliser assume."""

import unicodedata
from collections.abc import Sequence

from gepard_train.errors import require

_ENGLISH = "the and of to is you that it for with your this are was have what not"
# Common in Spanish, Portuguese, Dutch, French, German or Italian, and no words in English.
_FOREIGN = (
    "de la el que y los las una por para es está não um uma é os em com het een van ik niet dat zijn je le les et est "
    "une des pas der und ist nicht das ich ein il che di è"
)
_FEWEST_FOREIGN, _LEAST_FOREIGN_SHARE = 3, 0.08


def _look_english(texts: Sequence[str]) -> bool:
    letters = [letter for text in texts for letter in text if letter.isalpha()]
    latin = sum(unicodedata.name(letter, "").startswith("LATIN") for letter in letters)
    words = [word.strip(".,;:!?¿¡\"'") for text in texts for word in text.lower().split()]
    english, foreign = (sum(map(set(common.split()).__contains__, words)) for common in (_ENGLISH, _FOREIGN))
    return latin >= len(letters) / 2 and foreign < max(english, _FEWEST_FOREIGN, _LEAST_FOREIGN_SHARE * len(words))


def check_normalising(texts: Sequence[str]) -> None:
    """For when nothing names the language in which to say their numbers."""
    require(
        _look_english(texts),
        "The texts do not look English, in which their numbers would be said. Name their language, as in normalise=es.",
    )


def check_english(texts: Sequence[str], key: str = "judges.language") -> None:
    """For when nothing names the language: a model speaks several without a tag."""
    require(
        _look_english(texts),
        "The texts do not look English, which the recogniser would listen for. Name their language, as in "
        f"{key}=es (in a recipe, spoken=es).",
    )
