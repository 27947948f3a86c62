"""Speakers' labels and marks of turns in a text, such as `Ann: Hello.`. They say who speaks, and are not speech."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from gepard_train.corpus.readers.clip import Clip, Passage, clean

# In place of the speaker of a text in which the speaker changes.
SEVERAL = "\0several"
_NAME = r"\w[\w.'’-]{0,24}(?: [\w.'’-]{1,24}){0,2}"
_STAMP = r"[\[(]?\d{1,2}(?::\d\d){1,2}(?:[.,]\d+)?[\])]?"
_TURN_MARK = re.compile(r"^(?:>>+|[-–—](?!\d|-)) ?")
# `Ann: `, `[Ann] `, `Ann (01:02): `, and meeting tools' `Ann  1:02` on a line of its own.
_LABEL = re.compile(
    rf"(?:{_STAMP} )?(?:[\[(](?P<framed>{_NAME})[\])]:?(?: |$)"
    rf"|(?P<bare>{_NAME}?)(?:(?: {_STAMP})?(?::(?: |$)|：)| {_STAMP}$))"
)
_NUMBERED = re.compile(r"(speaker|spk|sprecher|locuteur|hablante|说话人)[ _-]?(\d+|[a-z])", re.IGNORECASE)


def _label(line: str) -> tuple[str | None, str]:
    """What could be a name, and the rest."""
    if found := _LABEL.match(line):
        name = found["framed"] or found["bare"]
        is_name = not name[0].isdigit() and (" " not in name or not any(word[0].islower() for word in name.split()))
        if is_name or _NUMBERED.fullmatch(name):
            return name, line[found.end() :]
    return None, line


def _speakers_among(names: list[str | None]) -> set[str]:
    """Names are labels if they are numbered, or if they take turns. "Warning: it is hot" is speech."""
    counts = Counter(name for name in names if name)
    labelled = counts.total()
    recurring = {name for name, count in counts.items() if count > 1}
    take_turns = len(counts) > 1 and labelled >= len(names) / 5 and len(counts) <= (labelled + 1) / 1.5
    take_turns |= len(recurring) > 1 and names[0] in recurring
    is_every_line = labelled == len(names) > 1 and len(counts) <= 2
    # Among lines that seldom have a label, a name that comes once may be a word, unless it is in capitals.
    likely = {name for name in counts if name in recurring or name.isupper() or labelled > len(names) / 2}
    return (likely if take_turns or is_every_line else set()) | set(filter(_NUMBERED.fullmatch, counts))


def turns(texts: list[str]) -> list[tuple[str | None, str]]:
    """Each text's speaker, and its words. A label holds until the next one."""
    lines = [[clean(line) for line in text.split("\n") if line.strip()] for text in texts]
    speakers = _speakers_among([_label(_TURN_MARK.sub("", own[0]))[0] for own in lines if own])
    speaker = None
    found = []
    for own in lines:
        said: list[str] = []
        has_changed = False
        for line in own:
            mark = _TURN_MARK.match(line)
            line = line[mark.end() :] if mark else line
            name, rest = _label(line)
            has_changed |= bool(said) and (bool(mark) or (name in speakers and name != speaker))
            if name in speakers:
                speaker, line = name, rest
            has_changed |= " >> " in line or any(f" {other}: " in line for other in speakers if other != speaker)
            said += filter(None, [line])
        found.append((SEVERAL if has_changed else speaker, " ".join(said)))
    return found


def passages_of(lines: list[str], path: Path) -> list[Passage]:
    filled = [(number, clean(line)) for number, line in enumerate(lines, 1) if clean(line)]
    found = turns([line for _, line in filled])
    if not any(speaker for speaker, _ in found):  # In prose, a dash is the author's own.
        return [Passage(str(path), number, line) for number, line in filled]
    pairs = zip(filled, found, strict=True)
    return [Passage(str(path), number, text, speaker) for (number, _), (speaker, text) in pairs if text]


def without_labels(clips: list[Clip]) -> list[Clip]:
    """For rows that stand alone, where a label is one only if nearly every row has one, or it repeats the speaker."""
    found = [_label(clip.text) for clip in clips]
    names = [name for name, _ in found if name]
    # Prompts such as "Error: no disk" are spoken whole, so a name must recur.
    is_usual = len(names) > 0.9 * len(clips) and len(set(names)) <= len(names) / 2
    rows = []
    for clip, (name, rest) in zip(clips, found, strict=True):
        is_unnamed = clip.speaker is None or clip.is_speaker_guessed
        if name and rest and (_NUMBERED.fullmatch(name) or (is_usual if is_unnamed else name == clip.speaker)):
            clip = replace(clip, text=rest, speaker=name if is_unnamed else clip.speaker, is_speaker_guessed=False)
        rows.append(clip)
    return rows
