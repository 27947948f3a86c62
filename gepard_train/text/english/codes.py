"""What is said sign by sign: e-mail and web addresses, phone numbers and reference codes."""

import re

from gepard_train.text.english.rules import END, START, Match, before, counts_something, replacing, rule
from gepard_train.text.numbers import cardinal, digits, label

SIGNS = {
    **{".": "dot", "@": "at", "_": "underscore", "-": "dash", "+": "plus", "/": "slash", ":": "colon"},
    **{"?": "question mark", "=": "equals", "&": "and", "#": "hash", "%": "percent", "~": "tilde", "*": "star"},
}
_ENDINGS = "com|org|net|edu|gov|io|ai|co|uk|us|ca|de|nl|es|br|mx|au|eu|app|dev|info|biz|me|tv|ly|example|test"
_FILES = "pdf|docx?|xlsx?|csv|txt|png|jpe?g|zip|json|html|mp3|wav"
_PART = r"[A-Za-z0-9][\w-]{0,62}"
_NAMES_A_CODE = re.compile(
    r"\b(?:code|pin|passcode|zip|id|otp|cvv|ending(?: in| with)?|ends (?:in|with)|last (?:four|\d)(?: digits)?|digits|"
    r"extension|ext\.?|dial|call|text|(?:order|account|reference|confirmation|tracking|ticket|case|policy|claim|"
    r"invoice|booking|member|serial|card|phone|routing|ref\.?|acct\.?)(?: number| no\.| num\.)?)"
    r"(?: is| are| was)?[:,]? (?:#|No\. )?$",
    re.I,
)
_NAMES_A_LABEL = re.compile(
    r"\b(?:room|flight|suite|apartment|unit|gate|route|highway|interstate|bus|train|box|form|boeing)"
    r"(?: number| is| [A-Z]{2})? #?$",
    re.I,
)

# The brackets of <A123> are no comparisons.
_BRACKETED_CODE = replacing(r"<((?=[\w-]{0,30}\d)\w[\w-]{0,40})>", r" \1 ")
_HASHTAG = replacing(r"(?<!\S)#(?=[A-Za-z]{2,40}\b)", "hashtag ")


def _sign_by_sign(written: str) -> str:
    def said(part: str) -> str:
        if part.isdecimal():
            return digits(part)
        return "W W W" if part.lower() == "www" else SIGNS.get(part, part)

    return " ".join(map(said, re.findall(r"[^\W\d_]+|\d+|.", written)))


@rule(rf"(?<![\w.+-])[\w.+-]{{1,64}}@{_PART}(?:\.{_PART}){{1,5}}")
def _email(found: Match) -> str:
    return _sign_by_sign(found[0])


@rule(
    rf"(?<![\w.-])(?:https?://({_PART}(?:\.{_PART}){{0,5}})|((?:{_PART}\.){{1,5}}(?:{_ENDINGS}|{_FILES})\b))"
    r"((?:[/:?][\w/.?=&#%~+-]{0,200}\w)?)/?"
)
def _web_address(found: Match) -> str:
    return _sign_by_sign((found[1] or found[2]) + found[3])


def _groups(written: str) -> str:
    return ", ".join("eight hundred" if group == "800" else digits(group) for group in re.findall(r"\d+", written))


@rule(
    r"(?<![\w+$£€])(?<!\d[.,-])(?:"
    r"\+(?!1[ .-]?\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4})"
    r"\d{1,3}(?:[ .-]?\(?\d{1,6}\)?){1,5}"  # With any other country code than North America's.
    r"|(?:\+?1[ .-]?)?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"  # North American.
    r"|\(?0\d{2,4}\)? (?:\d{3,4} ?\d{3,4}|\d{4})"  # British.
    r"|(?:1-)?8\d\d(?:-\d{3})?(?=-[A-Z]{2})"  # The rest is a word.
    r"|(?:555-\d{4}|\d{3}-\d\d(?!00|50)\d\d(?! ?[A-Z]?[A-Zk][BbWw]\b))(?!-)"  # Local, unless it is like a range.
    r")(?!\d|[.,]\d)(-(?=[A-Z])| ?x(?=\d))?"
)
def _phone(found: Match) -> str | None:
    is_international = found[0].startswith("+")
    if is_international and sum(map(str.isdecimal, found[0])) < 7:
        return None
    return "plus " * is_international + _groups(found[0]) + {"": "", "-": " "}.get(found[1] or "", ", extension ")


def _digit_groups(written: str) -> str:
    return ", ".join(map(digits, re.findall(r"\d+", written)))


def _code(written: str) -> str:
    parts = re.findall(r"[A-Za-z]+|\d+", written)
    # Seat 14C and vitamin B12 hold a number, and X7K92 only digits.
    has_number = len(parts) == 2 and sum(map(str.isdecimal, written)) <= 2

    def said(part: str) -> str:
        if part.isdecimal():
            return cardinal(part) if has_number and part[0] != "0" else digits(part)
        return " ".join(part) if part.isupper() and len(part) <= 3 else part

    return " ".join(map(said, parts))


@rule(r"(?<![\w-])(?=[A-Za-z-]{0,20}\d)(?=[\d-]{0,30}[A-Z])[A-Z\d]{1,24}(?:-[A-Z\d]{1,24}){0,6}(?![\w]|\.\d)")
def _letters_and_digits(found: Match) -> str | None:
    return _code(found[0]) if re.search(r"\d", found[0]) else None


@rule(
    rf"{START}(?:\d{{1,6}}(?:-\d{{1,8}}){{2,6}}|\d{{3,4}}(?: \d{{3,4}}){{1,4}}(?![-\d])"
    rf"|0\d{{1,4}}(?:\.\d{{2,8}}){{2,5}}){END}"
)
def _grouped_digits(found: Match) -> str | None:
    is_a_year_and_a_count = re.fullmatch(r"(?:19|20)\d\d \d+", found[0])
    return None if is_a_year_and_a_count else _digit_groups(found[0])


def is_named(found: Match) -> bool:
    """Whether the words before a number make it a code or a label."""
    return bool(_NAMES_A_CODE.search(before(found)) or _NAMES_A_LABEL.search(before(found)))


@rule(rf"{START}\d{{3,15}}(?:[- ]\d{{3,8}}){{0,3}}{END}")
def _named_number(found: Match) -> str | None:
    """The words before it tell a code from a count."""
    if _NAMES_A_LABEL.search(before(found)) and found[0].isdecimal():
        return label(found[0])
    if counts_something(found) and not before(found).endswith("#"):
        return None
    is_code = _NAMES_A_CODE.search(before(found)) or before(found).endswith("#")
    return _digit_groups(found[0]) if is_code else None


@rule(r"(?<![\w*])([*#])(\d{2,3})\b")
def _keys(found: Match) -> str | None:
    is_dialled = re.search(r"\b(?:dial|press|dialing|dialling) $", before(found), re.I)
    return f"{'star' if found[1] == '*' else 'pound'} {digits(found[2])}" if is_dialled else None


EARLY_RULES = (_BRACKETED_CODE, _HASHTAG, _email, _web_address, _phone, _keys)
RULES = (_grouped_digits, _letters_and_digits, _named_number)
