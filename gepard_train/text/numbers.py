"""Numbers as words, by the Unicode CLDR's rules for each language, with their percent and currency signs."""

import re
from functools import cache, lru_cache

from unicode_rbnf import FormatPurpose, RbnfEngine

from gepard_train.errors import GepardError

# Nobody reads a longer run of digits as one number.
LONGEST = 15
# The decimal mark, percent, minus, and what joins the cents.
_WORDS = {
    "es": ("coma", "por ciento", "menos", "con"),
    "pt": ("vírgula", "por cento", "menos", "e"),
    "nl": ("komma", "procent", "min", "en"),
    "fr": ("virgule", "pour cent", "moins", "et"),
    "de": ("Komma", "Prozent", "minus", "und"),
    "it": ("virgola", "per cento", "meno", "e"),
}
# One of it, and several. The published model's Spanish is Mexican, where $ is the peso.
_CURRENCIES = {
    "es": {"$": ("un peso", "pesos"), "US$": ("un dólar", "dólares"), "€": ("un euro", "euros")},
    "pt": {
        "R$": ("um real", "reais"),
        "€": ("um euro", "euros"),
        **dict.fromkeys(("$", "US$"), ("um dólar", "dólares")),
    },
    "nl": {"€": ("één euro", "euro"), **dict.fromkeys(("$", "US$"), ("één dollar", "dollar"))},
}
_CODES = {"USD": "US$", "MXN": "$"}
_CENTS = {"es": "centavos", "pt": "centavos", "nl": "cent"}
# Mexico writes 1,234.5 and Brazil 1.234,5. Either way, a mark before exactly three digits groups thousands.
_NUMBER = re.compile(
    r"(?P<minus>(?<!\S)[-−])?(?:(?P<sign>R\$|US\$|[$€]) ?)?"
    r"(?P<whole>[1-9]\d{0,2}(?P<group>[.,\u00a0\u202f])\d{3}(?:(?P=group)\d{3}){0,3}(?!\d)|\d+)"
    r"(?:(?P<mark>[.,])(?P<fraction>\d+))?"
    r"(?P<scale> (?:mil(?:l[oó]n(?:es)?|hão|hões|joen|jard)?|bilh(?:ão|ões)|duizend)\b)?"
    r"(?P<unit> ?[%€]| (?:USD|MXN)\b)?"
)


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


def _said(found: re.Match[str], language: str) -> str:
    whole, fraction, unit = found["whole"], found["fraction"] or "", found["unit"] or ""
    mark, percent, minus, link = _WORDS.get(language, (found["mark"], "%", "-", ""))
    is_code = whole.isdecimal() and len(whole) > 1 and (whole[0] == "0" or len(whole) > 7)
    said = digits(whole, language) if is_code else cardinal(whole, language)
    currency = _CURRENCIES.get(language, {}).get(_CODES.get(unit.strip()) or found["sign"] or unit.strip())
    scale = found["scale"] or ""
    if currency and len(fraction) in (0, 2) and not scale:
        if language == "es":  # "Veintiún pesos", and not "veintiuno".
            said = re.sub("uno$", "un", said.replace("veintiuno", "veintiún"))
        of = " de" if said.endswith(("llón", "llones", "lhão", "lhões")) else ""
        said = currency[0] if whole == "1" else f"{said}{of} {currency[1]}"
        said += f" {link} {cardinal(fraction, language)} {_CENTS[language]}" if fraction.strip("0") else ""
    else:
        if fraction:
            is_short = len(fraction) <= 2 and fraction[0] != "0"
            mark = "punto" if (language, found["mark"]) == ("es", ".") else mark
            said += f" {mark} {(cardinal if is_short else digits)(fraction, language)}"
        said = ("un" if scale and (language, said) == ("es", "uno") else said) + scale
        of = " de" if language != "nl" and scale not in ("", " mil") else ""
        sign = f"{of} {currency[1]}" if currency else f" {percent}" if "%" in unit else unit
        said = ("" if currency else found["sign"] or "") + said + sign
    text, start, end = found.string, found.start(), found.end()
    said = f"{minus} {said}" if found["minus"] else said
    return " " * text[start - 1 : start].isalpha() + said + " " * text[end : end + 1].isalpha()


def spoken_numbers(text: str, language: str) -> str:
    return _NUMBER.sub(lambda found: _said(found, language), text)
