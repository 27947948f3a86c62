"""Text with times: subtitles, editors' and aligners' labels, and recognisers' stamps."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from statistics import median
from typing import Any

from gepard_train.corpus.readers.clip import clean
from gepard_train.corpus.readers.records import seconds_in
from gepard_train.errors import GepardError, first_line

_SUBTITLES = {".srt": "srt", ".vtt": "vtt", ".ass": "ass", ".ssa": "ssa", ".ttml": "ttml"}
# In order of preference: people correct subtitles and labels, and seldom a recogniser's own dump.
ENDINGS = (*_SUBTITLES, ".textgrid", ".lrc", ".ctm", ".json", ".tsv")

_CLOCK = r"\d{1,3}(?::\d\d){1,2}(?:[.,]\d{1,6})?"
_STAMP = rf"(?:{_CLOCK}|\d{{1,6}}\.\d{{1,9}})s?"
# Each needs a bracket, an arrow or a tab, so that a sentence which begins "10:30 - 11:00" stays a sentence.
_STAMPED_LINES = [
    re.compile(pattern)
    for pattern in (
        rf"[\[(] ?(?P<start>{_STAMP}) ?(?:-->|->|-|\u2013) ?(?P<end>{_STAMP}) ?[\])]:?(?P<text>.*)",
        rf"(?P<start>{_STAMP}) ?--?> ?(?P<end>{_STAMP}):?(?P<text>\s.*)",
        # Audacity's labels, and .lab files in seconds.
        r"(?P<start>\d+(?:[.,]\d+)?)(?:\t|(?<=\.\d{3}) |(?<=\.\d{6}) )(?P<end>\d+[.,]\d+)(?P<text>\s.*|)",
        rf"\[(?P<start>{_CLOCK})\](?P<end>)(?P<text>.*)",
    )
]
# LRC's tags, Audacity's line of frequencies, and comments.
_NOT_A_CUE = re.compile(r"\[[a-z]+:.*\]|\\\t.*|;;.*")
_SILENCE = {"", "sil", "sp", "spn", "pau", "<eps>", "<sil>"}
# Single words are joined into clips, which end at such a pause or, failing that, at this length.
_PAUSE_SECONDS, _LONGEST_SECONDS = 0.3, 20.0
_MARGIN_SECONDS = 0.1


@dataclass(frozen=True)
class Cue:
    start: float
    end: float | None  # None runs to the end of the recording.
    text: str
    speaker: str | None = None
    line: int | None = None


def _subtitles(lines: list[str], kind: str) -> Iterator[Cue]:
    import pysubs2

    # pysubs2 drops WebVTT's <v Name> with the other tags, unless it is told to keep them.
    events = pysubs2.SSAFile.from_string("\n".join(lines), kind, keep_unknown_html_tags=True)
    shown: list[str] = []
    for event in events.get_text_events():
        voice = re.search(r"<v[\w.]* ([^<>]+)>", event.text)
        rows = [row for row in map(clean, re.sub(r"<[^<>]*>", "", event.plaintext).split("\n")) if row]
        # Automatic captions scroll: a cue begins with the last line of the one before, which stays for an instant too.
        has_scrolled = rows[:1] == shown[-1:] and (len(rows) > 1 or event.duration < 50)
        shown = rows
        text = " ".join(rows[has_scrolled:])
        yield Cue(event.start / 1_000, event.end / 1_000, text, voice[1] if voice else event.name or None)


def _text_grid(lines: list[str]) -> Iterator[Cue]:
    from praatio.utilities.textgrid_io import parseTextgridStr

    tiers = [
        tier
        for tier in parseTextgridStr("\n".join(lines), includeEmptyIntervals=True)["tiers"]
        if tier["class"] == "IntervalTier"
    ]
    tiers = [tier for tier in tiers if not re.search("phon|syll|^mau$|^kan", tier["name"], re.IGNORECASE)]
    # The Montreal Forced Aligner names a speaker's tier "NAME - words". Otherwise the longest labels are the text.
    named = [tier for tier in tiers if tier["name"].endswith(" - words")]
    tiers.sort(key=lambda tier: -max((len(entry[2]) for entry in tier["entries"]), default=0))
    for tier in named or tiers[:1]:
        for start, end, label in tier["entries"]:
            yield Cue(float(start), float(end), label, tier["name"].removesuffix(" - words") if named else None)


def segments_in(record: Any) -> list[Any]:
    """Of the JSON that Whisper, WhisperX or transformers' pipeline writes."""
    found = (record.get("segments") or record.get("chunks")) if isinstance(record, dict) else None
    return found if isinstance(found, list) else []


def _recognised(lines: list[str]) -> Iterator[Cue]:
    for segment in segments_in(json.loads("\n".join(lines))):
        start, end = segment.get("timestamp") or (segment["start"], segment["end"])
        speaker = segment.get("speaker")
        yield Cue(seconds_in(start), end and seconds_in(end), str(segment["text"]), speaker and str(speaker))


def _columns(lines: list[str], ending: str) -> Iterator[Cue]:
    """Whisper's TSV, in milliseconds under a header; or a CTM, with a word's start and duration in seconds."""
    for number, line in enumerate(lines, 1):
        if ending == ".tsv" and number > 1 and line.strip():
            start, end, text = line.split("\t", 2)
            yield Cue(int(start) / 1_000, int(end) / 1_000, text, line=number)
        elif ending == ".ctm" and line.strip() and not _NOT_A_CUE.match(line):
            start, length, text = line.split()[2:5]
            yield Cue(float(start), float(start) + float(length), text, line=number)


def _stamped(lines: list[str]) -> list[Cue]:
    """Empty unless the first line has a stamp. A later line without one continues the text before it."""
    cues: list[Cue] = []
    for number, line in enumerate(lines, 1):
        line = "\t".join(map(clean, line.split("\t"))).strip()  # Audacity's tabs have to stay.
        if found := next(filter(None, (pattern.fullmatch(line) for pattern in _STAMPED_LINES)), None):
            end = seconds_in(found["end"]) if found["end"] else None
            cues.append(Cue(seconds_in(found["start"]), end, found["text"], line=number))
        elif line and not _NOT_A_CUE.fullmatch(line):
            if not cues:
                return []
            cues[-1] = replace(cues[-1], text=f"{cues[-1].text} {line}"[:10_000])
    starts = [cue.start for cue in cues[1:]]
    return [replace(cue, end=start) if cue.end is None else cue for cue, start in zip_longest(cues, starts)]


def joined(words: list[Cue]) -> list[Cue]:
    """An aligner's words, as utterances. Their edges are tight, so each gets a margin where there is room."""
    utterances: list[Cue] = []
    for word in words:
        last = utterances[-1] if utterances else None
        gap = word.start - (last.end or 0) if last else word.start * 2
        if (
            last
            and gap < _PAUSE_SECONDS
            and last.speaker == word.speaker
            and word.start - last.start < _LONGEST_SECONDS
        ):
            utterances[-1] = replace(last, end=word.end, text=f"{last.text} {word.text}")
            continue
        margin = min(_MARGIN_SECONDS, max(gap, 0) / 2)
        if last and last.end:
            utterances[-1] = replace(last, end=last.end + margin)
        utterances.append(replace(word, start=word.start - margin))
    if utterances and utterances[-1].end:
        utterances[-1] = replace(utterances[-1], end=utterances[-1].end + _MARGIN_SECONDS)
    return utterances


def _parsed(lines: list[str], ending: str) -> list[Cue]:
    if ending in _SUBTITLES:
        return list(_subtitles(lines, _SUBTITLES[ending]))
    if ending in (".tsv", ".ctm"):
        return list(_columns(lines, ending))
    if ending in (".textgrid", ".json"):
        return list(_text_grid(lines) if ending == ".textgrid" else _recognised(lines))
    is_subtitles = any(re.fullmatch(rf"{_CLOCK} --> {_CLOCK}", line.strip()) for line in lines[:5])
    if is_subtitles:
        return list(_subtitles(lines, "vtt" if lines[0].startswith("WEBVTT") else "srt"))
    return _stamped(lines)


def read_cues(lines: list[str], path: Path) -> list[Cue] | None:
    """In the order of their starts. None for a transcript that has no times."""
    try:
        found = _parsed(lines, path.suffix.lower())
    except Exception as error:  # Each library raises its own types, and plain ones, on a damaged file.
        raise GepardError(f"its times cannot be read ({first_line(error)}); export it again") from error
    if not found:
        return None
    cues = [replace(cue, text=text) for cue in found if (text := clean(cue.text)) not in _SILENCE]
    cues.sort(key=lambda cue: cue.start)
    # A script of one-word prompts has pauses between them, so joining leaves it as it is.
    is_by_word = len(cues) > 1 and median(len(cue.text.split()) for cue in cues) == 1
    is_brief = is_by_word and median((cue.end or cue.start) - cue.start for cue in cues) < 0.8
    return joined(cues) if is_brief else cues
