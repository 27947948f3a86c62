"""The numbers that are left when dates, amounts and codes have been said."""

import re
from itertools import pairwise

from gepard_train.text.english.amounts import quantity
from gepard_train.text.english.rules import (
    DASH,
    END,
    NUMBER,
    START,
    Match,
    after,
    before,
    counts_something,
    replacing,
    rule,
)
from gepard_train.text.numbers import cardinal, decimal, digits, ordinal, pair, year

_ROMAN = r"(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})"
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50}
_NUMBERED = (
    "War|Chapter|Part|Phase|Stage|Type|Class|Level|Title|Act|Volume|Section|Tier|Grade|Schedule|Bowl|Book|Article|"
    "Episode|Scene|Appendix|Vatican"
)
# Model-written. After any other name a numeral stays, since "Rocky II" is not the second.
_RULERS = (
    "Henry|Charles|Elizabeth|George|Edward|Louis|Richard|William|James|Paul|John|Mary|Philip|Frederick|Ferdinand|"
    "Alexander|Nicholas|Peter|Catherine|Ivan|Napoleon|Wilhelm|Ludwig|Otto|Leopold|Francis|Alfonso|Felipe|Carlos|"
    "Gustav|Pius|Leo|Benedict|Gregory|Clement|Innocent|Urban|Constantine|Justinian|Ramesses|Ramses|Cleopatra|Ptolemy|"
    "Thutmose|Amenhotep|Darius|Xerxes|Mehmed|Selim|Murad"
)
_TITLED = r"(?:King|Queen|Pope|Emperor|Empress|Tsar|Pharaoh|Sultan|Prince) [A-Z][a-z]{1,20}"
_BEFORE_A_YEAR = re.compile(r"\b(?:in|since|year|until|circa|AD) $", re.I)
_ERA = re.compile(r" (?:BCE?|AD|CE|B\.C\.|A\.D\.)(?!\w)")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")


@rule(rf"{START}(\d{{1,3}}(?:,\d{{3}}){{1,3}}|\d{{1,12}})(?:st|nd|rd|th|ST|ND|RD|TH)\b")
def _ordinal(found: Match) -> str:
    return ordinal(found[1])


@rule(rf"{START}((?:19|20)\d\d)[-–/](\d\d){END}")
def _two_years(found: Match) -> str:
    return f"{year(found[1])} to {pair(found[2])}"


@rule(rf"(?<=\d){DASH}(?=\d)|(?<=\d(?:st|nd|rd|th)){DASH}(?=\d)")
def _range(found: Match) -> str:
    return " and " if re.search(r"\bbetween \S+$", before(found), re.I) else " to "


@rule(rf"{START}((?:\d{{1,3}} )?\d\d?/(?:16|32|[2-8])){END}")
def _fraction(found: Match) -> str | None:
    above, below = map(int, found[0].split()[-1].split("/"))
    is_score = below == 5 and not after(found).startswith(" of")
    return quantity(found[1]) if above < below and not is_score else None


@rule(r"(?<![\d.])(?:\bv)?(\d{1,15}(?:\.\d{1,15}){2,12})(?!\d)")
def _version(found: Match) -> str:
    parts = found[1].split(".")
    is_an_address = len(parts) == 4
    said = " dot ".join(map(digits, parts)) if is_an_address else " point ".join(map(decimal, parts))
    return " " * before(found)[-1:].isalpha() + "version " * found[0].startswith("v") + said + _gap(found)


@rule(rf"\b(?:({_NUMBERED})|({_TITLED}|{_RULERS})) ({_ROMAN})\b(?!['’](?!s\b)|\. [A-Z][a-z]{{1,20}}\b(?<!The))")
def _roman(found: Match) -> str | None:
    if not found[3] or found[3] == "L" or (found[3] == "I" and found[1] != "War"):
        return None
    values = [_ROMAN_VALUES[letter] for letter in found[3]]
    number = sum(-value if value < following else value for value, following in pairwise([*values, 0]))
    return f"{found[1]} {cardinal(number)}" if found[1] else f"{found[2]} the {ordinal(number)}"


@rule(rf"\b((?:from|between) |\()(1\d{{3}})( to | and )(1\d{{3}}|20\d\d){END}", re.I)
def _span_of_years(found: Match) -> str | None:
    """Round numbers, as in "from 1200 to 1500", are more often amounts."""
    first, last = int(found[2]), int(found[4])
    is_years = 0 < last - first <= 150 and (first % 50 or last % 50) and not counts_something(found)
    return f"{found[1]}{year(first)}{found[3]}{year(last)}" if is_years else None


@rule(r"(?<=\d)⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]{1,3}")
def _power(found: Match) -> str:
    power = found[0].translate(_SUPERSCRIPTS)
    return {"2": " squared", "3": " cubed"}.get(power) or f" to the power of {power.replace('-', 'minus ')}"


@rule(rf"{START}(\d\d)/(\d\d){END}")
def _odds(found: Match) -> str | None:
    return f"{found[1]} {found[2]}" if int(found[1]) + int(found[2]) == 100 else None


def _gap(found: Match) -> str:
    """What keeps a number's words apart from a word or a number that touches it."""
    return " " * after(found)[:1].isalnum()


@rule(r"\d{1,3}(?:,\d{3}){1,4}(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+")
def _number(found: Match) -> str:
    """The last rule for digits, which leaves none."""
    written = found[0]
    if not written.isdecimal():
        said = decimal(written)
    elif len(written) > 1 and written[0] == "0":
        said = digits(written)
    elif len(written) == 4 and _ERA.match(after(found)):
        said = year(written)
    elif len(written) == 4 and 1000 < int(written) < 2100 and _BEFORE_A_YEAR.search(before(found)):
        said = cardinal(written) if counts_something(found) else year(written)
    elif len(written) == 4 and 1900 <= int(written) < 2100 and not counts_something(found):
        said = year(written)
    elif len(written) > 4 and not (
        written.endswith("00") or counts_something(found) or after(found).startswith(" per ")
    ):
        said = digits(written)  # An amount of this size would have had commas.
    else:
        said = cardinal(written)
    touches = re.search(r"(?:[^\W_]|\d[.,])$", before(found))
    return " " * bool(touches) + said + _gap(found)


RULES = (
    _roman,
    _version,
    _two_years,
    _range,
    replacing(r"\bca?\. ?(?=\d{3,4}\b)", "circa "),
    _span_of_years,
    _power,
    _odds,
    _ordinal,
    _fraction,
    replacing(r"\b(?:No|no|Nos|Nr)\. ?(?=\d)", "number "),
    replacing(r"\bv(?=\d)", "version "),
    replacing(r"(?<=\d)/(?=(?:5|10|100)\b)", " out of "),
    replacing(r"(?<=\d):(?=\d)", " to "),
    replacing(r"(?<=\d)[x×](?=\d)", " by "),
    replacing(r"(?<=\d) [x×*] (?=\d)", " times "),
    replacing(rf"{START}({NUMBER})[x×](?!\w)", r"\1 times"),
    _number,
)
