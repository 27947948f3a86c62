"""A user's names and jargon, which a recogniser cannot be expected to spell."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from gepard_train.errors import require
from gepard_train.text.lines import read_lines
from gepard_train.text.normalising import LONGEST_ENTRY, tokens
from gepard_train.text.spoken_words import words
from gepard_train.text.wer import character_disagreement

MAX_BYTES = 2_000_000
_LONGEST = 200
_FIX = "Write one term on each line. A respelling may follow it, like: Nguyen = win"
# What is heard for a term may have twice its letters, and these more: "AWS" can be written "a double you ess".
_SPARE_LETTERS = 8


def read_terms(path: str | os.PathLike[str], key: str) -> dict[str, str | None]:
    """Each term with its respelling, in the file's order. `key` is the setting that named the file."""
    file = Path(path).expanduser()
    require(file.is_file(), f"{key}={path} does not exist. Give a text file with one term on each line.")
    require(file.stat().st_size <= MAX_BYTES, f"{key}={path} is over 2 MB. Keep the terms that you need.")
    terms: dict[str, str | None] = {}
    for number, line in enumerate(read_lines(file), 1):
        cells = [_cell(cell) for cell in re.split("\t| = ", line) if cell.strip()]
        if not cells or line.lstrip().startswith("# "):
            continue
        place = f"{file}, line {number}"
        is_entry = len(cells) <= 2 and all(any(map(str.isalnum, cell)) and min(cell) >= " " for cell in cells)
        require(is_entry, f"{place}: this is not a term. {_FIX}")
        term, respelling = cells[0], cells[1] if len(cells) == 2 else None
        require(
            len(tokens(term)) <= LONGEST_ENTRY and max(map(len, cells)) <= _LONGEST,
            f"{place}: this is over {LONGEST_ENTRY} words or {_LONGEST} characters. {_FIX}",
        )
        terms[term] = terms.get(term) or respelling
        require(respelling in (None, terms[term]), f"{place}: '{term}' has another respelling above. Keep one.")
    require(terms, f"{key}={path} holds no terms. {_FIX}")
    return terms


def _cell(written: str) -> str:
    """A spreadsheet puts quotes around a cell that holds a comma."""
    cell = " ".join(written.split())
    return cell[1:-1].replace('""', '"') if len(cell) > 2 and cell[0] == cell[-1] == '"' else cell


class Terms:
    """Compares a transcript with what was heard, whatever the recogniser made of the terms in it."""

    def __init__(self, terms: Mapping[str, str | None], language: str = "en") -> None:
        self._language = language
        # By its words, the most letters that may be heard for a term.
        self._allowed: dict[tuple[str, ...], int] = defaultdict(int)
        for term, respelling in terms.items():
            if own := tuple(words(term, language)):
                letters = max(len("".join(own)), len(respelling or ""))
                # "Nguyen's" is compared as "nguyens".
                for form in (own, (*own[:-1], own[-1] + "s")):
                    self._allowed[form] = max(self._allowed[form], 2 * letters + _SPARE_LETTERS)
        self._lengths = sorted({len(term) for term in self._allowed}, reverse=True)

    def _among(self, said: list[str]) -> Iterator[tuple[str, ...]]:
        place = 0
        while place < len(said):
            runs = (tuple(said[place : place + length]) for length in self._lengths)
            term = next((run for run in runs if run in self._allowed), ())
            if term:
                yield term
            place += len(term) or 1

    def _respelt(self, found: list[str], term: tuple[str, ...]) -> Iterator[list[str]]:
        """Every way to put the term in place of a run of words that is short enough to have been it."""
        for start in range(len(found)):
            for end in range(start + 1, len(found) + 1):
                if sum(map(len, found[start:end])) > self._allowed[term]:
                    break
                yield [*found[:start], *term, *found[end:]]

    def disagreement(self, text: str, heard: str) -> float:
        """As `character_disagreement`. A term still counts if nothing, or far too much, was heard in its place."""
        plain = character_disagreement(text, heard, self._language)
        said = words(text, self._language) if plain and self._allowed else []
        if not (terms := list(self._among(said))):
            return plain
        expected, found = " ".join(said), words(heard, self._language)
        for term in terms:
            options = [found, *self._respelt(found, term)]
            found = min(options, key=lambda option: Levenshtein.distance(expected, " ".join(option)))
        return min(plain, character_disagreement(expected, " ".join(found), self._language))
