"""Numbers as words, by the Unicode CLDR's rules for each language."""

import re
from functools import cache, lru_cache

from unicode_rbnf import FormatPurpose, RbnfEngine

from gepard_train.errors import GepardError

# Nobody reads a longer run of digits as one number.
LONGEST = 15


@cache
def _languages() -> frozenset[str]:
    return frozenset(RbnfEngine.get_supported_languages())


def has_numbers(language: str) -> bool:
    return language in _languages()


@cache
def engine(language: str) -> RbnfEngine:
    if not has_numbers(language):
        raise GepardError(f"Numbers cannot be written out in '{language}'. Name another language, or do not normalise.")
    return RbnfEngine.for_language(language)


@lru_cache(maxsize=4_096)
def _spelt(number: int, language: str, purpose: FormatPurpose) -> str:
    return engine(language).format_number(number, purpose).text


def digits(written: str, language: str = "en") -> str:
    """One by one, as in a code. Anything else in `written` is left out."""
    return " ".join(_spelt(int(digit), language, FormatPurpose.CARDINAL) for digit in written if digit.isdecimal())


def cardinal(written: str | int, language: str = "en") -> str:
    """Marks between the thousands are ignored."""
    bare = re.sub(r"\D", "", str(written))
    return digits(bare, language) if len(bare) > LONGEST else _spelt(int(bare), language, FormatPurpose.CARDINAL)


def ordinal(written: str | int) -> str:
    return _spelt(int(str(written).replace(",", "")), "en", FormatPurpose.ORDINAL)


def year(written: str | int) -> str:
    return _spelt(int(written), "en", FormatPurpose.YEAR)


def pair(written: str) -> str:
    """Two digits, as the minutes of a time are said."""
    return f"oh {cardinal(written)}" if written[0] == "0" else cardinal(written)


def label(written: str) -> str:
    """The number of a house, room or flight: 221 is "two twenty-one"."""
    if len(written) > 4 or written[0] == "0":
        return digits(written)
    if len(written) <= 2 or written.endswith("000"):
        return cardinal(written)
    return f"{cardinal(written[:-2])} {'hundred' if written.endswith('00') else pair(written[-2:])}"


def decimal(written: str) -> str:
    """As English writes it: 1,234.5."""
    whole, _, fraction = written.partition(".")
    return " ".join(filter(None, [whole and cardinal(whole), fraction and f"point {digits(fraction)}"]))
