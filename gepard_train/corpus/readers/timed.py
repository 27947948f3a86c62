"""Text with times: subtitles, editors' and aligners' labels, and recognisers' stamps."""

import html
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise, zip_longest
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import unquote

from gepard_train.corpus.readers import labels
from gepard_train.corpus.readers.clip import Clip, clean, joined_words
from gepard_train.corpus.readers.records import as_segment, channel_in, seconds_in
from gepard_train.corpus.readers.text_files import suffix_of
from gepard_train.errors import GepardError, first_line

_SUBTITLES = (".srt", ".vtt", ".ass", ".ssa", ".ttml")
# Each of their lines names its recording.
LISTS = (".stm", ".ctm")
ONLY_TIMED = (*_SUBTITLES, ".eaf", ".textgrid", ".lrc", *LISTS)
# In order of preference: people correct subtitles and labels, and seldom a recogniser's own dump.
ENDINGS = (*ONLY_TIMED, ".json", ".tsv")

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
# Turns whose times overlap by less are only stamped loosely.
_MOST_OVERLAP_SECONDS = 0.3
# What subtitles show for a sound that is not speech: [Music], (applause), or notes.
_ONLY_A_SOUND = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|[\u266a\u266b].*")
# Only the tags that these formats define, so that `a < b and c > d` and `{name}` stay.
_TAG = re.compile(
    rf"<rt>[^<>]*</rt>|</?(?:[ibusc]|em|strong|ruby|v|lang|font|span)(?:\.[\w.-]+)?>|<{_CLOCK}>|\{{\\[^{{}}]*\}}"
    r"|<(?:v[\w.-]*|lang|font|span) [^<>]*>",
    re.IGNORECASE,
)
_VOICE = re.compile(r"<v[\w.-]* ([^<>]+)>")
# What recognition services call a segment's fields. The first that it has is taken.
_TEXT_KEYS = ("punctuated_word", "text", "transcript", "word", "value")
_TIME_KEYS = (("start", "end"), ("start_time", "end_time"), ("startTime", "endTime"), ("ts", "end_ts"))
_SPEAKER_KEYS = ("speaker", "speaker_id", "speaker_label", "speakerTag")
# An ELAN file has tiers about the speech beside the one with its words.
_OTHER_TIER = re.compile(r"transl|gloss|comment|note|gest|phon|morph|^(ft\w?|ge|mb|ps|ref)(@|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Cue:
    start: float
    end: float | None  # None runs to the end of the recording.
    text: str
    speaker: str | None = None
    line: int | None = None
    channel: int | None = None
    recording: str | None = None


def _raw_subtitles(text: str, ending: str) -> Iterator[Cue]:
    """With their tags and line breaks."""
    if ending == ".srt":
        import srt

        for one in srt.parse(text):
            yield Cue(one.start.total_seconds(), one.end.total_seconds(), one.content)
    elif ending == ".vtt":
        import webvtt

        for one in webvtt.from_string(text.lstrip()).captions:
            yield Cue(seconds_in(one.start), seconds_in(one.end), "\n".join(one.lines))
    else:
        import pysubs2

        for one in pysubs2.SSAFile.from_string(text, ending[1:]).get_text_events():
            # In ASS, whatever stands in braces is hidden.
            shown = one.text.replace("\\N", "\n") if ending == ".ttml" else one.plaintext
            yield Cue(one.start / 1_000, one.end / 1_000, shown, one.name or None)


def _subtitles(lines: list[str], ending: str) -> Iterator[Cue]:
    cues = list(_raw_subtitles("\n".join(lines), ending))
    texts = (re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), _TAG.sub("", cue.text)) for cue in cues)
    shown = [[row for row in map(clean, text.split("\n")) if row] for text in texts]
    # Automatic captions scroll: a cue begins with the last line of the one before, which stays for an instant too.
    repeats = [False, *(bool(rows) and rows[:1] == before[-1:] for before, rows in pairwise(shown))]
    flashes = [(cue.end or 0) - cue.start < 0.05 for cue in cues]
    scrolls = any(map(all, zip(repeats, flashes, strict=False))) or sum(repeats) > max(len(cues) / 2, 1)
    for cue, rows, is_repeat, is_flash in zip(cues, shown, repeats, flashes, strict=False):
        has_scrolled = scrolls and is_repeat and (len(rows) > 1 or is_flash)
        voices = dict.fromkeys(_VOICE.findall(cue.text))
        speaker = labels.SEVERAL if len(voices) > 1 else next(iter(voices), cue.speaker)
        yield replace(cue, text="\n".join(rows[has_scrolled:]), speaker=speaker)


def elan_media(path: Path) -> list[str]:
    """The names of the recordings that it is linked to. Their folders are those of another machine, as a rule."""
    from pympi import Eaf

    try:
        linked = Eaf(str(path), suppress_version_warning=True).get_linked_files()
    except Exception:  # Reading its annotations reports the damage.
        return []
    return [unquote(re.split(r"[\\/]", one.get("MEDIA_URL") or "")[-1]) for one in linked]


def _elan(path: Path) -> Iterator[Cue]:
    """Of each participant, the tier with the longest annotations. Dependent tiers are translations, as a rule."""
    from pympi import Eaf

    document = Eaf(str(path), suppress_version_warning=True)
    tiers: dict[str, list[list[Any]]] = {}
    for name in document.get_tier_names():
        about = document.get_parameters_for_tier(name)
        parent = about.get("PARENT_REF")
        if not _OTHER_TIER.search(name) and (not parent or _OTHER_TIER.search(parent)):
            tiers.setdefault(about.get("PARTICIPANT") or name, []).append(document.get_annotation_data_for_tier(name))
    for person, own in tiers.items():
        for start, end, text, *_ in max(own, key=lambda tier: max((len(one[2]) for one in tier), default=0)):
            yield Cue(start / 1_000, end / 1_000, text, person)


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


def _times_of(segment: Any) -> Any:
    if not isinstance(segment, dict) or segment.keys().isdisjoint(_TEXT_KEYS):
        return None
    stamps = segment.get("timestamps")  # As whisper.cpp has them.
    if isinstance(stamps, dict):
        return stamps.get("from"), stamps.get("to")
    return segment.get("timestamp") or next(((segment[a], segment.get(b)) for a, b in _TIME_KEYS if a in segment), None)


def _timed_lists(record: Any, name: str, outer: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each list of timed texts, by its key. They get the speaker and the channel of what holds them."""
    if isinstance(record, dict):
        outer = outer | {key: record[key] for key in (*_SPEAKER_KEYS, "channel") if key in record}
        for key, value in record.items():
            if key == "alternatives" and isinstance(value, list):
                value = value[:1]
            yield from _timed_lists(value, key, outer)
    elif isinstance(record, list) and any(map(_times_of, record)):
        yield name, [outer | one for one in record if isinstance(one, dict)]
    elif isinstance(record, list):
        for place, one in enumerate(record):
            is_channel = name == "channels" and len(record) > 1
            yield from _timed_lists(one, name, outer | ({"channel": place} if is_channel else {}))


def segments_in(record: Any) -> list[Any]:
    """Of the JSON that Whisper or a recognition service writes: its turns or sentences, or else its words."""
    lists: dict[str, list[Any]] = {}
    for name, segments in _timed_lists(record, "", {}):
        lists.setdefault(name, []).extend(segments)
    usual = (lists[name] for name in ("segments", "chunks", "words", "utterances") if name in lists)
    return next(usual, next(iter(lists.values()), []))


def _recognised(lines: list[str]) -> list[Cue]:
    cues: list[Cue] = []
    for segment in segments_in(json.loads("\n".join(lines))):
        text = next((str(segment[key]) for key in _TEXT_KEYS if segment.get(key) is not None), "")
        speaker = next((str(segment[key]) for key in _SPEAKER_KEYS if segment.get(key) is not None), None)
        if not (times := _times_of(segment)):  # Punctuation, or a number that an aligner could not place.
            if cues and text.strip():
                cues[-1] = replace(cues[-1], text=cues[-1].text + " " * text.strip()[0].isalnum() + text.strip())
        elif segment.get("type") != "audio_event":
            start, end = times
            channel = channel_in(segment.get("channel"))
            cues.append(Cue(seconds_in(start), end and seconds_in(end), text, speaker, channel=channel))
    # Some services count in milliseconds. No word takes 30 seconds, and none takes under 30 ms.
    paces = [(cue.end - cue.start) / len(cue.text.split()) for cue in cues if cue.end and cue.text.split()]
    if paces and median(paces) > 30:
        return [replace(cue, start=cue.start / 1_000, end=cue.end and cue.end / 1_000) for cue in cues]
    return cues


def _columns(lines: list[str], ending: str) -> Iterator[Cue]:
    """Whisper's TSV, in milliseconds under a header; or NIST's CTM of words or STM of turns, in seconds."""
    for number, line in enumerate(lines, 1):
        if not line.strip() or _NOT_A_CUE.match(line) or (ending, number) == (".tsv", 1):
            continue
        if ending == ".tsv":
            start, end, text = line.split("\t", 2)
            yield Cue(int(start) / 1_000, int(end) / 1_000, text, line=number)
        elif ending == ".ctm":
            recording, channel, start, length, text = line.split()[:5]
            yield Cue(float(start), float(start) + float(length), text, None, number, _nist(channel), recording)
        else:
            recording, channel, speaker, start, end, *words = line.split()
            text = re.sub(r"^<\S*>|ignore_time_segment_in_scoring", "", " ".join(words), flags=re.IGNORECASE)
            yield Cue(float(start), float(end), text, speaker, number, _nist(channel), recording)


def _nist(channel: str) -> int | None:
    """Tools write 1 or A for a recording of any number of channels, so those are not taken to choose one."""
    return {"2": 1, "B": 1}.get(channel)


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
            utterances[-1] = replace(last, end=word.end, text=joined_words(last.text, word.text))
            continue
        margin = min(_MARGIN_SECONDS, max(gap, 0) / 2)
        if last and last.end:
            utterances[-1] = replace(last, end=last.end + margin)
        utterances.append(replace(word, start=word.start - margin))
    if utterances and utterances[-1].end:
        utterances[-1] = replace(utterances[-1], end=utterances[-1].end + _MARGIN_SECONDS)
    return utterances


def _parsed(lines: list[str], path: Path) -> list[Cue]:
    ending = suffix_of(path)
    if ending in _SUBTITLES:
        return list(_subtitles(lines, ending))
    if ending in (".tsv", *LISTS):
        cues = list(_columns(lines, ending))
        with_two = {cue.recording for cue in cues if cue.channel}
        return [replace(cue, channel=cue.channel or 0) if cue.recording in with_two else cue for cue in cues]
    if ending == ".eaf":
        return list(_elan(path))
    if ending in (".textgrid", ".json"):
        return list(_text_grid(lines) if ending == ".textgrid" else _recognised(lines))
    is_subtitles = any(re.fullmatch(rf"{_CLOCK} --> {_CLOCK}", line.strip()) for line in lines[:5])
    if is_subtitles:
        return list(_subtitles(lines, ".vtt" if lines[0].startswith("WEBVTT") else ".srt"))
    return _stamped(lines)


def read_cues(lines: list[str], path: Path) -> list[Cue] | None:
    """In the order of their recordings and starts. None for a transcript that has no times."""
    try:
        found = _parsed(lines, path)
    except Exception as error:  # Each library raises its own types, and plain ones, on a damaged file.
        raise GepardError(f"its times cannot be read ({first_line(error)[:200]}); export it again") from error
    if not found:
        return None
    found = [cue for cue in found if clean(cue.text) not in _SILENCE]
    turns = labels.turns([cue.text for cue in found])
    cues = [replace(cue, text=text, speaker=cue.speaker or who) for cue, (who, text) in zip(found, turns, strict=True)]
    cues = sorted((cue for cue in cues if cue.text), key=lambda cue: (cue.recording or "", cue.channel or 0, cue.start))
    # A script of one-word prompts has pauses between them, so joining leaves it as it is.
    is_by_word = len(cues) > 1 and median(len(cue.text.split()) for cue in cues) == 1
    is_brief = is_by_word and median((cue.end or cue.start) - cue.start for cue in cues) < 0.8
    tracks = groupby(cues, lambda cue: (cue.recording, cue.channel))
    return [cue for _, words in tracks for cue in joined(list(words))] if is_brief else cues


def _overlapping(cues: list[Cue]) -> set[Cue]:
    """Those in which another person is heard on the same channel."""
    found: set[Cue] = set()
    ongoing: list[Cue] = []
    for cue in cues:
        ongoing = [
            one for one in ongoing if one.channel == cue.channel and (one.end or 0) > cue.start + _MOST_OVERLAP_SECONDS
        ]
        if others := [one for one in ongoing if one.speaker != cue.speaker]:
            found.update((cue, *others))
        ongoing.append(cue)
    return found


def clips_of(whole: Clip, cues: list[Cue], transcript: Path) -> Iterator[Clip]:
    overlapping = _overlapping(cues)
    for cue in cues:
        clip = replace(whole, file=str(transcript), line=cue.line, id=f"{whole.id}@{cue.start:g}", text=cue.text)
        clip = as_segment(replace(clip, channel=cue.channel, is_cut=True), cue.start, cue.end)
        if cue.speaker == labels.SEVERAL or cue in overlapping:
            yield clip.rejected("several speakers", "two people speak in it; give each their own times")
        elif _ONLY_A_SOUND.fullmatch(cue.text):
            yield clip.rejected("not speech", f"its text is '{cue.text[:40]}'")
        else:
            yield replace(clip, speaker=clean(cue.speaker), is_speaker_guessed=False) if cue.speaker else clip
