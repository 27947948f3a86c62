"""Dates and times of day."""

import re

from gepard_train.text.english.rules import DASH, END, START, Match, after, any_of, before, replacing, rule, stop, table
from gepard_train.text.numbers import cardinal, ordinal, pair, year

_MONTHS = table(
    "January|Jan=January; February|Feb=February; March|Mar=March; April|Apr=April; May=May; June|Jun=June; "
    "July|Jul=July; August|Aug=August; September|Sept|Sep=September; October|Oct=October; November|Nov=November; "
    "December|Dec=December"
)
_DAYS = table(
    "Monday|Mon=Monday; Tuesday|Tues|Tue=Tuesday; Wednesday|Weds|Wed=Wednesday; Thursday|Thurs|Thur|Thu=Thursday; "
    "Friday|Fri=Friday; Saturday|Sat=Saturday; Sunday|Sun=Sunday"
)
_IN_ORDER = list(dict.fromkeys(_MONTHS.values()))
_MONTH, _WEEKDAY = rf"\b({any_of(_MONTHS)})\b", rf"\b({any_of(_DAYS)})\b"
_DAY = r"(3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?"
_YEAR = r"(1[0-9]\d\d|2[01]\d\d)"
_HALF_OF_DAY = r"[AaPp](?:\. ?[Mm]\b\.?|[Mm]\b)"
_COUNTED = r"(?:people|(?!was|has|this|works|is|as)[a-z]{2,20}s)\b"
_CLOCK = r"\d{1,2}(?:[:.]\d\d)?"
_BEFORE_A_DATE = re.compile(
    r"(?:\b(?:on|by|due|from|until|till|through|since|before|after|dated?|starting|starts|ends|for)|day,?) $", re.I
)
_BY_AN_AMOUNT = re.compile(
    r"\b(?:cut|reduc|increas|lower|rais|drop|f[ae]ll|r[io]se|gr[eo]w|up|down|shr[iau]nk).* by $", re.I
)
_EXPIRY = re.compile(r"\b(?:expir\w+|exp\b|valid)[^\d]*$", re.I)


def _year(written: str) -> str:
    """Two digits that could be in either century, as in a date of birth, are said as they stand."""
    if len(written) == 2 and int(written) >= 35:
        return pair(written)
    return year(written if len(written) == 4 else 2000 + int(written))


def _date(month: str, day: str, in_year: str | None = None) -> str | None:
    """Month first, as Americans write it, unless that cannot be."""
    if int(month) > 12:
        month, day = day, month
    if not (1 <= int(month) <= 12 and 1 <= int(day) <= 31):
        return None
    return f"{_IN_ORDER[int(month) - 1]} {ordinal(day)}" + (f", {_year(in_year)}" if in_year else "")


@rule(rf"{START}{_YEAR}([-/])(\d\d)\2(\d\d){END}")
def _iso_date(found: Match) -> str | None:
    return _date(found[3], found[4], found[1])


@rule(rf"{START}(?<!-)(\d\d?)(?:/(\d\d?)/(\d\d|{_YEAR})|[-.](\d\d?)[-.]{_YEAR}){END}")
def _numeric_date(found: Match) -> str | None:
    return _date(found[1], found[2] or found[5], found[3] or found[6])


@rule(rf"{START}(0?[1-9]|1[0-2])/(\d\d?|20\d\d){END}")
def _date_of_two_parts(found: Match) -> str | None:
    first, second = found.groups()
    if len(second) == 4 or (len(second) == 2 and int(second) > 20 and _EXPIRY.search(before(found))):
        return f"{_IN_ORDER[int(first) - 1]} {_year(second)}"
    is_fraction = int(first) < int(second) and second in ("2", "3", "4", "8")
    is_an_amount = re.match(" (?!at |and )", after(found)) or _BY_AN_AMOUNT.search(before(found))
    is_dated = _BEFORE_A_DATE.search(before(found)) and not (is_fraction and is_an_amount)
    follows_a_date = re.search(r"\d/\d\d? (?:to|and) $", before(found))
    return _date(first, second) if is_dated or follows_a_date or first[0] == "0" else None


@rule(rf"{_WEEKDAY}\.?{DASH}{_WEEKDAY}\.?")
def _weekdays(found: Match) -> str:
    return f"{_DAYS[found[1]]} to {_DAYS[found[2]]}{stop(found)}"


@rule(rf"{_WEEKDAY}\.?")
def _weekday(found: Match) -> str | None:
    """Sat, Sun and Wed are words too."""
    is_dated = re.match(rf",? (?:{_MONTH}|\d|at \d|the \d|and {_WEEKDAY})|[,/] ?{_WEEKDAY}", after(found))
    is_dated = is_dated or re.search(r"\b(?:on|next|this|every|until|by|and|or|through) $", before(found))
    if found[1] == _DAYS[found[1]] or (found[1] in ("Sat", "Sun", "Wed", "Mon") and not is_dated):
        return None
    return _DAYS[found[1]] + ("" if re.match(rf" {_MONTH}", after(found)) else stop(found))


@rule(rf"(?<=[\da-z]){DASH}(?={_MONTH}\.? \d)")
def _between_dates(found: Match) -> str | None:
    return " to " if re.search(rf"{_MONTH}\.? {_DAY}(?:, \d{{4}})?$", before(found)) else None


@rule(rf"{_MONTH}\.?{DASH}{_MONTH}")
def _months(found: Match) -> str:
    return f"{_MONTHS[found[1]]} to {_MONTHS[found[2]]}"


@rule(rf"{START}(?:{_DAY}(?:{DASH}| to ))?{_DAY}(?: of)? {_MONTH}(?:\.?,? {_YEAR}{END})?(?!\.? \d\d?\b(?![:.]\d))")
def _day_first(found: Match) -> str:
    days = " to the ".join(ordinal(day) for day in found.group(1, 2) if day)
    article = "" if before(found).lower().endswith("the ") else "the "
    return f"{article}{days} of {_MONTHS[found[3]]}" + (f", {year(found[4])}" if found[4] else "")


@rule(
    rf"{_MONTH}\.? {_DAY}(?:({DASH}| to | and | or | through ){_DAY}(?! ?{_HALF_OF_DAY}| {_COUNTED}))?"
    rf"(?:,? {_YEAR})?{END}(?! ?%| percent)"
)
def _month_first(found: Match) -> str:
    month, day, link, last, in_year = found.groups()
    until = f" {link.strip(' -–—') or 'to'} {ordinal(last)}" if last else ""
    return f"{_MONTHS[month]} {ordinal(day)}{until}" + (f", {year(in_year)}" if in_year else "")


@rule(rf"{_MONTH}\.?(,? |\ of ){_YEAR}{END}")
def _month_and_year(found: Match) -> str:
    return f"{_MONTHS[found[1]]}{found[2]}{year(found[3])}"


@rule(r"\b(Feb|Aug|Sept?|Oct|Nov|Dec|Apr|Jan(?=\. [a-z]))\b\.?")
def _month(found: Match) -> str:
    return _MONTHS[found[1]] + stop(found)


@rule(rf"{START}['’]?(\d0|1\d\d0|20\d0)['’]?s\b")
def _decade(found: Match) -> str | None:
    is_a_wait = re.search(r"\b(?:in|for|after|every|within|about|wait|takes?|of|than|to) $", before(found), re.I)
    if is_a_wait and len(found[0]) == 3:  # "In 30s" is seconds, and "in the 30s" is not.
        return None
    said = cardinal(found[1]) if len(found[1]) == 2 else year(found[1])
    return re.sub("y$", "ie", said) + "s"


def _clock(hour: str, minute: str | None, has_half: bool) -> str:
    if minute and minute != "00":
        return f"{cardinal(hour)} {pair(minute)}"
    if has_half or not minute:
        return cardinal(hour)
    if int(hour) in (0, 24):
        return "midnight"
    return f"{cardinal(hour)} " + ("hundred" if int(hour) > 12 else "o'clock")


@rule(rf"{START}(1[0-2]|0?[1-9])(?:[:.]([0-5]\d))? ?({_HALF_OF_DAY})")
def _twelve_hours(found: Match) -> str:
    return f"{_clock(found[1], found[2], True)} {found[3][0].upper()} M{stop(found)}"


@rule(rf"{START}(\d\d?):([0-5]\d):([0-5]\d){END}")
def _duration(found: Match) -> str:
    parts = zip(map(int, found.groups()), ("hour", "minute", "second"), strict=True)
    return ", ".join(f"{cardinal(count)} {unit}{'s' * (count != 1)}" for count, unit in parts if count) or "zero"


@rule(rf"{START}(2[0-4]|[01]?\d):([0-5]\d){END}")
def _time(found: Match) -> str:
    return _clock(found[1], found[2], bool(re.match(r" (?:noon|midnight|o'clock|to .{1,20} [AP] M)", after(found))))


@rule(rf"{START}(\d\d?:[0-5]\d):([0-5]\d(?:\.\d{{1,6}})?)(?!\d)( ?{_HALF_OF_DAY})?")
def _seconds_of_a_time(found: Match) -> str | None:
    if not found[3] and not before(found).endswith(" at ") and before(found).lower() != "at ":
        return None
    seconds = found[2].removeprefix("0")
    if not float(seconds):
        return found[1] + (found[3] or "")
    return f"{found[1]}{(found[3] or '').rstrip('.')} and {seconds} second{'s' * (seconds != '1')}{stop(found)}"


@rule(rf"{START}(?<!-){_YEAR}-(0[1-9]|1[0-2]){END}(?!-)")
def _iso_month(found: Match) -> str | None:
    is_a_season = int(found[2]) > int(found[1]) % 100  # 2008-09
    return None if is_a_season else f"{_IN_ORDER[int(found[2]) - 1]} {year(found[1])}"


RULES = (
    replacing(r"\b24/7(?!\d|/\d{1,2}\b)", "twenty-four seven"),
    replacing(r"(?<=\d{4}-\d\d-\d\d)T(\d\d:\d\d)(?::00(?:\.0{1,6})?(?!\.?\d))?", r" at \1"),
    replacing(r"(at \d\d:\d\d(?::[\d.]{2,9})?)Z\b", r"\1 UTC"),
    _seconds_of_a_time,
    replacing(rf"{START}(\d\d?/\d\d?(?:/\d{{2,4}})?){DASH}(?=\d\d?/\d)", r"\1 to "),
    _iso_date,
    _iso_month,
    _numeric_date,
    _date_of_two_parts,
    _weekdays,
    _weekday,
    _between_dates,
    _months,
    replacing(rf"{START}({_CLOCK} ?{_HALF_OF_DAY}|\d\d?:\d\d|noon){DASH}(?=\d|noon|midnight)", r"\1 to "),
    replacing(rf"{START}({_CLOCK}){DASH}(?={_CLOCK} ?{_HALF_OF_DAY}|\d\d?:\d\d)", r"\1 to "),
    _twelve_hours,
    _duration,
    _time,
    _day_first,
    _month_first,
    _month_and_year,
    _month,
    _decade,
)
