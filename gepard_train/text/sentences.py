"""Cutting a text of any length into utterances, whether it comes whole or word by word.

Sizes are in UTF-8 bytes, which follow speaking time across scripts better than characters do.
"""

import re

# About 20 s of speech, the 95th percentile of the published training clips.
LONGEST = 300
# The model fails most on very short prompts, so a shorter sentence stays with its neighbour.
SHORTEST = 20

_CLOSERS = r"""["'”’»)\]」』）*]*"""
_STOPS = rf"[.!?…؟।]+{_CLOSERS}"
_WIDE_STOPS = rf"[。！？]++{_CLOSERS}+"
_SENTENCE_END = re.compile(rf"{_STOPS}(?= (\S))|{_WIDE_STOPS}(?= ?(\S))")
_ENDS_LIKE_A_SENTENCE = re.compile(rf"(?:{_STOPS}|{_WIDE_STOPS})$")
# Before a full stop: a title or the like, an initial, or the number of a list's item.
_NOT_AN_END = re.compile(
    r"(?:\b(?:Mrs?|Ms|Drs?|Dra|Prof|Sra?|Srta|Jr|St|Mt|Ave|Gen|Capt|Lt|Sgt|Rev|Dhr|Mevr|Fig|[Vv]ol|[Nn]r|vs|cf|approx"
    r"|Jan|Feb|Aug|Sept?|Oct|Nov|Dec|e\.g|i\.e|[A-Z])|(?:^|[.:] )\d{1,2})$"
)
_WEAKER_BREAKS = [re.compile(pattern) for pattern in (rf"{_STOPS} ", r"[;:] |[；：—]| [–-] ", r"[,،] |[，、]", " ")]
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n\s*")


def _size(text: str) -> int:
    return len(text.encode())


def _is_abbreviation(text: str, stop: re.Match[str]) -> bool:
    return stop[0] == "." and bool(_NOT_AN_END.search(text[: stop.start()]))


def _first_cut(text: str) -> int | None:
    """Where the first utterance ends, if that is certain whatever may follow."""
    room = len(text.encode()[:LONGEST].decode(errors="ignore"))
    for stop in _SENTENCE_END.finditer(text):
        following = stop[1] or stop[2]
        goes_on = bool(stop[1]) and following.islower()
        goes_on |= following.isdigit() and text.endswith("No.", 0, stop.end())
        fits = stop.end() <= room and _size(text[: stop.end()]) >= SHORTEST
        if fits and not goes_on and not _is_abbreviation(text, stop):
            return stop.end()
    if len(text) <= room + 2:
        return None
    for pattern in _WEAKER_BREAKS:
        if ends := [found.end() for found in pattern.finditer(text, room // 3, room)]:
            return ends[-1]
    return room


class SentenceBuffer:
    """Holds text until it makes an utterance. Line breaks are spaces, and a blank line always ends one."""

    def __init__(self) -> None:
        self._held = ""

    def __len__(self) -> int:
        return len(self._held)

    @property
    def seems_complete(self) -> bool:
        """Only what follows can tell "3." from "3.5", so this is a reason to wait less, not to cut."""
        text = " ".join(self._held.split())
        stop = _ENDS_LIKE_A_SENTENCE.search(text)
        return stop is not None and not _is_abbreviation(text, stop)

    def push(self, text: str, is_last: bool = False) -> list[str]:
        """The utterances that are complete now. With `is_last`, all that remain."""
        *closed, open_ = _BLANK_LINE.split(self._held + text)
        utterances = [one for paragraph in closed for one in self._cut(paragraph, True)]
        return [one for one in utterances + self._cut(open_, is_last) if any(map(str.isalnum, one))]

    def whole_words(self) -> list[str]:
        """Gives up waiting for the sentence's end, but keeps a last word that may be half there."""
        words, space, rest = self._held.rpartition(" ")
        if not space:
            return self.push("", True)
        self._held = ""
        return self.push(words, True) + self.push(rest)

    def _cut(self, paragraph: str, is_closed: bool) -> list[str]:
        text, start, utterances = " ".join(paragraph.split()), 0, []
        while cut := _first_cut(text[start : start + LONGEST + 3]):
            end = start + cut + text.startswith(" ", start + cut)
            utterances.append(text[start:end])
            start = end
        rest, trailing = text[start:], paragraph[len(paragraph.rstrip()) :]
        self._held = "" if is_closed else rest + ("\n" if "\n" in trailing else " " * bool(trailing))
        if is_closed and utterances and _size(rest) < SHORTEST:
            utterances[-1] += rest
        elif is_closed:
            utterances.append(rest)
        return [one.strip() for one in utterances]


def split_text(text: str) -> list[str]:
    """A text without letters or digits stays whole: the model may still have a sound for it."""
    return SentenceBuffer().push(text, is_last=True) or [" ".join(text.split())[:LONGEST]]
