"""Manifests: pipe files, CSV, TSV and JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from gepard_train.audio.reading import EXTENSIONS
from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers import delimited, text_files
from gepard_train.corpus.readers.clip import Clip
from gepard_train.corpus.readers.delimited import guess_columns
from gepard_train.corpus.readers.folder import Folder, is_audio, is_notes
from gepard_train.corpus.readers.records import USUAL_NAMES, Columns, choose_columns, clip_of, column_for
from gepard_train.errors import GepardError

SUFFIXES = (".csv", ".tsv", ".psv", ".txt", ".list", ".jsonl", ".json", ".ndjson")
_HEAD_LINES = 40
_MOST_COLUMNS = 20
_NAMES_AUDIO = re.compile("(" + "|".join(map(re.escape, EXTENSIONS)) + r")\b", re.IGNORECASE)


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


def is_manifest(path: Path, folder: Folder, config: ReaderConfig) -> bool:
    """Whether a file that the user did not name lists recordings, as opposed to being notes or settings."""
    if path.suffix.lower() not in SUFFIXES or is_notes(path):
        return False
    try:
        lines = text_files.skimmed_lines(path, 1 << 16)
    except GepardError:
        return True  # Reading it will say what is wrong.
    if is_json(lines):
        keys = re.findall(r'"([^"]+)"\s*:', " ".join(lines[:200]))
        return bool(column_for("text", keys, config) or _NAMES_AUDIO.search(" ".join(lines)) or "nano_layer_1" in keys)
    return _shape(lines, path, folder, config) is not None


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
    names = {key: None for _, record in json_records(lines) if isinstance(record, dict) for key in record}
    if not names:
        raise GepardError(f"{path} holds no JSON object that can be read. Put one whole object on each line.")
    columns = choose_columns(list(names), config, str(path))
    for number, record in json_records(lines):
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
        columns = Columns("text", "audio", "speaker")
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


def read_manifest(path: Path, folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".gz", ".7z", ".rar"):
        raise GepardError(f"{path} is a spreadsheet or is compressed. Save it as CSV, or unpack it.")
    lines = text_files.read_lines(path, config.encoding)
    if is_json(lines):
        return _read_json(lines, path, folder, config)
    lines = delimited.without_spreadsheet_padding(lines)
    shape = _shape(lines, path, folder, config)
    if shape is None:
        raise GepardError(
            f"{path} does not list recordings in a form that is known. Write `file|text` on each line, or give it a "
            "header such as `file_name,text`; audio_column= and text_column= name unusual ones."
        )
    return _read_table(lines, shape, path, folder, config)
