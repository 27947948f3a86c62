"""Tags, Markdown and emoji: what a text holds besides its words."""

import html
import re
from typing import Any

import emoji

from gepard_train.errors import require
from gepard_train.text.english.codes import SIGNS
from gepard_train.text.numbers import digits, has_numbers

LONGEST_PAUSE = 10.0
_BREAK = re.compile(r"<break\b([^<>]{0,80})>(?:\s?</break>)?", re.I)
_TIME = re.compile(r"""time ?= ?["'“”]?(\d{1,6}(?:\.\d{0,9})?|\.\d{1,9}) ?(ms|s)\b""", re.I)
_STRENGTH = re.compile(r"""strength ?= ?["'“”]?([a-z-]+)""", re.I)
_STRENGTHS = {"none": 0.0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.75, "x-strong": 1.0}
_SPELL = re.compile(r"<spell>([^<>]{0,250})</spell>", re.I)
_STRAY_SPELL = re.compile(r"</?spell>", re.I)

# Anything else in angle brackets may be a code or a sound that the model was taught, such as <laugh>.
_ELEMENTS = (
    "a b i u p s em strong br hr div span code pre ul ol li h1 h2 h3 h4 h5 h6 sub sup small mark blockquote table tr "
    "td th speak emphasis prosody voice say-as phoneme lang"
)
_TAG = re.compile(
    rf"<(?:{'|'.join(_ELEMENTS.split())})>|</[A-Za-z][\w:-]{{0,30}}>"
    r"""|<[A-Za-z][\w:-]{0,30}(?:\s{1,3}[\w:-]{1,30}=(?:["'“][^<>]{0,200}|[^<>\s]{1,200})\s?/?| ?/)>"""
)
# Before a number, > is "more than" and no quotation.
_LINE_MARK = re.compile(r"(?:#{1,6}|[-*+•]|>{1,3}(?! +[-−$£€.]{0,2}\d)) +(?:\[[ xX]\] )?|(?=\d{1,3}[.)] )")
_ONLY_MARKS = re.compile(r"```[\w+-]{0,20}|[-*_=|: ]{3,}")
_INLINE = (
    (re.compile(r"!?\[([^\[\]]{0,200})\]\([^()\s]{0,500}\)"), r"\1"),
    (re.compile(r"<((?:https?://|[\w.+-]{1,64}@)[^<>\s]{1,200})>"), r"\1"),
    (re.compile(r"(?<=\d)(?:\*\*|\^)(?=-?\d)|(?<=[\w)]) \*\* (?=[\w(-])"), " ^ "),
    (re.compile(r"(?<=\d)[*·](?=\d)|(?<=\d) [*·] (?=[\w(-])|(?<=[\w)]) \* (?=\d)"), " × "),
    (re.compile(" ?[•·] "), ", "),
    (re.compile(r"\\([*_#`\[\]$.])"), r"\1"),
    (re.compile(r"\*{2,}|~~|`+|(?<!\w)_{1,3}(?=[^\W_])|(?<=[^\s_])_{1,3}(?!\w)"), ""),
    (re.compile(r"(?<![\w*])\*(?=\S)([^*\n]{1,200})(?<=\S)\*(?!\w)"), r"\1"),
)
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|nbsp|#\d{2,5});")
_KEYCAP = re.compile("\ufe0f?\u20e3")
# Emoji joined by U+200D take the library quadratic time, and each of them is an emoji by itself too.
_JOINER = re.compile("(?<=[\u2600-\u27ff\ufe0f\U0001f000-\U0001faff])\u200d")
_STANDS_FOR_A_WORD = re.compile(r"\b(?:the|an?|I|we|tap|press|click|with|your) $", re.I)
_OPERATORS = str.maketrans("➕➖✖✕➗", "+−××÷")
_SOUND = re.compile(r"<(?!spell>|break>)[a-z][a-z_-]{1,27}>|\[[a-z][a-z_ -]{1,27}\](?!\()")
_SYMBOLS = re.compile("[\u2500-\u27bf\ufe0f]")


def sound_tags(text: str) -> list[str]:
    """Such as <laugh> and [sigh]: what a transcript marks that is no word."""
    return [tag for tag in _SOUND.findall(text) if not _TAG.fullmatch(tag)]


def _pause(attributes: str) -> float | None:
    """None if its length cannot be read."""
    if time := _TIME.search(attributes):
        return float(time[1]) / (1_000 if time[2].lower() == "ms" else 1)
    if strength := _STRENGTH.search(attributes):
        return _STRENGTHS.get(strength[1].lower())
    return None if attributes.strip(" /") else _STRENGTHS["medium"]


def check_breaks(text: str) -> float:
    """Returns the seconds of all its pauses."""
    total = 0.0
    for found in _BREAK.finditer(text):
        seconds = _pause(found[1])
        require(
            seconds is not None and seconds <= LONGEST_PAUSE,
            f'{found[0]} is not a pause of up to {LONGEST_PAUSE:g} s. Write it like <break time="500ms"/>.',
        )
        total += seconds or 0
    return total


def split_at_breaks(text: str) -> list[str | float]:
    """Texts, and between them the seconds of each pause. A tag that `check_breaks` never saw whole is put right."""
    parts: list[str | float] = []
    for place, part in enumerate(_BREAK.split(text)):
        seconds = _pause(part) if place % 2 else None
        parts.append(min(_STRENGTHS["medium"] if seconds is None else seconds, LONGEST_PAUSE) if place % 2 else part)
    return parts


def spell_out(text: str, language: str) -> str:
    """<spell>AB-12</spell> becomes "A B, one two"."""

    def sign(character: str) -> str:
        if character.isdecimal() and has_numbers(language):
            return digits(character, language)
        return SIGNS.get(character, character) if language == "en" and not character.isalpha() else character.upper()

    def spelt(found: re.Match[str]) -> str:
        groups = (" ".join(map(sign, group)) for group in re.findall(r"[^\s,()-]+", found[1]))
        start, end = found.span()
        return " " * text[start - 1 : start].isalnum() + ", ".join(groups) + " " * text[end : end + 1].isalnum()

    return _STRAY_SPELL.sub("", _SPELL.sub(spelt, text))


def _plain_line(line: str) -> str:
    """A heading, an item or a table's row ends in a mark, so that the voice pauses after it."""
    bare = line.strip()
    if _ONLY_MARKS.fullmatch(bare):
        return ""
    if bare.startswith("|") and bare.endswith("|"):
        return ", ".join(filter(None, map(str.strip, bare.split("|")))) + "."
    if mark := _LINE_MARK.match(bare):
        rest = bare[mark.end() :]
        return rest + "." * rest.rstrip("*_`)")[-1:].isalnum()
    return line


def _without_emoji(text: str, language: str) -> str:
    """One that stands for a word is named, as in "tap the ⚙ icon". One that only decorates is not said."""
    text = _JOINER.sub("", _KEYCAP.sub(" ", text.translate(_OPERATORS)))
    names = language if language in emoji.LANGUAGES else "en"
    is_all = not any(map(str.isalnum, text))

    def said(sign: str, found: dict[str, Any]) -> str:
        start = found["match_start"]
        if not is_all and not _STANDS_FOR_A_WORD.search(text[max(start - 8, 0) : start]):
            return " " * text[found["match_end"] : found["match_end"] + 1].isalnum()
        if sign[0] in "❤♥" and text[max(start - 3, 0) : start].lower().endswith(("i ", "we ")):
            return "love"
        return f" {emoji.demojize(sign, ('', ''), names).replace('_', ' ')} "

    return _SYMBOLS.sub("", emoji.replace_emoji(text, said))


def without_markup(text: str, language: str) -> str:
    text = text if text.isascii() else _without_emoji(text, language)
    text = "\n".join(map(_plain_line, text.split("\n")))
    for pattern, replacement in _INLINE:
        text = pattern.sub(replacement, text)
    return _ENTITY.sub(lambda found: html.unescape(found[0]), _TAG.sub(" ", text))
