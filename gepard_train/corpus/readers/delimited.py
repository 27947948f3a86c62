"""Splitting lines into cells, so that one bad quote costs no other row."""

import csv
import re
from collections.abc import Iterator

DELIMITERS = "|\t,;"
_LONGEST_CELL_LINES = 30


def _strict(text: str, delimiter: str) -> list[str] | None:
    try:
        rows = list(csv.reader([text], delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error:
        return None
    return rows[0] if len(rows) == 1 else None


def _cell_by_cell(line: str, delimiter: str) -> list[str]:
    """For a line that is not valid CSV: cells that are properly quoted lose their quotes, the others keep them."""
    cell = re.compile(rf' *"((?:[^"]|"")*)" *(?:{re.escape(delimiter)}|$)|([^{re.escape(delimiter)}]*).?')
    cells, position = [], 0
    while position < len(line) and (match := cell.match(line, position)):
        cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
        position = match.end()
    return cells


def cells_of(line: str, delimiter: str, literal: bool = False) -> list[str]:
    # A pipe file's quotes are the transcript's own, unless a program has quoted the file's name as well.
    if literal or '"' not in line or (delimiter == "|" and not line.lstrip().startswith('"')):
        return line.split(delimiter)
    return _strict(line, delimiter) or _cell_by_cell(line, delimiter)


def rows_of(
    lines: list[str], start: int, delimiter: str, literal: bool, is_row: "re.Pattern[str]"
) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells. A quoted cell may run over several lines, but never over one that `is_row`."""
    position = start
    while position < len(lines):
        line, first = lines[position], position
        position += 1
        cells = cells_of(line, delimiter, literal)
        if not literal and delimiter != "|" and line.count('"') % 2 and _strict(line, delimiter) is None:
            for last in range(position, min(position + _LONGEST_CELL_LINES, len(lines))):
                if is_row.search(lines[last]):
                    break
                if joined := _strict(" ".join(lines[first : last + 1]), delimiter):
                    cells, position = joined, last + 1
                    break
        if any(cell.strip() for cell in cells):
            yield first + 1, [cell.strip() for cell in cells]
