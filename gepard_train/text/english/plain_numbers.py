"""The numbers that are left when dates, amounts and codes have been said."""

import re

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
from gepard_train.text.numbers import cardinal, decimal, digits, ordinal, year

_ROMAN = ("I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII", "XIII", "XIV", "XV", "XVI")
_NUMBERED = "War|Chapter|Part|Phase|Stage|Type|Class|Level|Title|Act|Volume|Section|Tier|Grade|Schedule"
_RULERS = "Henry|Charles|Elizabeth|George|Edward|Louis|Richard|William|James|Paul"
_BEFORE_A_YEAR = re.compile(r"\b(?:in|since|year|until|circa) $", re.I)


@rule(rf"{START}(\d{{1,3}}(?:,\d{{3}}){{1,3}}|\d{{1,12}})(?:st|nd|rd|th|ST|ND|RD|TH)\b")
def _ordinal(found: Match) -> str:
    return ordinal(found[1])


@rule(rf"{START}((?:19|20)\d\d)[-–/](\d\d){END}")
def _two_years(found: Match) -> str:
    return f"{year(found[1])} to {cardinal(found[2])}"


@rule(rf"(?<=\d){DASH}(?=\d)|(?<=\d(?:st|nd|rd|th)){DASH}(?=\d)")
def _range(found: Match) -> str:
    return " and " if re.search(r"\bbetween \S+$", before(found), re.I) else " to "


@rule(rf"{START}((?:\d{{1,3}} )?\d\d?/(?:16|32|[2-8])){END}")
def _fraction(found: Match) -> str | None:
    above, below = map(int, found[0].split()[-1].split("/"))
    is_score = below == 5 and not after(found).startswith(" of")
    return quantity(found[1]) if above < below and not is_score else None


@rule(rf"{START}v?(\d{{1,4}}(?:\.\d{{1,4}}){{2,4}}){END}")
def _version(found: Match) -> str:
    parts = found[1].split(".")
    if len(parts) == 4:  # A network address.
        return " dot ".join(map(digits, parts))
    return "version " * found[0].startswith("v") + " point ".join(map(cardinal, parts))


@rule(rf"\b(?:({_NUMBERED})|({_RULERS})) ([IVX]{{1,4}})\b(?!['’](?!s\b)|\. [A-Z][a-z]{{1,20}}\b(?<!The))")
def _roman(found: Match) -> str | None:
    if found[3] not in _ROMAN or (found[3] == "I" and found[1] != "War"):
        return None
    number = _ROMAN.index(found[3]) + 1
    return f"{found[1]} {cardinal(number)}" if found[1] else f"{found[2]} the {ordinal(number)}"


@rule(r"\d{1,3}(?:,\d{3}){1,4}(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+")
def _number(found: Match) -> str:
    """The last rule for digits, which leaves none."""
    written = found[0]
    if not written.isdecimal():
        said = decimal(written)
    elif len(written) > 1 and written[0] == "0":
        said = digits(written)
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
    return " " * before(found)[-1:].isalpha() + said + " " * after(found)[:1].isalpha()


RULES = (
    _roman,
    _version,
    _two_years,
    _range,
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
