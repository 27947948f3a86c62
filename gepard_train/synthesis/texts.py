"""Reading texts to speak: plain lines, tables, JSON Lines and Seed-TTS-eval lists."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers import delimited, manifests
from gepard_train.corpus.readers.clip import clean
from gepard_train.corpus.readers.folder import Folder, is_audio, stem_of
from gepard_train.corpus.readers.records import column_for
from gepard_train.corpus.readers.text_files import read_lines
from gepard_train.corpus.store import text_key
from gepard_train.errors import GepardError, require
from gepard_train.settings import LANGUAGE_TAG
from gepard_train.synthesis.inputs import MAX_CHARACTERS, spoken_lines

MAX_TEXTS, MAX_BYTES = 200_000, 256 << 20
_REFERENCE_COLUMNS = ("reference", "reference_audio", "ref_audio", "prompt_wav", "prompt_audio")
_NAME_COLUMNS = ("name", "utt", "utt_id", "utterance_id", "sample_id", "id", "key")
_LANGUAGE_COLUMNS = ("language", "lang", "locale")
# One part of a path, on any system, and not a hidden file.
_FILE_NAME = re.compile(r'[^./\\:*?"<>|][^/\\:*?"<>|]*')
_LONGEST_NAME_BYTES = 200
_TABLES = (".csv", ".tsv", ".psv")
_HEAD_LINES = 10
Record = tuple[int, dict[str, Any]]


@dataclass(frozen=True)
class Item:
    text: str
    reference: Path | None = None
    recording: Path | None = None  # A person saying it.
    speaker: str | None = None
    # Only `read_list` gives these two.
    name: str | None = None
    language: str | None = None

    @property
    def wav(self) -> Path | None:
        """Where a benchmark's scripts look for its audio, within a folder."""
        return Path(self.language or "", f"{self.name}.wav") if self.name else None


def _seed_list(lines: list[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if cells := line.strip() and line.rstrip("| \t").split("|"):
            require(
                len(cells) in (4, 5),
                f"{path}, line {number}: a Seed-TTS-eval row is name|prompt text|prompt audio|text, with the real "
                f"recording as a fifth cell or not, and this one has {len(cells)} cells. Correct it.",
            )
            yield number, dict(zip(("name", "prompt", "reference", "text", "audio"), cells, strict=False))


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]] | None:
    """Its index, the delimiter and the names. In a plain file, a sentence may well hold the word "text"."""
    head = [(index, line) for index, line in enumerate(lines[:1_000]) if line.strip(" \t,;|")]
    for index, line in head[: _HEAD_LINES if path.suffix.lower() in _TABLES else 1]:
        splits = [(mark, [cell.strip() for cell in delimited.cells_of(line, mark)]) for mark in delimited.DELIMITERS]
        mark, names = max(splits, key=lambda split: len(split[1]))
        is_table = path.suffix.lower() in _TABLES or (len(names) > 1 and mark in "|\t")
        if is_table and column_for("text", names, ReaderConfig()):
            return index, mark if len(names) > 1 else ",", names
    return None


def _table(lines: list[str], index: int, mark: str, names: list[str], path: Path) -> Iterator[Record]:
    while not names[-1]:
        names = names[:-1]
    text = column_for("text", names, ReaderConfig())
    for number, row in delimited.rows_of(lines, index + 1, mark, False, is_audio):
        cells = delimited.narrowed(row, names, text, mark, padded=True)
        require(
            len(cells) <= len(names),
            f"{path}, line {number}: {len(cells)} cells where {len(names)} are expected. Check its quotes.",
        )
        if [cell.strip() for cell in cells] != names:
            yield number, dict(zip(names, cells, strict=False))


def _is_seed_list(lines: list[str]) -> bool:
    filled = [line for line in lines[:1_000] if line.strip()]
    return any(len(cells := line.split("|")) > 3 and is_audio(cells[2].strip()) for line in filled[:_HEAD_LINES])


def _records(lines: list[str], path: Path) -> Iterator[Record]:
    filled = [line for line in lines[:1_000] if line.strip()]
    if manifests.is_json(lines):
        for number, record in manifests.json_records(lines):
            require(isinstance(record, dict), f"{path}, line {number}: this is not a JSON object. Correct it.")
            yield number, record
    elif header := _header(lines, path):
        yield from _table(lines, *header, path)
    elif _is_seed_list(lines):
        yield from _seed_list(lines, path)
    elif filled and all("|" in line for line in filled):
        yield from ((n, {"text": line.rpartition("|")[2]}) for n, line in enumerate(lines, 1) if line.strip())
    else:
        require(
            path.suffix.lower() not in _TABLES or not filled,
            f"{path} has no column of texts. Give it a header with a column named text, or save it as a .txt file "
            "with one text on each line.",
        )
        yield from _plain(lines)


def _plain(lines: list[str]) -> Iterator[Record]:
    return ((number, {"text": line}) for number, line in spoken_lines(lines))


def _column(record: dict[str, Any], names: tuple[str, ...]) -> str | None:
    found = (column_for("audio", record, ReaderConfig(audio_column=name)) for name in names)
    return next(filter(None, found), None)


def _cell(record: dict[str, Any], column: str | None, place: str) -> str:
    value = record.get(column) if column else None
    require(isinstance(value, str | int | None), f"{place}: '{column}' is not text. Correct it.")
    return "" if value is None else clean(str(value))


def _item(record: dict[str, Any], place: str, folder: Folder, with_recording: bool = True) -> Item:
    def cell(column: str | None) -> str:
        return _cell(record, column, place)

    def audio(column: str | None) -> Path | None:
        found = folder.find(cell(column), folder.root) if cell(column) else [None]
        if len(found) != 1:
            raise GepardError(f"{place}: '{cell(column)}' does not name one audio file. Correct the path.")
        return found[0]

    columns = {role: column_for(role, record, ReaderConfig()) for role in ("text", "audio", "speaker")}
    text = cell(columns["text"])
    require(
        text_key(text) and len(text) <= MAX_CHARACTERS,
        f"{place}: a text needs a word, and at most {MAX_CHARACTERS:,} characters. Correct it, or remove the line.",
    )
    # A column named id is only a name, unless it is plainly a file's.
    has_recording = columns["audio"] and (columns["audio"].lower() != "id" or is_audio(cell(columns["audio"])))
    recording = audio(columns["audio"]) if has_recording and with_recording else None
    return Item(text, audio(_column(record, _REFERENCE_COLUMNS)), recording, cell(columns["speaker"]) or None)


def _lines(name: str | Path, key: str, encoding: str | None = None) -> tuple[Path, list[str]]:
    path = Path(name).expanduser()
    require(path.is_file(), f"{key}={name} does not exist. Give a text file with one text on each line.")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over 256 MB. Give at most {MAX_TEXTS:,} texts.")
    require(
        path.suffix.lower() not in (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".parquet") and not is_audio(path),
        f"{key}={name} is not a text file. Save it as plain text or CSV.",
    )
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise GepardError(f"encoding={encoding} is not known. Give a name such as utf-8, cp1251 or gbk.") from None
    return path, read_lines(path, encoding)


def _counted(found: Iterator[Record], path: Path) -> list[Record]:
    records = list(found)
    require(0 < len(records) <= MAX_TEXTS, f"{path} has {len(records):,} texts. Give from 1 to {MAX_TEXTS:,}.")
    return records


def read_items(name: str | Path, key: str, plain: bool = False) -> list[Item]:
    """Without repeats. With `plain`, every line is a text, whatever it looks like."""
    path, lines = _lines(name, key)
    records, folder = _counted(_plain(lines) if plain else _records(lines, path), path), Folder(path.parent)
    return list(dict.fromkeys(_item(record, f"{path}, line {number}", folder) for number, record in records))


def _name(record: dict[str, Any], place: str) -> str:
    name = stem_of(_cell(record, _column(record, _NAME_COLUMNS), place))
    require(
        _FILE_NAME.fullmatch(name) and len(name.encode()) <= _LONGEST_NAME_BYTES,
        f"{place}: the name '{name[:80]}' cannot be a file's. Give one without a slash, a colon or a leading dot.",
    )
    return name


def _language(record: dict[str, Any], place: str) -> str | None:
    language = _cell(record, _column(record, _LANGUAGE_COLUMNS), place)
    require(
        not language or re.fullmatch(LANGUAGE_TAG, language),
        f"{place}: the language '{language[:80]}' is not a code. Write it like en or pt-BR.",
    )
    return language or None


def read_list(
    name: str | Path, key: str, encoding: str | None = None, with_recordings: bool = True
) -> list[Item] | None:
    """Every row of a benchmark's list, with its name and language if it has those. None for a file of plain lines.

    No two rows have the same `wav`. Without `with_recordings`, the real speech that rows name need not be there.
    """
    path, lines = _lines(name, key, encoding)
    if not (path.suffix.lower() in _TABLES or manifests.is_json(lines) or _header(lines, path) or _is_seed_list(lines)):
        return None
    records, folder = _counted(_records(lines, path), path), Folder(path.parent)
    has_names = any(_column(record, _NAME_COLUMNS) for _, record in records)
    items = []
    lines_of: dict[str, int] = {}
    for number, record in records:
        place = f"{path}, line {number}"
        item = replace(_item(record, place, folder, with_recordings), language=_language(record, place))
        if has_names:
            item = replace(item, name=_name(record, place))
            # Some file systems do not tell capitals from small letters.
            file = str(item.wav).casefold()
            require(file not in lines_of, f"{place}: line {lines_of.get(file)} is named '{item.name}' too. Rename one.")
            lines_of[file] = number
        items.append(item)
    return items


def read_prompts(name: str | Path, key: str) -> list[str]:
    return [item.text for item in read_items(name, key, plain=True)]
