"""The keys that say how a text is read aloud, and a user's lexicon file."""

import csv
import json
import os
import re
from dataclasses import replace
from pathlib import Path

from gepard_train.corpus.readers.text_files import read_lines
from gepard_train.errors import GepardError, first_line, require
from gepard_train.model.config import GepardConfig
from gepard_train.settings import Normalise, Settings, Speed
from gepard_train.text.normalising import LONGEST_ENTRY, Reader, tokens

MAX_LEXICON_BYTES = 2_000_000
_LONGEST_RESPELLING = 200
# A file's is the one on the most lines, or else the earlier, since a name may hold the later ones.
_SEPARATORS = ("\t", " -> ", " => ", "=", "|", ": ", ";", ",")
_WRITTEN = ("written", "word", "term", "text", "name", "grapheme")
_SPOKEN = ("spoken", "said", "say", "respelling", "pronunciation", "alias")
_FIX = "Write one entry a line, like: Nguyen = win"


class ReadingConfig(Settings):
    normalise: Normalise | None = None
    """Say numbers and the like in words: true, false, or a language such as es. Unset: on, unless trained without."""
    lexicon: Path | None = None
    """A file of respellings, with lines like `Nguyen = win`. They are added to any that the checkpoint carries."""
    speed: Speed = 1.0
    """From 0.5 to 2. The pitch stays as it is."""


def _cells(line: str, mark: str) -> list[str]:
    is_quoted = len(mark) == 1 and '"' in line and len(line) < csv.field_size_limit()
    cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True)) if is_quoted else line.split(mark)
    # Only a pair is quotation marks: one alone is part of the entry, as in 5".
    return [re.sub(r'^["“](.*)["”]$', r"\1", cell.strip()) for cell in cells]


def _entries(path: Path) -> list[tuple[str, list[object]]]:
    """Each entry's place in the file, and its cells."""
    lines = read_lines(path)
    if path.suffix.lower() == ".json":
        try:
            pairs = json.loads("\n".join(lines)).items()
        except (ValueError, AttributeError, RecursionError) as error:
            raise GepardError(f'{path} is not like {{"Nguyen": "win"}} ({first_line(error)}). Correct it.') from None
        return [(f"'{written[:40]}'", [written, said]) for written, said in pairs]
    # Excel writes the sep= line.
    kept = {f"line {n}": line for n, line in enumerate(lines, 1) if not re.fullmatch(r"[\s,;]*|\s*# .*|sep=.", line)}
    # What is in quotes may hold any of the marks.
    bare = [re.sub(r'"[^"]*"', "", line.strip()) for line in kept.values()]
    mark = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in bare))
    rows = [(place, _cells(line, mark)) for place, line in kept.items()]
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    columns = [next((header.index(name) for name in names if name in header), -1) for names in (_WRITTEN, _SPOKEN)]
    if -1 in columns:
        return [(place, list(filter(None, cells))) for place, cells in rows]
    named = [(place, dict(enumerate(cells)), any(cells[len(header) :])) for place, cells in rows[1:]]
    return [(place, [] if is_wider else [cells.get(column) for column in columns]) for place, cells, is_wider in named]


def read_lexicon(name: str | os.PathLike[str] | None) -> dict[str, str]:
    if name is None:
        return {}
    path = Path(name).expanduser()
    require(path.is_file(), f"lexicon={name} does not exist. Give the path of a text file.")
    require(path.stat().st_size <= MAX_LEXICON_BYTES, f"lexicon={name} is over 2 MB. Keep the entries that you need.")
    respellings: dict[str, str] = {}
    for place, cells in _entries(path):
        texts = [" ".join(cell.split()) for cell in cells if isinstance(cell, str) and cell.strip()]
        is_pair = len(cells) == len(texts) == 2 and all(map(str.isprintable, texts))
        require(is_pair, f"{path}, {place}: this is not a word and its respelling. {_FIX}")
        written, said = texts
        require(
            len(tokens(written)) <= LONGEST_ENTRY and max(map(len, texts)) <= _LONGEST_RESPELLING,
            f"{path}, {place}: this is over {LONGEST_ENTRY} words or {_LONGEST_RESPELLING} characters. Split it.",
        )
        require(
            respellings.setdefault(written, said) == said, f"{path}, {place}: '{written}' is there twice. Keep one."
        )
    require(respellings, f"lexicon={name} holds no entries. {_FIX}")
    return respellings


def reader_for(
    model: GepardConfig, normalise: bool | str | None = None, respellings: dict[str, str] | None = None
) -> Reader:
    """What is given overrules what the checkpoint remembers."""
    # true says that it normalises, and leaves the language as it was trained.
    normalise = (model.normalise or normalise) if normalise in (None, True) else normalise
    reader = Reader.of(normalise or False, model.language, model.lexicon | (respellings or {}))
    return replace(reader, longest=model.longest_text)
