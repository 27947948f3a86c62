"""Street addresses."""

import re

from gepard_train.text.english.rules import END, START, Match, after, any_of, before, rule, stop, table
from gepard_train.text.numbers import digits, label

_STREETS = table(
    "St=Street; Ave|Av=Avenue; Rd=Road; Blvd=Boulevard; Dr=Drive; Ln=Lane; Ct=Court; Pl=Place; Pkwy=Parkway; "
    "Hwy=Highway; Sq=Square; Ter|Terr=Terrace; Cir=Circle; Trl=Trail; Cres=Crescent; Expy=Expressway; Fwy=Freeway; "
    "Gdns=Gardens; Plz=Plaza; Tpke=Turnpike"
)
_NO_WORDS = ("Ave", "Blvd", "Rd", "Hwy", "Pkwy")
_DIRECTIONS = table("N=North; S=South; E=East; W=West; NE=Northeast; NW=Northwest; SE=Southeast; SW=Southwest")
_PARTS = table("Apt|apt=Apartment; Ste=Suite; Rm=Room; Fl|Flr=Floor; Bldg=Building; Rte|Rt=Route; Hwy=Highway")
_STATES = table(
    "AL=Alabama; AK=Alaska; AZ=Arizona; AR=Arkansas; CA=California; CO=Colorado; CT=Connecticut; DE=Delaware; "
    "FL=Florida; GA=Georgia; HI=Hawaii; ID=Idaho; IL=Illinois; IN=Indiana; IA=Iowa; KS=Kansas; KY=Kentucky; "
    "LA=Louisiana; ME=Maine; MD=Maryland; MA=Massachusetts; MI=Michigan; MN=Minnesota; MS=Mississippi; MO=Missouri; "
    "MT=Montana; NE=Nebraska; NV=Nevada; NH=New Hampshire; NJ=New Jersey; NM=New Mexico; NY=New York; "
    "NC=North Carolina; ND=North Dakota; OH=Ohio; OK=Oklahoma; OR=Oregon; PA=Pennsylvania; RI=Rhode Island; "
    "SC=South Carolina; SD=South Dakota; TN=Tennessee; TX=Texas; UT=Utah; VT=Vermont; VA=Virginia; WA=Washington; "
    "WV=West Virginia; WI=Wisconsin; WY=Wyoming; DC=D C"
)
# After a name, these are more often a word or a degree.
_ALSO_WORDS = ("OK", "MD", "PA", "MA", "MS", "ID", "IN", "OR", "ME", "HI")
_NAME = r"(?:[A-Z][A-Za-z'’]{0,20}\.?|\d{1,3}(?:st|nd|rd|th))"
_ANY_STREET = any_of([*_STREETS, *_STREETS.values(), "Way", "Broadway", "Close", "Row", "Loop", "Mews"])
_DIRECTION = any_of(_DIRECTIONS)
# A capital at the start of a sentence does not make a word a street's name.
_AFTER_A_NAME = re.compile(r"(?:[\w,] [A-Z][A-Za-z'’]+|\d(?:st|nd|rd|th)|\b[NSEW]\. [A-Z][a-z]+) $")
_AFTER_A_HOUSE = re.compile(rf"(?:\b\d+[A-Za-z]? (?![AP] M)(?:{_NAME} ){{1,4}}|\d(?:st|nd|rd|th) )$")
_BEFORE_A_NAME = re.compile(
    r" (?!(?:Apt|Ste|Suite|Unit|The|This|That|There|It|I|We|You|Your|He|She|They|"
    r"Is|Are|Do|Does|Can|Would|Please|If)\b)[A-Z]"
)


@rule(rf"{START}(\d{{1,5}})([A-Za-z]?)(?= (?:{_NAME} ){{0,4}}{_ANY_STREET}\b)")
def _house(found: Match) -> str:
    return f"{label(found[1])} {found[2].upper()}".strip()


@rule(rf"(?<![\w.'’])({_DIRECTION})\.?(?= (?:{_NAME} ){{1,3}}{_ANY_STREET}\b)")
def _direction_before(found: Match) -> str | None:
    is_initial = re.search(r"\w [A-Z][a-z]+ $", before(found))  # John W. Smith Road
    return None if is_initial else _DIRECTIONS[found[1]]


@rule(rf"\b({_ANY_STREET})\.?,? (NE|NW|SE|SW|[NSEW](?=[.,]))\b(?:\.(?=,| [a-z]))?")
def _direction_after(found: Match) -> str:
    return f"{_STREETS.get(found[1], found[1])} {_DIRECTIONS[found[2]]}"


@rule(rf"\b({any_of(_STREETS)})\b\.?")
def _street(found: Match) -> str | None:
    if found[1] in ("St", "Dr"):
        if _BEFORE_A_NAME.match(after(found)) and not _AFTER_A_HOUSE.search(before(found)):
            return "Saint" if found[1] == "St" else "Doctor"
    elif not _AFTER_A_NAME.search(before(found)) and (found[1] not in _NO_WORDS or found[0] == "Ave"):
        return None
    if not _AFTER_A_NAME.search(before(found)) and found[1] == "Dr":
        return "doctor" + stop(found)
    return _STREETS[found[1]] + ("" if re.match(" (?:Apt|Ste|Suite|Unit)", after(found)) else stop(found))


@rule(rf"\b({any_of(_PARTS)})\b\.?(?= (?:#|\d|[A-Z]\b|[A-Z]\d))(?: #(?=\w))?")
def _part(found: Match) -> str:
    return _PARTS[found[1]] + " " * found[0].endswith("#")


@rule(
    rf"(?<=[a-z])(,? )({any_of([*_STATES, *_STATES.values(), 'D.C.'])})(?:,? (\d{{5}})(?:-(\d{{4}}))?{END}|(?![\w-]))"
)
def _state(found: Match) -> str | None:
    gap, state, postcode, route = found.groups()
    if postcode:
        return f"{gap}{_STATES.get(state, state)} {digits(postcode)}" + (f", {digits(route)}" if route else "")
    is_place = (
        r"(?:\b(?:in|to|from|near|at|for|of)|(?:Street|Avenue|Road|Drive|Lane|Boulevard),) "
        if state in _ALSO_WORDS
        else ""
    )
    is_after_a_town = gap == ", " and re.search(rf"{is_place}(?:[A-Z][a-z]+ )?[A-Z][a-z]+$", before(found))
    is_question = state == "OK" and after(found).startswith("?")
    return gap + _STATES[state] if state in _STATES and is_after_a_town and not is_question else None


@rule(r"\b([A-Z]{1,2})(\d\d?[A-Z]?) (\d)([A-Z]{2})\b")
def _british_postcode(found: Match) -> str:
    area, district, sector, unit = found.groups()
    number = district.rstrip("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    outward = " ".join([*area, label(number), *district[len(number) :]])
    return f"{outward}, {digits(sector)} {' '.join(unit)}"


@rule(r"\b(?:I|US|A|M)-(\d{1,3})(?: ?([NSEW]))?\b(?!-)")
def _road(found: Match) -> str:
    return f"{' '.join(found[0].partition('-')[0])} {label(found[1])} {_DIRECTIONS.get(found[2], '')}".strip()


RULES = (_direction_after, _street, _house, _direction_before, _part, _state, _british_postcode, _road)
