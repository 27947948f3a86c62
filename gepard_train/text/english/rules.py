"""What the rules share.

Time must stay linear in the text's length. So every repetition in a pattern has a bound, and a rule looks at only a
few characters around its match.
"""

import re
from collections.abc import Callable, Iterable

Match = re.Match[str]
Rule = Callable[[str], str]

# Not inside a word or a longer number.
START = r"(?<![\w])(?<!\d[.,:/])"
END = r"(?![\w])(?![.,:/]\d)"
NUMBER = r"(?:(?:\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?:\.\d{1,12})?|(?<![\w.])\.\d{1,12})"
DASH = r" ?[-–—] ?"
_CONTEXT = 40
_NEW_SENTENCE = re.compile(
    r"[\"'”’)]{0,2}(?:[ ]{0,3}(?:\n|$)"
    r"|[ ]{1,3}(?!(?:[A-Z]{2,4}|Eastern|Central|Mountain|Pacific|[A-Z][a-z]{2,5}day)\b)[A-Z])"
)
# Words that follow an amount, and are not a noun that it describes.
_NOT_NOUNS = (
    "a after ago an and apart are as at away back before but by each every for from has have he here i if in is it "
    "last left less long more next now of off on or out over per she so than that the they this to today tomorrow "
    "total under until up was we were when which will with would you"
)
_DETERMINER = re.compile(r"\b(?:an?|the|your|our|my|this|that|each|every|one|another)(?: [a-z-]{2,12})? $", re.I)
_STRONG_DETERMINER = re.compile(r"\b(?:an?|the|your|our|my|each|one) $", re.I)
_ADJECTIVE = re.compile(r"\b(?:flat|small|extra|additional|free|new|monthly|annual|one-time|standard|refundable) $")


def any_of(words: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})"


def table(entries: str) -> dict[str, str]:
    """From "written=spoken; written=spoken". Several spellings may share an entry, with | between them."""
    pairs = (entry.strip().split("=") for entry in entries.split(";"))
    return {spelling: spoken for written, spoken in pairs for spelling in written.split("|")}


def rule(pattern: str, flags: int = 0) -> Callable[[Callable[[Match], str | None]], Rule]:
    """Makes a rule of a function that says a match. If it returns None, the match is left to later rules."""

    def made(say: Callable[[Match], str | None]) -> Rule:
        compiled = re.compile(pattern, flags)
        return lambda text: compiled.sub(lambda found: found[0] if (said := say(found)) is None else said, text)

    return made


def replacing(pattern: str, replacement: str, flags: int = 0) -> Rule:
    return rule(pattern, flags)(lambda found: found.expand(replacement))


def before(found: Match) -> str:
    return found.string[max(found.start() - _CONTEXT, 0) : found.start()]


def after(found: Match) -> str:
    return found.string[found.end() : found.end() + _CONTEXT]


def stop(found: Match) -> str:
    """The full stop of an abbreviation, if it ends the sentence too."""
    return "." if found[0].endswith(".") and _NEW_SENTENCE.match(after(found)) else ""


def describes_a_noun(found: Match) -> bool:
    """As in "a $5 fee", where English says "dollar" and not "dollars"."""
    following, earlier = re.match(r" ([A-Za-z]+)", after(found)), before(found)
    if not following or following[1].lower() in _NOT_NOUNS.split():
        return False
    return bool(_STRONG_DETERMINER.search(earlier) or (_DETERMINER.search(earlier) and _ADJECTIVE.search(earlier)))


def counts_something(found: Match) -> bool:
    """Whether a plural noun follows."""
    return bool(re.match(r" (?:people|(?!(?:was|has|this|its|plus|does|as|is|ends|starts)\b)[a-z]+s)\b", after(found)))
