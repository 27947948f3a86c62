"""A text as the words that can be heard in it, so that two spellings of the same speech come out alike.

The English contractions and spellings are those of Whisper's normaliser, and numbers are read by text2num. That
normaliser is not used whole, since it drops what is said in parentheses, "hmm", and the zeros of "007".
"""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import cache, lru_cache

from anyascii import anyascii
from text_to_num import alpha2digit
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer
from whisper_normalizer.international import ArabicTextNormalizer, ChineseTextNormalizer, RussianTextNormalizer

from gepard_train.prompt import primary_language

_READS_NUMBERS = ("en", "es", "pt", "nl", "fr", "de", "it", "da")
_OTHER_NORMALISERS = {"ar": ArabicTextNormalizer, "zh": ChineseTextNormalizer, "ru": RussianTextNormalizer}
# A tag such as <laugh> or [sigh], and the optional vowel points of Hebrew and Arabic.
_UNSPOKEN = re.compile(r"<[^<>]{1,30}>|\[[^\[\]]{1,30}\]")
_VOWEL_POINTS = re.compile("[\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u0652]")
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(rf"\b(\d{{1,3}}(?:\.\d{{1,3}})?) ({'|'.join(_SCALES)})\b")
_CURRENCIES = {"$": "dollars", "\u00a3": "pounds", "\u20ac": "euros"}
_GROUPED_BY_COMMAS = re.compile(r"\b\d{1,3}(?:,\d{3})+\b")
_GROUPED = re.compile(r"\b\d{1,3}(?:[,. ]\d{3})+\b")
_MONEY = re.compile(r"([$\u00a3\u20ac]) ?(\d+)(?:\.(\d\d))?\b(?!\.\d)")
_PERCENT = {
    "es": "por ciento",
    "pt": "por cento",
    "nl": "procent",
    "fr": "pour cent",
    "de": "prozent",
    "it": "per cento",
}
_BEFORE_NUMBERS = (
    (re.compile(r"(?<![^\s(])(?<!\d )[-\u2212](?=[$\u00a3\u20ac]?\d)|\bnegative (?=\w)"), "minus "),
    (re.compile(r"\b(?:[a-z]\.){2,}|\b(?:[a-z]\.)+[a-z]\b"), lambda found: found[0].replace(".", "")),  # U.S.A.
    (re.compile(r"\ba (?=(?:hundred|thousand|million|billion)\b)"), "one "),
    (re.compile(r"\balright\b"), "all right"),
    (re.compile(r"\bcannot\b"), "can not"),
    (re.compile(r"\bok\b"), "okay"),
    (re.compile(r"\bper cent\b"), "percent"),
    (re.compile(r"(?<=\w) & (?=\w)"), " and "),
    # "It's" and "its" sound alike, and so do "Ann's" and "Anns". Whisper's normaliser would write "is" for every 's.
    (re.compile(r"(?<!\blet)'s\b"), "s"),
    (re.compile(r"\b(it|that|there|here|he|she|what|who|where|how) is\b"), r"\1s"),
)
_AFTER_NUMBERS = (
    (re.compile(r"(?<=\d)(st|nd|rd|th)\b"), ""),
    (re.compile(r"\b(dollar|pound|euro)\b"), r"\1s"),
    (re.compile(r"\b(dollars|pounds|euros) (?:and )?0?(\d\d?)(?: (?:cents?|pence))\b"), r"\1 \2"),
)
# Scripts written without spaces are scored by the character: Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"\d+|[{_UNSPACED}]|[^\s\d{_UNSPACED}]+")


@cache
def _whispers() -> EnglishTextNormalizer:
    return EnglishTextNormalizer()


def _money(found: re.Match[str]) -> str:
    return f"{found[2]} {_CURRENCIES[found[1]]} {int(found[3] or 0) or ''}"


def _english(text: str) -> str:
    for pattern, replacement in _BEFORE_NUMBERS:
        text = pattern.sub(replacement, text)
    for contraction, expansion in _whispers().replacers.items():
        text = re.sub(contraction, expansion, text)
    text = _SCALED.sub(lambda found: f"{Decimal(found[1]).scaleb(_SCALES[found[2]]):f}", text)
    text = alpha2digit(_MONEY.sub(_money, text), "en", threshold=0)
    for pattern, replacement in _AFTER_NUMBERS:
        text = pattern.sub(replacement, text)
    return text


@lru_cache(maxsize=16_384)
def words_and_numbers(text: str, language: str) -> tuple[str, ...]:
    """Lower-case words, and each number in ASCII digits. `language` has no region."""
    text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode()).lower().replace("\u2019", "'")
    text = _VOWEL_POINTS.sub("", _UNSPOKEN.sub(" ", text))
    text = re.sub(r"(?<=\d) ?%", f" {_PERCENT.get(language, 'percent')} ", text)
    grouped = _GROUPED_BY_COMMAS if language == "en" else _GROUPED
    text = grouped.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    if language == "en":
        text = _english(text)
    elif language in _READS_NUMBERS:
        text = alpha2digit(text, language, threshold=0)
    elif language in _OTHER_NORMALISERS:
        text = _OTHER_NORMALISERS[language]()(re.sub("[()]", " ", text))
    # Marks count as letters: many scripts write their vowels with them.
    letters = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text.casefold().replace("'", ""))
    spellings = _whispers().standardize_spellings.mapping if language == "en" else {}
    tokens = _TOKEN.findall(letters)
    return tuple(
        "".join(str(int(digit)) for digit in token) if token.isdecimal() else spellings.get(token, token)
        for token in tokens
    )


def in_single_digits(tokens: Iterable[str]) -> list[str]:
    return [part for token in tokens for part in (token if token.isdecimal() else [token])]


def words(text: str, language: str = "en") -> list[str]:
    """Lower-case words. Numbers become single digits, so "472", "4-7-2" and "four seven two" are the same."""
    return in_single_digits(words_and_numbers(text, primary_language(language)))


def standard_words(text: str, language: str = "en") -> list[str]:
    """As papers count them: by Whisper's English normaliser, or by its basic one for any other language."""
    return (_whispers() if primary_language(language) == "en" else BasicTextNormalizer())(text).split()


def latin_letters(said: Iterable[str]) -> str:
    """Words run together, so that a recogniser's other choice of spacing, accent or script does not count."""
    return re.sub("[^a-z0-9]", "", anyascii("".join(said)).lower())
