"""Manifests: pipe files, tables, spreadsheets, JSON, lists of prompts, and aligners' lists."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from gepard_train.audio.reading import EXTENSIONS
from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers import delimited, documents, nested, text_files, timed
from gepard_train.corpus.readers.clip import Clip, clean
from gepard_train.corpus.readers.delimited import guess_columns
from gepard_train.corpus.readers.folder import Folder, is_audio
from gepard_train.corpus.readers.records import USUAL_NAMES, Columns, choose_columns, clip_of, column_for
from gepard_train.corpus.readers.text_files import suffix_of
from gepard_train.errors import GepardError

SUFFIXES = (".csv", ".tsv", ".psv", ".txt", ".list", ".jsonl", ".json", ".ndjson", ".gz", *documents.SPREADSHEETS)
_HEAD_LINES = 40
_MOST_COLUMNS = 20
_PLAIN = Columns("text", "audio", "speaker")
_NAMES_AUDIO = re.compile("(" + "|".join(map(re.escape, EXTENSIONS)) + r")\b", re.IGNORECASE)
# Festival's `( name "text" )`; Asterisk's `name: text`; `name = text`; or only a space between the two.
_PROMPTS = (
    re.compile(r'\( ?(?P<name>\S+) +"(?P<text>.*)" ?\)'),
    re.compile(r"(?P<name>[^:|\t,]+?)(?P<mark>:| ?=)(?P<text>| .*|(?<==).*)"),
    re.compile(r"(?P<name>[^\s|,]+) +(?:- )?(?P<text>[^\s|,;][^|\t]*)"),
)
_COMMENT = re.compile(r"\s*(;|#|//|$)")
# Asterisk's lists end a line with what is not said: `at [@]`, or `Leave a message. (a tone plays)`.
_REMARK = re.compile(r"(\[[^\[\]]*\]|\([^()]*\)|<[^<>]*>)$")


@dataclass(frozen=True)
class _Shape:
    delimiter: str
    header: int | None  # Its index among the lines.


def _names_audio(cell: str, folder: Folder, manifest: Path) -> bool:
    return is_audio(cell.strip()) or bool(folder.find(cell, manifest.parent))


def _shape(lines: list[str], path: Path, folder: Folder, config: ReaderConfig) -> _Shape | None:
    head = [(index, line) for index, line in enumerate(lines[:2_000]) if line.strip()][:_HEAD_LINES]
    half_known = None
    for index, line in head:
        splits = {delimiter: delimited.cells_of(line, delimiter) for delimiter in delimited.DELIMITERS}
        splits = {delimiter: cells for delimiter, cells in splits.items() if len(cells) > 1}
        for delimiter, cells in splits.items():
            roles = [
                column_for(role, cells, settings) for settings in (config, ReaderConfig()) for role in ("audio", "text")
            ]
            if (roles[0] or roles[2]) and (roles[1] or roles[3]):
                return _Shape(delimiter, index)
        # Of "Yes, please.|a.wav", both " please.|a.wav" and "a.wav" end like a recording. The shorter is the name.
        named = {
            delimiter: min((place > 0, len(cell)) for place, cell in found)
            for delimiter, cells in splits.items()
            if (found := [pair for pair in enumerate(cells[:_MOST_COLUMNS]) if _names_audio(pair[1], folder, path)])
        }
        if named:
            delimiter = min(named, key=named.__getitem__)
            return half_known if half_known and half_known.delimiter == delimiter else _Shape(delimiter, None)
        for delimiter, cells in splits.items():
            if any(column_for(role, cells, config) for role in USUAL_NAMES):
                half_known = _Shape(delimiter, index)
    if half_known is None and head and sum("|" in line for _, line in head) > len(head) / 2:
        return _Shape("|", None)
    return half_known


def is_json(lines: list[str]) -> bool:
    head = [line.lstrip() for line in lines[:2_000] if line.strip()][:5]
    return any(re.match(r'\[?\s*\{\s*("|$)', line) for line in head)


def _tidied(line: str) -> str:
    """Tabs stay, since they make it a table."""
    return "\t".join(map(clean, line.strip().split("\t")))


def _prompt_form(lines: list[str], path: Path, folder: Folder) -> re.Pattern[str] | None:
    """The form in which most lines begin with a recording's name, each with another."""
    head = [line for line in map(_tidied, lines[:2_000]) if not _COMMENT.match(line)][:_HEAD_LINES]
    for form in _PROMPTS:
        names = {found["name"] for line in head if (found := form.fullmatch(line))}
        if len(names) > 0.8 * len(head) and sum(bool(folder.find(name, path.parent)) for name in names) > len(head) / 4:
            return form
    return None


def _read_prompts(lines: list[str], form: re.Pattern[str], path: Path, folder: Folder) -> Iterator[Clip]:
    for number, line in enumerate(map(_tidied, lines), 1):
        if _COMMENT.match(line):
            continue
        if not (found := form.fullmatch(line)):
            yield Clip(str(path), number).rejected("malformed row", "it does not begin with a name, as the others do")
            continue
        text = clean(found["text"].replace('\\"', '"'))
        said = _REMARK.sub("", text).strip() if found.groupdict().get("mark") == ":" else text
        clip = clip_of({"audio": found["name"], "text": said}, _PLAIN, str(path), number, folder, path.parent)
        yield clip.rejected("not speech", f"its text is '{text[:40]}'") if text and not said else clip


def _read_list(lines: list[str], path: Path, folder: Folder) -> Iterator[Clip]:
    """A CTM or an STM, each of whose lines names its recording."""
    for name, cues in groupby(timed.read_cues(lines, path) or (), lambda cue: cue.recording):
        whole = folder.attach_audio(Clip(str(path), None), str(name), path.parent)
        yield from timed.clips_of(whole, list(cues), path)


def _sheets(path: Path) -> list[list[str]]:
    """Each sheet as the lines of a CSV file, so that headers and columns are told in one way."""
    sheets = []
    for rows in documents.sheets_of(path):
        csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
        sheets.append(text.getvalue().split("\n"))
    return sheets


def _lists_recordings(lines: list[str], path: Path, folder: Folder, config: ReaderConfig) -> bool:
    """A table with a column of text, and nothing that names a recording, is a script."""
    if (shape := _shape(lines, path, folder, config)) is None:
        return False
    rows = [delimited.cells_of(line, shape.delimiter)[:_MOST_COLUMNS] for line in lines[:_HEAD_LINES]]
    header = [] if shape.header is None else delimited.cells_of(lines[shape.header], shape.delimiter)
    is_named = shape.delimiter == "|" or column_for("audio", header, config)
    return bool(is_named) or any(_names_audio(cell, folder, path) for row in rows for cell in row)


def is_manifest(path: Path, folder: Folder, config: ReaderConfig) -> bool:
    """Whether a file lists recordings. Its content tells, whatever its ending."""
    suffix = suffix_of(path)
    try:
        if suffix in documents.SPREADSHEETS:
            return any(_lists_recordings(lines, path, folder, config) for lines in _sheets(path))
        is_other = suffix in documents.ENDINGS or suffix in timed.ONLY_TIMED or is_audio(path)
        if suffix in timed.LISTS or is_other or not (suffix in SUFFIXES or text_files.is_text(path)):
            return suffix in timed.LISTS
        lines = text_files.skimmed_lines(path, 1 << 16)
    except GepardError:
        return suffix in SUFFIXES  # Reading it will say what is wrong.
    if is_json(lines):
        keys = re.findall(r'"([^"]+)"\s*:', " ".join(lines[:200]))
        names_audio = _NAMES_AUDIO.search(" ".join(lines)) and not nested.is_list_of_recordings(keys)
        has_rows = column_for("text", keys, config) and (column_for("audio", keys, config) or "recording_id" in keys)
        return bool(has_rows or names_audio or "nano_layer_1" in keys)
    if _prompt_form(lines, path, folder):
        return True
    return suffix in (*SUFFIXES, "") and _lists_recordings(lines, path, folder, config)


def json_records(lines: list[str]) -> Iterator[tuple[int, Any]]:
    if next(line for line in lines if line.strip()).lstrip().startswith("["):
        try:
            yield from enumerate(json.loads("\n".join(lines)), 1)
            return
        except (ValueError, RecursionError):
            pass
    for number, line in enumerate(lines, 1):
        if line.strip(" \t[]"):
            try:
                yield number, json.loads(line.strip().removesuffix(","), parse_float=str, strict=False)
            except (ValueError, RecursionError) as error:
                yield number, error


def _read_json(lines: list[str], path: Path, folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    recordings: dict[Any, Any] = {}
    if (listing := nested.recordings_beside(path)).is_file() and listing != path:
        folder.used.add(listing)
        recordings = {r.get("id"): r for _, r in json_records(text_files.read_lines(listing)) if isinstance(r, dict)}

    def records() -> Iterator[tuple[int, Any]]:
        return ((number, row) for number, record in json_records(lines) for row in nested.rows_in(record, recordings))

    names = {key: None for _, record in records() if isinstance(record, dict) for key in record}
    if not names:
        raise GepardError(f"{path} holds no JSON object that can be read. Put one whole object on each line.")
    columns = choose_columns(list(names), config, str(path))
    for number, record in records():
        if isinstance(record, dict):
            yield clip_of(record, columns, str(path), number, folder, path.parent)
        else:
            detail = f"not a JSON object ({getattr(record, 'msg', 'another kind of value')}); correct the line"
            yield Clip(str(path), number).rejected("malformed row", detail)


def _fitted(cells: list[str], names: list[str], columns: Columns, delimiter: str, padded: bool) -> list[str] | None:
    """The cells under the names, or None where that cannot be told."""
    cells = [cell.strip() for cell in delimited.narrowed(cells, names, columns.text, delimiter, padded)]
    needed = [names.index(name) for name in (columns.audio, "raw" if "raw" in names else columns.text) if name]
    return cells if max(needed) < len(cells) <= len(names) else None


def _read_table(lines: list[str], shape: _Shape, path: Path, folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    delimiter, start = shape.delimiter, 0 if shape.header is None else shape.header + 1
    names = header = (
        [] if shape.header is None else [c.strip() for c in delimited.cells_of(lines[start - 1], delimiter)]
    )
    is_common_voice = delimiter == "\t" and "client_id" in map(str.lower, names) and '"' not in lines[start - 1]

    def names_audio(cell: str) -> object:
        return _NAMES_AUDIO.search(cell) or folder.find(cell.strip(' "'), path.parent)

    rows = list(delimited.rows_of(lines, start, delimiter, is_common_voice, names_audio))
    padded = not any(cells[-1].strip() for _, cells in rows[:50]) or header[-1:] == [""]
    if config.columns or not names:
        sample = [[cell.strip() for cell in cells] for _, cells in rows[:5_000]]
        while sample and max(map(len, sample)) > 2 and not any(cells[-1] for cells in sample):
            sample = [cells[:-1] or [""] for cells in sample]
        names = list(
            config.columns
            or guess_columns(sample, delimiter, path, partial(_names_audio, folder=folder, manifest=path))
        )
        columns = _PLAIN
    else:
        while not names[-1]:
            names = names[:-1]
        columns = choose_columns(names, config, f"{path}, line {start},")
        for name in (columns.audio, columns.text, columns.speaker):
            if names.count(name or "\0") > 1:
                raise GepardError(f"{path}, line {start}: two columns are named '{name}'. Rename one.")
    for number, cells in rows:
        if [cell.strip() for cell in cells] == header:
            continue
        fitted = _fitted(cells, names, columns, delimiter, padded)
        if fitted is None:
            detail = f"{len(cells)} cells where {len(names)} are expected; check its quotes and separators"
            yield Clip(str(path), number, cells[0][:200]).rejected("malformed row", detail)
            continue
        record = dict(zip(names, fitted, strict=False))
        chosen = replace(columns, text="raw") if "raw" in record and not record.get(columns.text) else columns
        yield clip_of(record, chosen, str(path), number, folder, path.parent)


def _read_delimited(lines: list[str], path: Path, folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    lines = delimited.without_spreadsheet_padding(lines)
    if (shape := _shape(lines, path, folder, config)) is None:
        raise GepardError(
            f"{path} does not list recordings in a form that is known. Write `file|text` on each line, or give it a "
            "header such as `file_name,text`; audio_column= and text_column= name unusual ones."
        )
    clips = islice(_read_table(lines, shape, path, folder, config), config.limit)
    # LJSpeech's and Piper's formats have no speaker column because they hold one voice.
    return _of_one_voice(clips, path) if shape.delimiter == "|" else clips


def _of_one_voice(clips: Iterator[Clip], path: Path) -> Iterator[Clip]:
    rows, name = list(clips), path.resolve().parent.name
    if any(clip.speaker for clip in rows):
        return iter(rows)
    return (replace(clip, speaker=name, is_speaker_guessed=True) for clip in rows)


def read_manifest(path: Path, folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    if suffix_of(path) in documents.SPREADSHEETS:
        sheets = _sheets(path)
        tables = [lines for lines in sheets if _lists_recordings(lines, path, folder, config)] or sheets[:1]
        return (clip for lines in tables for clip in _read_delimited(lines, path, folder, config))
    lines = text_files.read_lines(path, config.encoding)
    if suffix_of(path) in timed.LISTS:
        return _read_list(lines, path, folder)
    if is_json(lines):
        return _read_json(lines, path, folder, config)
    if not config.columns and (form := _prompt_form(lines, path, folder)):
        return _read_prompts(lines, form, path, folder)
    return _read_delimited(lines, path, folder, config)
