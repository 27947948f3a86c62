"""Cutting a text of any length into utterances, whether it comes whole or word by word.

Sizes are in UTF-8 bytes, which follow speaking time across scripts better than characters do.
"""

import re

import regex

# About 20 s of speech, the 95th percentile of the published training clips. A checkpoint may record less.
LONGEST = 300
# The model fails most on very short prompts, so a shorter sentence stays with its neighbour.
SHORTEST = 20

_CLOSERS = r"""["'”’»)\]」』）*]*"""
# Unicode knows the full stop of every script. Those of Chinese and Japanese have no space after them.
_STOPS = rf"[\p{{Sentence_Terminal}}…]+{_CLOSERS}"
_WIDE_STOPS = rf"[。｡！？]++{_CLOSERS}+"
_SENTENCE_END = regex.compile(rf"{_STOPS}(?=\s(\S))|{_WIDE_STOPS}(?=\s?(\S))")
_ENDS_LIKE_A_SENTENCE = regex.compile(rf"(?:{_STOPS}|{_WIDE_STOPS})$")
# Before a full stop: a title or the like, an initial, the number of a list's item, or a German ordinal.
_NOT_AN_END = re.compile(
    r"(?:\b(?:Mrs?|Ms|Drs?|Dra|Prof|Sra?|Srta|Jr|St|Mt|Ave|Gen|Capt|Lt|Sgt|Rev|Dhr|Mevr|Fig|[Vv]ol|[Nn]r|vs|cf|approx"
    r"|Gov|Sen|Rep|Col|Hon|Ft|Pres|Jan|Feb|Aug|Sept?|Oct|Nov|Dec|e\.g|i\.e|ca?|[A-Z])"
    r"|(?:^|[.:] |\n|\b(?:[AaIi]m|[Vv]om|[Zz]u[mr]|[Dd](?:e[mnrs]|as|ie)) )\d{1,2})$"
)
_WEEKDAY = re.compile(r"\b(?:Mon|Tues?|Wed|Thu(?:rs?)?|Fri|Sat|Sun)\.$")
_BEFORE_A_NUMBER = re.compile(r"\b(?:No|Apt|Ste|Rm|Rte|Hwy|[Ee]xt|[Rr]ef|[Tt]el|Mar|Apr|Ju[nl]|pp?)\.$")
# The last two are a comma and a space that are not beside a digit: "March 3, 2027" and "$5 million" stay whole.
_WEAKER_BREAKS = [
    regex.compile(pattern)
    for pattern in (
        rf"{_STOPS} (?!\d)|\n",
        r"[;:؛] |[；：—]| [–-] (?!\d)",
        r"\p{Terminal_Punctuation} (?!\d)|[，、]",
        r"(?<![\d),]) (?![\d(])",
        " ",
    )
]
_OPEN_TAG = r"<spell>[^<>]{0,250}(?:</?[a-z]{0,5})?$|</?[a-z][^<>]{0,100}$"
_WHOLE_TAG = re.compile(r"<spell>[^<>]{0,250}</spell>|(?!<spell>)</?[a-z][^<>]{0,100}>", re.I)
_TAGS = re.compile(rf"{_WHOLE_TAG.pattern}|{_OPEN_TAG}|<$", re.I)
_LONGEST_TAG = len("<spell></spell>") + 250
_UNFINISHED = re.compile(rf"{_OPEN_TAG}|<$|(?<!\S)[-−]$|\d\.$|(?:\d[,:/)-]?|[$£€]) ?$", re.I)
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n\s*")


def _size(text: str) -> int:
    return len(text.encode())


def _is_abbreviation(text: str, stop: regex.Match[str]) -> bool:
    return stop[0] == "." and bool(_NOT_AN_END.search(text[: stop.start()]))


def _without_breaks_in_tags(text: str) -> str:
    """A copy of the same size to look for cuts in."""
    return _TAGS.sub(lambda tag: "_" * len(tag[0]), text)


def _beside_a_tag(text: str, room: int, is_closed: bool) -> int | None:
    """The cut of last resort. It moves to the start of a tag that it falls in, or else to its end."""
    tag = next((tag for tag in _TAGS.finditer(text[: room + 3]) if tag.start() < room < tag.end()), None)
    if tag is None or tag.start():
        return tag.start() if tag else room
    if whole := _WHOLE_TAG.match(text):
        return whole.end()
    return room if is_closed or len(text) >= _LONGEST_TAG else None


def _first_cut(written: str, longest: int, is_closed: bool) -> int | None:
    """Where the first utterance ends, if that is certain whatever may follow."""
    room = len(written.encode()[:longest].decode(errors="ignore"))
    text = _without_breaks_in_tags(written[: room + 3])
    for stop in _SENTENCE_END.finditer(text):
        following = stop[1] or stop[2]
        goes_on = bool(stop[1]) and following.islower()
        goes_on |= following.isdigit() and bool(_BEFORE_A_NUMBER.search(text[: stop.end()]))
        goes_on |= following in "–-" and bool(_WEEKDAY.search(text[: stop.end()]))
        fits = stop.end() <= room and _size(written[: stop.end()]) >= SHORTEST
        if fits and not goes_on and not _is_abbreviation(text, stop):
            return stop.end()
    if len(text) <= room + 2:
        return None
    for pattern in _WEAKER_BREAKS:
        if ends := [found.end() for found in pattern.finditer(text, room // 3, room)]:
            return ends[-1]
    return _beside_a_tag(written, room, is_closed)


def _with_words(utterances: list[str]) -> list[str]:
    return [one for one in utterances if any(map(str.isalnum, one))]


class SentenceBuffer:
    """Holds text until it makes an utterance. A blank line always ends one.

    Other line breaks become spaces, unless it `keeps_lines`, by which Markdown's lists and headings are known.
    """

    def __init__(self, keeps_lines: bool = False, longest: int = LONGEST) -> None:
        self._held, self._longest = "", longest
        # Whether a whole utterance is held, until it is known that no short last sentence needs to join it.
        self.holds_an_utterance = False
        self._line_break = "\n" if keeps_lines else " "

    def __len__(self) -> int:
        return len(self._held)

    @property
    def seems_complete(self) -> bool:
        """Only what follows can tell, so this is a reason to wait less, not to cut."""
        text = " ".join(self._held.split())
        stop = _ENDS_LIKE_A_SENTENCE.search(text)
        return stop is not None and not _is_abbreviation(text, stop)

    @property
    def ends_in_a_point(self) -> bool:
        """After a digit, so that it may be a full stop or a decimal point."""
        return self._held[-2:-1].isdecimal() and self._held.endswith(".")

    def is_unfinished(self, more: str = "") -> bool:
        """Whether the text, with `more` after it, breaks off in what may be the middle of a number or a tag."""
        return bool(_UNFINISHED.search((self._held + more)[-LONGEST:]))

    def push(self, text: str, is_last: bool = False) -> list[str]:
        """The utterances that are complete now. With `is_last`, all that remain."""
        *closed, open_ = _BLANK_LINE.split(self._held + text)
        utterances = [one for paragraph in closed for one in self._cut(paragraph, True)]
        return _with_words(utterances + self._cut(open_, is_last))

    def whole_utterances(self) -> list[str]:
        """Gives up waiting to see whether the next sentence is short."""
        return _with_words(self._cut(self._held, is_closed=False, waits=False))

    def whole_words(self) -> list[str]:
        """Gives up waiting for the sentence's end, but keeps a last word that may be half there."""
        held = self._held
        gaps = list(re.finditer(r"(?<![\d),])[ \n](?![\d(])|(?<=\D,) (?![\d(])", _without_breaks_in_tags(held)))
        if not gaps:
            return [] if re.search(r"\d|<", held) else self.push("", True)
        self._held = ""
        return self.push(held[: gaps[-1].start()], True) + self.push(held[gaps[-1].end() :])

    def _cut(self, paragraph: str, is_closed: bool, waits: bool = True) -> list[str]:
        text = self._line_break.join(filter(None, (" ".join(line.split()) for line in paragraph.split("\n"))))
        start, utterances = 0, []
        while cut := _first_cut(text[start : start + self._longest + _LONGEST_TAG], self._longest, is_closed):
            end = start + cut + text.startswith((" ", "\n"), start + cut)
            utterances.append(text[start:end])
            start = end
        rest, trailing = text[start:], paragraph[len(paragraph.rstrip()) :]
        joins_the_last = waits and bool(utterances) and _size(rest) < SHORTEST
        if joins_the_last:
            rest = utterances.pop() + rest
        self.holds_an_utterance = joins_the_last and not is_closed
        self._held = "" if is_closed else rest + ("\n" if "\n" in trailing else " " * bool(trailing))
        if is_closed:
            utterances.append(rest)
        return [one.strip() for one in utterances]


def split_text(text: str, keeps_lines: bool = False, longest: int = LONGEST) -> list[str]:
    """A text without letters or digits stays whole: the model may still have a sound for it."""
    return SentenceBuffer(keeps_lines, longest).push(text, is_last=True) or [" ".join(text.split())[:longest]]
