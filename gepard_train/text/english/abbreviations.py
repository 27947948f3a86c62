"""Abbreviations and signs. Initials such as FAQ stay, since the model reads them as they are."""

import re

from gepard_train.text.english.rules import Match, after, any_of, before, replacing, rule, stop, table

# These stand before a name, so their full stop never ends a sentence.
_TITLES = table(
    "Mr=Mister; Mrs=Missus; Ms=Miz; Prof=Professor; Rev=Reverend; Capt=Captain; Lt=Lieutenant; Sgt=Sergeant; "
    "Gen=General; Col=Colonel; Gov=Governor; Sen=Senator; Rep=Representative; Hon=Honorable; Mt=Mount; Ft=Fort; "
    "Drs=Doctors; Fr=Father; Pres=President"
)
_LINKS = table("e.g=for example; i.e=that is; vs=versus; cf=compare; a.k.a=also known as; attn=attention")
# None of these is a word, so they need no full stop.
_ALWAYS = table(
    "etc=et cetera; approx=approximately; dept=department; appt=appointment; appts=appointments; acct=account; "
    "amt=amount; qty=quantity; avg=average; misc=miscellaneous; govt=government; intl|int'l=international; "
    "mgr=manager; asst=assistant; pkg=package; pmt=payment; msg=message; pls=please; hrs=hours; mins=minutes; "
    "yrs=years; lbs=pounds; incl=including; excl=excluding; jr=junior; sr=senior; ltd=limited; inc=incorporated; "
    "corp=corporation; bros=brothers; assn=association; bldg=building; blvd=boulevard; rx=prescription"
)
# These are words, or something else, without their full stop.
_WITH_A_STOP = table(
    "est=estimated; ext=extension; tel=telephone; ref=reference; max=maximum; min=minimum; vol=volume; fig=figure; "
    "exp=expiration; bal=balance; conf=confirmation; univ=university; ea=each; mo=month; yr=year; hr=hour; pp=pages"
)
_SLASHED = table("w/o=without; w/=with; n/a=not applicable; c/o=care of; b/c=because; a/c=A C; and/or=and or")
_SIGNS = table("&=and; +=plus; @=at; %=percent; ×=times; ÷=divided by; ±=plus or minus; §=section; °=degrees; →=to")
_SIGNS |= {"=": "equals", "≈": "about", "≤": "at most", "≥": "at least", "$": "dollars", "£": "pounds", "€": "euros"}
_SIGNS |= {"<": "less than", ">": "more than", "~": "about", "−": "minus", "^": "to the power of"}
_SIGNS |= {"<=": "at most", ">=": "at least", "!=": "is not equal to", "≠": "is not equal to", "==": "equals"}


def _cased(written: str, said: str) -> str:
    return said.capitalize() if written[0].isupper() else said


@rule(rf"\b({any_of(_TITLES)})(?:\.|(?<=Mr)|(?<=Mrs)|(?<=Ms)|(?<=Prof)|(?<=Mt))(?= (?:[A-Z]|and M|& M))")
def _title(found: Match) -> str:
    return _TITLES[found[1]]


@rule(rf"(?<![\w.])({any_of(_LINKS)})\b\.?", re.I | re.ASCII)
def _link(found: Match) -> str | None:
    return None if found[1].isupper() and "." not in found[0] else _cased(found[1], _LINKS[found[1].lower()])


@rule(rf"(?<![\w'’-])(?:((?i:{any_of(_ALWAYS)}))\b\.?|((?i:{any_of(_WITH_A_STOP)}))\.(?=,| [a-z#(]))", re.ASCII)
def _short_form(found: Match) -> str | None:
    written = found[1] or found[2]
    if written.isupper():
        return None
    return _cased(written, (_ALWAYS | _WITH_A_STOP)[written.lower()]) + stop(found)


@rule(r"(?<=[a-z&] )Co\.")
def _company(found: Match) -> str:
    return "Company" + stop(found)


@rule(rf"(?<![\w/])({any_of(_SLASHED)})(?![\w/])", re.I | re.ASCII)
def _slashed(found: Match) -> str:
    return _SLASHED[found[1].lower()]


@rule(r"(?<![\w.])(?:[A-Z]\.){2,5}|\bPh\.D\.?")
def _dotted_initials(found: Match) -> str:
    return " ".join(found[0].replace(".", "").upper()) + ("" if re.match(r" \w", after(found)) else stop(found))


@rule(r"[#*]")
def _key_or_number(found: Match) -> str:
    """A star that is no key is left over from Markdown."""
    is_key = re.search(r"\b(?:press|pressing|dial|by|hit|then) (?:the )?$", before(found), re.I)
    if is_key or (before(found).endswith(" ") and after(found).startswith((" key", " to ", " when ", " for "))):
        return "pound" if found[0] == "#" else "star"
    if found[0] == "*":
        return "*" if before(found).endswith(" ") and after(found).startswith(" ") else " " * after(found)[:1].isalnum()
    if re.search(r"\b[A-G]$", before(found)):
        return " sharp" + " " * after(found)[:1].isalnum()
    return " " * before(found)[-1:].isalnum() + ("" if before(found).endswith("number ") else "number ")


@rule(rf" ?<[A-Za-z][\w-]{{0,30}}>| ?({any_of(_SIGNS)}) ?")
def _sign(found: Match) -> str | None:
    if not found[1]:  # A tag such as <laugh>, which a model may have been taught.
        return None
    is_between_names = re.search(r"[A-Z][\w-]+(?: [a-z]+)?$", before(found)) and re.match(r"[A-Z][\w-]", after(found))
    if found[1] == ">" and is_between_names:  # A path through menus.
        return ", then "
    return f" {_SIGNS[found[1]]}" + " " * (found[0].endswith(" ") or after(found)[:1].isalnum())


RULES = (
    _title,
    _link,
    _short_form,
    _company,
    _slashed,
    _dotted_initials,
    _key_or_number,
    replacing(r"(?<![<=])[-=]>", "→"),
    _sign,
    replacing(r"\b(yes|he|his|him|on|true)/(?=(?:no|she|her|off|false)\b)", r"\1 or ", re.I),
    replacing(r"(?<=\w) ?/ ?(?=\w)", " slash "),
    replacing(r"(?<=[^\W_])_(?=[^\W_])", " underscore "),
)
