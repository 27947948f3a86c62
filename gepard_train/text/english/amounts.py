"""Money and measurements."""

import re

from gepard_train.text.english.codes import is_named
from gepard_train.text.english.rules import (
    DASH,
    END,
    NUMBER,
    START,
    Match,
    after,
    any_of,
    before,
    describes_a_noun,
    replacing,
    rule,
    stop,
    table,
)
from gepard_train.text.numbers import cardinal, decimal, ordinal

# The singular and plural of the unit, and of its hundredth.
_CURRENCIES = table(
    "$=dollar,dollars,cent,cents; US$|USD=U S dollar,U S dollars,cent,cents; £|GBP=pound,pounds,penny,pence; "
    "€|EUR=euro,euros,cent,cents; C$|CA$|CAD=Canadian dollar,Canadian dollars,cent,cents; ¥|JPY=yen,yen,,; "
    "A$|AU$|AUD=Australian dollar,Australian dollars,cent,cents; ₹|INR|Rs.=rupee,rupees,paisa,paise; "
    "NZ$|NZD=New Zealand dollar,New Zealand dollars,cent,cents; R$|BRL=real,reais,centavo,centavos; "
    "MX$|MXN=Mexican peso,Mexican pesos,centavo,centavos; CHF=Swiss franc,Swiss francs,centime,centimes; "
    "CNY=yuan,yuan,,; ₩|KRW=won,won,,"
)
_SCALES = table("k|K|thousand=thousand; m|M|mn|MM|million=million; b|B|bn|billion=billion; T|tn|trillion=trillion")
# A star stands where the plural has its s.
_UNITS = table(
    "%=percent; °F|° F|℉=degree* Fahrenheit; °C|° C|℃=degree* Celsius; °=degree*; ¢=cent*; mm=millimeter*; "
    "cm=centimeter*; m=meter*; km=kilometer*; in=inch*; ft=foot*; yd|yds=yard*; mi=mile*; mcg|µg|μg=microgram*; "
    "mg=milligram*; g=gram*; kg|kgs=kilogram*; oz=ounce*; lb|lbs=pound*; fl oz|fl. oz=fluid ounce*; "
    "ml|mL=milliliter*; dL|dl=deciliter*; l|L=liter*; gal=gallon*; qt=quart*; tsp=teaspoon*; tbsp|Tbsp=tablespoon*; "
    "ms=millisecond*; s|sec|secs=second*; min|mins=minute*; h|hr|hrs=hour*; wk|wks=week*; mo|mos=month*; "
    "yr|yrs=year*; mph|MPH=mile* per hour; kph|kmh=kilometer* per hour; mpg|MPG=mile* per gallon; "
    "rpm|RPM=R P M; bpm|BPM=beat* per minute; psi|PSI=P S I; mmHg=millimeter* of mercury; mmol=millimole*; "
    "sq ft|sq. ft|sqft|ft²=square foot*; sq m|m²|sqm=square meter*; km²|sq km=square kilometer*; "
    "sq mi=square mile*; cu ft|cu. ft=cubic foot*; m³=cubic meter*; KB|kB=kilobyte*; MB=megabyte*; GB=gigabyte*; "
    "TB=terabyte*; kbps|Kbps=kilobit* per second; Mbps=megabit* per second; Gbps=gigabit* per second; Hz=hertz; "
    "kHz=kilohertz; MHz=megahertz; GHz=gigahertz; W=watt*; kW=kilowatt*; MW=megawatt*; Wh=watt hour*; "
    "kWh=kilowatt hour*; V=volt*; mAh=milliamp hour*; dB=decibel*; cal=calorie*; kcal=kilocalorie*; "
    "hp=horsepower; hPa=hectopascal*; mb|mbar=millibar*; IU=international unit*; pts=point*; MP=megapixel*; "
    "fps=frame* per second; kt|kts=knot*; ppm=part* per million; pcs=piece*"
)
_PERIODS = "second|minute|hour|day|night|week|month|year|person|user|seat|item|unit|mile|gallon|pound|share|visit|line"
_FRACTIONS = table("½=1/2; ⅓=1/3; ⅔=2/3; ¼=1/4; ¾=3/4; ⅛=1/8; ⅜=3/8; ⅝=5/8; ⅞=7/8")
_CURRENCY, _SCALE, _UNIT = any_of(_CURRENCIES), any_of(_SCALES), any_of(_UNITS)
_SPOKEN_UNIT = "|".join(unit.split("*")[0] for unit in _UNITS.values() if "*" in unit)
# A letter is a scale only if it touches the number: "$15 T-shirt" is no trillions.
_AND_SCALE = rf"(?:(?: (?=[a-z]{{2}}))?({_SCALE})\b(?!&))?"
_CODE = any_of(name for name in _CURRENCIES if name.isalpha())
_FRACTION = r"(?:\d{1,3} )?\d\d?/(?:16|32|10|[2-8])"
_QUANTITY = rf"(?:{_FRACTION}|{NUMBER})"


def quantity(written: str) -> str:
    """A decimal number, or a fraction such as 1 3/4."""
    if "/" not in written:
        return decimal(written)
    *whole, above, below = re.split("[ /]", written)
    is_one = int(above) == 1
    part = {"2": "half" if is_one else "halve", "4": "quarter"}.get(below) or ordinal(below)
    fraction = f"{'a' if whole and is_one and below != '8' else cardinal(above)} {part}{'s' * (not is_one)}"
    return f"{cardinal(whole[0])} and {fraction}" if whole else fraction


def _money(amount: str, scale: str | None, currency: str, is_adjective: bool) -> str:
    one, many, small_one, small_many = _CURRENCIES[currency].split(",")
    whole, _, cents = amount.replace(",", "").partition(".")
    if is_adjective:
        many, small_many = one, small_many if small_many == "pence" else small_one
    if scale:
        return f"{decimal(amount)} {_SCALES[scale]} {many}"
    if len(cents) > 2 or (cents and not small_one):
        return f"{decimal(amount)} {many}"
    units, hundredths = int(whole or 0), int(cents.ljust(2, "0"))
    large = f"{cardinal(units)} {one if units == 1 else many}"
    small = f"{cardinal(hundredths)} {small_one if hundredths == 1 else small_many}"
    return f"{large} and {small}" if units and hundredths else small if hundredths else large


@rule(
    rf"(?<![A-Za-z])({_CURRENCY}) ?(-?)({NUMBER}){_AND_SCALE}"
    rf"(?:(?:[-–—]\1?|{DASH}\1)({NUMBER}){_AND_SCALE})?(?: ({_CODE})\b)?(?!\d|[.,]\d)"
)
def _sign_first(found: Match) -> str:
    sign, minus, low, low_scale, high, high_scale, code = found.groups()
    currency, is_adjective = code or sign, describes_a_noun(found)
    said = _money(low, low_scale, currency, is_adjective)
    if high:
        if low_scale or high_scale or "." not in low + high:  # The unit is said once.
            said = f"{decimal(low)} {_SCALES[low_scale]}" if low_scale else decimal(low)
        link = "and" if before(found).lower().endswith("between ") else "to"
        said += f" {link} {_money(high, high_scale, currency, is_adjective)}"
    return "minus " * bool(minus) + said + " " * after(found)[:1].isalpha()


@rule(rf"{START}({NUMBER})(?: ?({_SCALE}))? ?({_CODE}\b|[€£$](?!\d))")
def _sign_last(found: Match) -> str:
    return _money(found[1], found[2], found[3], describes_a_noun(found))


def _unit(name: str, is_plural: bool) -> str:
    said = _UNITS[name].replace("*", "s" * is_plural)
    return said.replace("foots", "feet").replace("inchs", "inches")


@rule(
    rf"{START}(?:({_QUANTITY})(%|°[FC]?)?({DASH}| ?[x×] ?))?({_QUANTITY})([ -]?)({_UNIT})(?![\w'’]|-\d)"
    r"(\.(?= [a-z\d(]|,))?"
)
def _measurement(found: Match) -> str | None:
    low, low_unit, link, amount, gap, unit, dot = found.groups()
    if unit == "in" and gap and not (dot or re.match(r"[.,)]| (?:of|x|by|long|wide|tall|deep)\b", after(found))):
        return None
    is_seat = re.search(r"\b(?:seat|gate|room|apartment|unit|suite|flat|size) $", before(found), re.I)
    if (is_seat and len(unit) == 1) or (unit == "s" and not gap and "." not in amount and len(amount) > 2):
        return None
    is_one = amount == "1" or ("/" in amount and " " not in amount)
    is_plural = not (is_one and not low) and gap != "-" and not describes_a_noun(found)
    word = "by" if link and link.strip() in "x×" else "and" if before(found).lower().endswith("between ") else "to"
    said = quantity(amount)
    if is_one and "/" in amount:
        said = "half" if amount == "1/2" else f"{said} of"
        said += " an" if _UNITS[unit].startswith(("in", "ou", "hour")) else " a"
    other_unit = f" {_unit(low_unit, low != '1')}" if low_unit and not unit.startswith(low_unit) else ""
    return (f"{quantity(low)}{other_unit} {word} " if low else "") + f"{said} {_unit(unit, is_plural)}"


@rule(rf"(?<=[a-z]) ?/ ?(?:({_PERIODS})|({_UNIT}))(?![\w/])(\.(?= [a-z]))?")
def _per(found: Match) -> str | None:
    is_after_a_unit = re.search(rf"(?:{_SPOKEN_UNIT}|dollar|euro|pence|yen|feet|percent|\d [a-z]+)e?s?$", before(found))
    return f" per {found[1] or _unit(found[2], False)}" if is_after_a_unit else None


@rule(rf"{START}(\d)['’′] ?(\d\d?)(?:[\"”″]|'')?(?!\w)")
def _height(found: Match) -> str:
    return f"{cardinal(found[1])} {_unit('ft', found[1] != '1')} {cardinal(found[2])} {_unit('in', found[2] != '1')}"


@rule(rf"{START}({NUMBER})[\"”″]")
def _inches(found: Match) -> str | None:
    is_quoted = re.search(r"(?<!\d)[\"“][^\"”]*$", before(found))
    return None if is_quoted else f"{decimal(found[1])} {_unit('in', found[1] != '1' and not describes_a_noun(found))}"


@rule(rf"(\d?) ?({any_of(_FRACTIONS)})")
def _fraction_sign(found: Match) -> str:
    return (f"{found[1]} " if found[1] else found[0][:-1]) + _FRACTIONS[found[2]]


@rule(rf"{START}(\d{{2,3}})/(\d{{2,3}})(?!\d|/)")
def _blood_pressure(found: Match) -> str | None:
    is_reading = int(found[1]) > int(found[2]) >= 40 and int(found[1]) >= 80
    return f"{cardinal(found[1])} over {found[2]}" if is_reading else None


@rule(rf"{START}({NUMBER})(k|K(?<!\b[458]K)|M|bn){END}")
def _scaled(found: Match) -> str | None:
    return None if found[1] == "401" else f"{decimal(found[1])} {_SCALES[found[2]]}"


@rule(rf"{START}(\d\d?)p\b")
def _pence(found: Match) -> str:
    return f"{cardinal(found[1])} {'penny' if found[1] == '1' else 'pence'}"


@rule(rf"\b(?<=per )({any_of(name for name in _UNITS if len(name) > 1 and name != 'in')})\b\.?")
def _unit_alone(found: Match) -> str:
    return _unit(found[1], False) + stop(found)


@rule(
    rf"{START}(?:\d\d?(?:,\d\d){{1,4}},\d{{3}}(?!\d)|(\d{{1,3}}(?:\.\d{{3}}){{1,4}}|(?<=[€$£])\d{{1,9}}),(\d\d){END})"
)
def _other_grouping(found: Match) -> str:
    """India's 1,50,000 and Europe's 1.234,56, in the form that the other rules read."""
    return f"{found[1].replace('.', '')}.{found[2]}" if found[1] else f"{int(found[0].replace(',', '')):,}"


@rule(rf"{START}[1-9]\d{{0,2}}(?:(?:\.\d{{3}}){{2,4}}{END}|(?:['’_]\d{{3}}){{1,4}}(?!\d))")
def _grouped_by_marks(found: Match) -> str | None:
    """1.000.000, 1'000 and 1_000."""
    groups = re.split(r"\D", found[0])
    is_an_address = len(groups) == 4 and all(group[0] != "0" and int(group) < 256 for group in groups)
    return None if is_an_address else ",".join(groups)


@rule(rf"{START}(?<!\d )[1-9]\d{{0,2}}(?: \d{{3}}){{1,4}}(?![\d-]| \d|,\d{{3}})")
def _grouped_by_spaces(found: Match) -> str | None:
    """12 500 is one number. 123 456 may be a code, and is left to be said digit by digit."""
    is_round = found[0].endswith("00") or found[0].index(" ") < 3 or before(found).endswith(tuple("$£€"))
    return found[0].replace(" ", ",") if is_round and not is_named(found) else None


@rule(rf"{START}(\d{{1,9}}) -(?=(\d{{1,9}}))")
def _negative_after_a_number(found: Match) -> str | None:
    """A range runs upwards, so "5 -3" is none."""
    return f"{found[1]} minus " if int(found[2]) <= int(found[1]) else None


RULES = (
    _fraction_sign,
    replacing(r"\+/?[-−](?= ?[$£€]?\.?\d)", "±"),
    replacing(rf"{START}({NUMBER})[eE]\+?([-−]?\d{{1,3}}){END}(?<!\dE\d)(?<!\dE\d\d)", r"\1 × 10 ^ \2"),
    replacing(r"(?<=\d) [-−] (?=[\d.,]{1,20} ?=)", " minus "),
    replacing(r"(?<![^\s(\[\"“'‘])[-−–](?=[$£€]?\.?\d)(?<!\d [-–])", "minus "),
    replacing(r"(?<=[:=<>≤≥≈~,;/×^])[-−–](?=[$£€]?\.?\d)", " minus "),
    replacing(rf"{START}(\d{{1,3}})-(?=[1357]/(?:16|[2348]){END})", r"\1 "),  # 1-1/2
    _negative_after_a_number,
    _grouped_by_spaces,
    _other_grouping,
    _grouped_by_marks,
    replacing(r"\b401 ?\(?[kK]\)?(?!\w)", "four oh one K"),
    replacing(rf"{START}(\d\d?) ?h ?(\d\d?) ?m(?:in)?\b", r"\1 hr \2 min"),
    replacing(rf"(?<=\d) ?[x×] ?(?={NUMBER} ?[x×] ?\d)", " by "),
    _sign_first,
    _sign_last,
    _blood_pressure,
    _height,
    _inches,
    _measurement,
    _scaled,
    _pence,
    _per,
    _unit_alone,
)
