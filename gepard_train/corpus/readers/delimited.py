"""Delimited text: splitting lines into cells, and telling what the columns hold where there is no header."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from rapidfuzz import fuzz

from gepard_train.errors import GepardError

DELIMITERS = "|\t,;"
_LONGEST_CELL_LINES = 30
_FEW_ROWS = 10
_ROWS_TO_FIND_THE_AUDIO = 20
_LANGUAGE = r"[A-Za-z]{2,3}([-_][A-Za-z]{2,4})?|\d+"
# Labels that repeat as speakers do: common languages, emotions and splits.
_NOT_SPEAKERS = (
    r"(en|zh|ja|jp|ko|yue|de|fr|es|it|pt|ru|ar|nl|pl|tr|hi|ky|uk|vi|sv|cs)([-_][a-z]{2,4})?|english|chinese|spanish|"
    r"neutral|happy|sad|angry|calm|excited|fear(ful)?|surprised?|disgust(ed)?|whisper|train|dev|test"
)
# These name the speakers if no other column does.
_GENDERS = "male|female|m|f"
_MEASUREMENT = r"-?\d+[.,]\d+s?|\d+(:\d\d)+([.,]\d+)?"


def _is_valid(text: str, delimiter: str) -> bool:
    try:
        return bool(list(csv.reader([text], delimiter=delimiter, strict=True, skipinitialspace=True)))
    except csv.Error:
        return False


def _cell_by_cell(line: str, delimiter: str) -> list[str]:
    """Cells that are properly quoted lose their quotes, and the others keep them."""
    mark = re.escape(delimiter)
    cell = re.compile(rf' *"((?:[^"]|"")*)" *(?={mark}|$)|([^{mark}]*)')
    cells, position = [], 0
    while position <= len(line) and (match := cell.match(line, position)):
        cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
        position = match.end() + 1
    return cells


def cells_of(line: str, delimiter: str, literal: bool = False) -> list[str]:
    # A pipe file's quotes are the transcript's own, unless a CSV writer has doubled them or quoted the file's name.
    is_written = line.lstrip().startswith('"') or re.search(r'\|"[^"|]*(""[^"|]*)+"(\||$)', line)
    if literal or '"' not in line or (delimiter == "|" and not is_written):
        return line.split(delimiter)
    return _cell_by_cell(line, delimiter)


def narrowed(cells: list[str], names: list[str], text: str | None, delimiter: str, padded: bool) -> list[str]:
    """A row with more cells than names loses its padding, and a last column of text gets its commas back."""
    is_punctuation = delimiter in ",;"
    while len(cells) > len(names) and not cells[-1].strip() and (padded or not is_punctuation):
        cells = cells[:-1]
    if len(cells) > len(names) and names[-1] == text and is_punctuation:
        return [*cells[: len(names) - 1], delimiter.join(cells[len(names) - 1 :])]
    return cells


def without_spreadsheet_padding(lines: list[str]) -> list[str]:
    """A spreadsheet splits a pipe file at its commas, and saves it with every row padded to the widest."""
    head = [line for line in lines[:500] if line.strip()]
    for mark in ",;":
        rows = [_cell_by_cell(line, mark) for line in head]
        is_padded = len({len(row) for row in rows}) == 1 and sum(not row[-1] for row in rows) > len(rows) / 4
        if is_padded and all("|" in row[0] for row in rows):
            return [mark.join(_cell_by_cell(line, mark)).rstrip(mark) for line in lines]
    return lines


def rows_of(
    lines: list[str], start: int, delimiter: str, literal: bool, names_audio: Callable[[str], object]
) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells. A quoted cell may run over several lines, but never over one that names a recording."""
    position = start
    while position < len(lines):
        line, first = lines[position], position
        position += 1
        if not literal and delimiter != "|" and line.count('"') % 2 and not _is_valid(line, delimiter):
            # Where the recording's cell comes after the open one, the closing line rightly names it.
            is_named = any(map(names_audio, line.split(delimiter)))
            for last in range(position, min(position + _LONGEST_CELL_LINES, len(lines))):
                if is_named and any(map(names_audio, lines[last].split(delimiter))):
                    break
                if _is_valid(joined := " ".join(lines[first : last + 1]), delimiter):
                    line, position = joined, last + 1
                    break
        cells = cells_of(line, delimiter, literal)
        if any(cell.strip() for cell in cells):
            yield first + 1, cells


def _mostly(flags: list[bool]) -> bool:
    return sum(flags) > 0.6 * len(flags)


def _looks_like_speakers(names: list[str], texts: list[str]) -> bool:
    if not _mostly([0 < len(name.split()) <= 3 and name[-1] not in ".!?,。" for name in names]):
        return False
    if _mostly([bool(re.fullmatch(r"\d+[.,]\d+", name)) for name in names]):  # Durations.
        return False
    if len(set(names)) < len(set(texts)) and len(set(names)) <= (len(names) + 1) // 2:
        return True
    if len(names) > _FEW_ROWS:
        return False
    # Too few rows to repeat: one word beside a sentence will do, unless it is a number that the other spells out.
    return _mostly(
        [
            n.isascii() and n[:1].isalpha() and " " not in n and t.count(" ") >= 2
            for n, t in zip(names, texts, strict=True)
        ]
    )


def _of_three(rows: list[list[str]]) -> list[str] | None:
    second, third = [row[1] for row in rows], [row[2] for row in rows]
    if _mostly([not cell for cell in second]):
        return ["audio", "skip", "text"]
    if _mostly([not b or fuzz.ratio(a.casefold(), b.casefold()) >= 60 for a, b in zip(second, third, strict=True)]):
        return ["audio", "raw", "text"]
    speaker_first, speaker_last = _looks_like_speakers(second, third), _looks_like_speakers(third, second)
    if speaker_first == speaker_last:
        return None
    return ["audio", "speaker", "text"] if speaker_first else ["audio", "text", "speaker"]


def _mostly_match(pattern: str, cells: list[str]) -> bool:
    return _mostly([bool(re.fullmatch(pattern, cell, re.IGNORECASE)) for cell in cells])


def _by_content(columns: dict[int, list[str]]) -> dict[int, str] | None:
    """The text is the column that is by far the longest, and a speaker is the one label that could be a name."""
    columns = {
        place: cells for place, cells in columns.items() if any(cells) and not _mostly_match(_MEASUREMENT, cells)
    }
    lengths = {place: sum(map(len, cells)) for place, cells in columns.items()}
    if not lengths:
        return None
    text = max(lengths, key=lengths.__getitem__)
    has_sentences = _mostly([cell.count(" ") >= 2 for cell in columns[text]])
    roles = {text: "text"}
    for place, cells in sorted(columns.items(), key=lambda column: _mostly_match(_GENDERS, column[1])):
        is_extra = _mostly_match(_GENDERS, cells) and "speaker" in roles.values()
        if place == text or is_extra or _mostly_match(_NOT_SPEAKERS, cells):
            continue
        pair = sorted((place, text))
        rows = [["", first, second] for first, second in zip(*map(columns.__getitem__, pair), strict=True)]
        if _of_three(rows) == ["audio", "raw", "text"] and "raw" not in roles.values():
            roles |= dict(zip(pair, ("raw", "text"), strict=True))
        elif _looks_like_speakers(cells, columns[text]) and "speaker" not in roles.values():
            roles[place] = "speaker"
        # What is left must be row numbers or ids. Anything else may be the transcript, or the speaker.
        elif not (_mostly_match(r"\S*\d", cells) and len(set(cells)) == len(cells) and has_sentences):
            return None
    return roles


def _of_the_rest(rest: list[list[str]], delimiter: str) -> list[str] | None:
    """The roles of the columns that do not name the recording. The well-known formats come first."""
    columns = dict(enumerate(map(list, zip(*rest, strict=True))))
    has_measurements = any(_mostly_match(_MEASUREMENT, cells) for cells in columns.values())
    if len(columns) < 2:
        return None if has_measurements else ["text"]
    is_usual = len(columns) == 2 and delimiter in "|\t" and not has_measurements
    if is_usual and (known := _of_three([["", *row] for row in rest])):
        is_label = "speaker" in known and _mostly_match(_NOT_SPEAKERS, columns[known.index("speaker") - 1])
        return [role.replace("speaker", "skip") if is_label else role for role in known[1:]]
    if len(columns) == 3 and delimiter == "|" and _mostly_match(_LANGUAGE, columns[1]):
        first, _, last = (sum(len(cell.split()) for cell in cells) for cells in columns.values())
        # GPT-SoVITS, unless a short name has passed for its language.
        if last >= first and not _mostly_match(f"{_MEASUREMENT}|{_NOT_SPEAKERS}", columns[0]):
            return ["speaker", "skip", "text"]
    roles = _by_content(columns)
    # With commas, "Well, that is so" must not pass for a speaker and a text, so a name has to repeat.
    is_unsure = delimiter in ",;" and any(
        role == "speaker" and len(set(columns[place])) == len(rest) for place, role in (roles or {}).items()
    )
    return None if roles is None or is_unsure else [roles.get(place, "skip") for place in columns]


def guess_columns(rows: list[list[str]], delimiter: str, path: Path, names_audio: Callable[[str], bool]) -> list[str]:
    """`raw` is LJSpeech's middle column, which serves where the normalised one is empty."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    width = max(widths, key=lambda width: (widths[width], -width), default=2)
    usual = [row for row in rows if len(row) == width]
    head = usual[:_ROWS_TO_FIND_THE_AUDIO]
    audio = max(range(width), key=lambda place: sum(names_audio(row[place]) for row in head))
    rest = [row[:audio] + row[audio + 1 :] for row in usual]
    guess = _of_the_rest(rest, delimiter)
    # Beside a column of words, whole numbers may be milliseconds as well as what is said.
    if guess is None or ("speaker" in guess and _mostly_match(r"\d+", [row[guess.index("text")] for row in rest])):
        raise GepardError(
            f"{path} has no header, and its {width} columns are ambiguous: '{delimiter.join(usual[0])[:120]}'. Say "
            "what each holds with columns=, such as columns=audio,speaker,text or columns=audio,skip,text."
        )
    return [*guess[:audio], "audio", *guess[audio:]]
