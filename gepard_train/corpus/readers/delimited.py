"""Splitting lines into cells, so that one bad quote costs no other row."""

import csv
import re
from collections.abc import Callable, Iterator

DELIMITERS = "|\t,;"
_LONGEST_CELL_LINES = 30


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
