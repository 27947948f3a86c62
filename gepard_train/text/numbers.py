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
# Each of these writes 1.234,5. Spanish does in Spain, and writes 1,234.5 in Mexico.
_DECIMAL_COMMA = ("pt", "nl", "fr", "de", "it")
# These do not write an ordinal as a number with a full stop, which German does in "am 3. Mai".
_NO_DOTTED_ORDINALS = ("es", "pt", "nl", "fr", "it")
# These say 1987 as nineteen hundred and eighty-seven, which is right for a year and for a count.
_COUNTS_IN_HUNDREDS = ("de", "nl")
_SPACES = " \u00a0\u2009\u202f"
# All that belongs to one figure, be it a number, a date, a time or a code. It is said whole or not at all.
_FIGURE = re.compile(
    rf"(?P<minus>(?<![^\s(])[-−])?(?:(?P<sign>R\$|US\$|[$€])[{_SPACES}]?)?"
    rf"(?P<figure>\d+(?:(?:[^\w\s]|[{_SPACES}])\d+)*)"
    r"(?P<scale> (?:mil(?:l[oó]n(?:es)?|hão|hões|joen|jard)?|bilh(?:ão|ões)|duizend)\b)?"
    rf"(?P<unit>[{_SPACES}]?[%€]| (?:USD|MXN)\b)?"
)
_NUMBER = re.compile(
    rf"(?P<whole>[1-9]\d{{0,2}}(?P<group>[.,'’{_SPACES}])\d{{3}}(?:(?P=group)\d{{3}}){{0,3}}|\d+)"
    r"(?:(?P<mark>[.,])(?P<fraction>\d+))?"
)
_FREE_BEFORE = re.compile(r"""(?:^|[\s(\["'“„«¿¡])\Z""")
_FREE_AFTER = re.compile(r"""[.,;:!?…)\]"'”“»]{0,4}(?:\s|\Z)""")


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
    said = digits(whole) if whole.startswith("0") else whole and cardinal(whole)
    return " ".join(filter(None, [said, fraction and f"point {digits(fraction)}"]))


@lru_cache(maxsize=4_096)
def _inflects(number: int, language: str) -> bool:
    """Whether its form depends on the gender or the case of the words around it, as 21 does in Spanish."""
    forms = engine(language).format_number(number).text_by_ruleset
    return len({form for name, form in forms.items() if "cardinal" in name and "financial" not in name}) > 1


def _has_one_value(number: re.Match[str], language: str, is_money: bool) -> bool:
    """1,234 is a thousand and more in Mexico, and little more than one in Spain. 612 345 678 may be a phone number."""
    whole, group, mark = number.group("whole", "group", "mark")
    if mark and (mark == group or language not in _WORDS or (mark == "." and language in _DECIMAL_COMMA)):
        return False
    if group not in (".", ","):
        return not group or whole.count(group) == 1 or whole.index(group) < 3 or whole.endswith("00")
    return bool(mark) or is_money or whole.count(group) > 1 or (group == "." and language in _DECIMAL_COMMA)


def _whole(whole: str, language: str) -> str:
    if whole.isdecimal() and len(whole) > 1 and (int(whole[0]) == 0 or len(whole) > 7):
        return digits(whole, language)
    if whole.isdecimal() and language in _COUNTS_IN_HUNDREDS and 1_100 <= int(whole) < 2_000:
        return _spelt(int(whole), language, FormatPurpose.YEAR)
    return cardinal(whole, language)


def _money(whole: str, cents: str, currency: tuple[str, str], language: str) -> str:
    said = _whole(whole, language)
    if language == "es":  # "Veintiún pesos", and not "veintiuno".
        said = re.sub("uno$", "un", said.replace("veintiuno", "veintiún"))
    of = " de" if said.endswith(("llón", "llones", "lhão", "lhões")) else ""
    said = currency[0] if whole == "1" else f"{said}{of} {currency[1]}"
    return said + (f" {_WORDS[language][3]} {cardinal(cents, language)} {_CENTS[language]}" if cents.strip("0") else "")


def _quantity(number: re.Match[str], scale: str, language: str) -> str:
    said = _whole(number["whole"], language)
    if fraction := number["fraction"]:
        mark = "punto" if number["mark"] == "." else _WORDS[language][0]
        is_short = len(fraction) <= 2 and fraction[0] != "0"
        said += f" {mark} {(cardinal if is_short else digits)(fraction, language)}"
    return ("un" if scale and (language, said) == ("es", "uno") else said) + scale


def _is_certain(found: re.Match[str], number: re.Match[str], language: str, is_money: bool) -> bool:
    text, start, end = found.string, found.start(), found.end()
    if not (_FREE_BEFORE.search(text[max(start - 1, 0) : start]) and _FREE_AFTER.match(text, end)):
        return False
    if not _has_one_value(number, language, is_money) or (language not in _WORDS and (found["minus"] or found["unit"])):
        return False
    if not found[0].removeprefix(found["minus"] or "").isdecimal() or len(found[0]) > LONGEST:
        return True
    if text.startswith(".", end) and len(found[0]) <= 3 and language not in _NO_DOTTED_ORDINALS:
        return False
    # In the languages that have words here, only a noun after it changes a number's form.
    has_context = text[end + 1 : end + 2].isalpha() if language in _WORDS else text.strip() != found[0]
    return not (has_context and _inflects(int(found["figure"]), language))


def _said(found: re.Match[str], language: str) -> str:
    number, scale, unit = _NUMBER.fullmatch(found["figure"]), found["scale"] or "", (found["unit"] or "").strip()
    sign = _CODES.get(unit) or found["sign"] or unit.strip("%")
    currency = _CURRENCIES.get(language, {}).get(sign)
    has_two_signs = found["sign"] and unit and (unit not in _CODES or found["sign"] != "$")
    if not number or has_two_signs or (sign and not currency):
        return found[0]
    if not _is_certain(found, number, language, is_money=bool(currency) and not scale):
        return found[0]
    cents = number["fraction"] or ""
    if currency and len(cents) in (0, 2) and not scale:
        said = _money(number["whole"], cents, currency, language)
    elif currency:
        of = " de" if language != "nl" and scale not in ("", " mil") else ""
        said = f"{_quantity(number, scale, language)}{of} {currency[1]}"
    else:
        said = _quantity(number, scale, language) + (f" {_WORDS[language][1]}" if unit else "")
    return f"{_WORDS[language][2]} {said}" if found["minus"] else said


def spoken_numbers(text: str, language: str) -> str:
    """Only a number with one possible reading is written out. Dates, times, ordinals and codes stay as they are."""
    return _FIGURE.sub(lambda found: _said(found, language), text) if has_numbers(language) else text
