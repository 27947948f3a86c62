"""Reading texts to speak: plain lines, tables, JSON Lines and Seed-TTS-eval lists."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers import delimited, manifests
from gepard_train.corpus.readers.clip import clean
from gepard_train.corpus.readers.folder import Folder, is_audio
from gepard_train.corpus.readers.records import column_for
from gepard_train.corpus.readers.text_files import read_lines
from gepard_train.corpus.store import text_key
from gepard_train.errors import GepardError, require
from gepard_train.synthesis.inputs import MAX_CHARACTERS, spoken_lines

MAX_TEXTS, MAX_BYTES = 200_000, 256 << 20
_REFERENCE_COLUMNS = ("reference", "reference_audio", "ref_audio", "prompt_wav", "prompt_audio")
_TABLES = (".csv", ".tsv", ".psv")
_HEAD_LINES = 10
Record = tuple[int, dict[str, Any]]


@dataclass(frozen=True)
class Item:
    text: str
    reference: Path | None = None
    recording: Path | None = None  # A person saying it.
    speaker: str | None = None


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


def _records(lines: list[str], path: Path) -> Iterator[Record]:
    filled = [line for line in lines[:1_000] if line.strip()]
    if manifests.is_json(lines):
        for number, record in manifests.json_records(lines):
            require(isinstance(record, dict), f"{path}, line {number}: this is not a JSON object. Correct it.")
            yield number, record
    elif header := _header(lines, path):
        yield from _table(lines, *header, path)
    elif any(len(cells := line.split("|")) > 3 and is_audio(cells[2].strip()) for line in filled[:_HEAD_LINES]):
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


def _item(record: dict[str, Any], place: str, folder: Folder) -> Item:
    def cell(column: str | None) -> str:
        value = record.get(column) if column else None
        require(isinstance(value, str | int | None), f"{place}: '{column}' is not text. Correct it.")
        return "" if value is None else clean(str(value))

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
    named = (column_for("audio", record, ReaderConfig(audio_column=name)) for name in _REFERENCE_COLUMNS)
    # A column named id is only a name, unless it is plainly a file's.
    has_recording = columns["audio"] and (columns["audio"].lower() != "id" or is_audio(cell(columns["audio"])))
    recording = audio(columns["audio"]) if has_recording else None
    return Item(text, audio(next(filter(None, named), None)), recording, cell(columns["speaker"]) or None)


def read_items(name: str | Path, key: str, plain: bool = False) -> list[Item]:
    """With `plain`, every line is a text, whatever it looks like."""
    path = Path(name).expanduser()
    require(path.is_file(), f"{key}={name} does not exist. Give a text file with one text on each line.")
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over 256 MB. Give at most {MAX_TEXTS:,} texts.")
    require(
        path.suffix.lower() not in (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".parquet") and not is_audio(path),
        f"{key}={name} is not a text file. Save it as plain text or CSV.",
    )
    lines, folder = read_lines(path), Folder(path.parent)
    records = list(_plain(lines) if plain else _records(lines, path))
    require(0 < len(records) <= MAX_TEXTS, f"{path} has {len(records):,} texts. Give from 1 to {MAX_TEXTS:,}.")
    return list(dict.fromkeys(_item(record, f"{path}, line {number}", folder) for number, record in records))


def read_prompts(name: str | Path, key: str) -> list[str]:
    return [item.text for item in read_items(name, key, plain=True)]
