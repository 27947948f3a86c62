"""Telling what kind of text file something is, and reading its lines."""

from pathlib import Path

import chardet

from gepard_train.text.lines import code_page_of, content_of, read_lines, split_lines

__all__ = ["code_page_of", "is_text", "numbered_lines", "read_lines", "skimmed_lines", "split_lines", "suffix_of"]


def suffix_of(path: Path) -> str:
    """In lower case. A compressed file is of the kind that it holds."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_text(path: Path) -> bool:
    return chardet.detect(content_of(path, 4_096) or b" ")["encoding"] is not None


def skimmed_lines(path: Path, most_bytes: int) -> list[str]:
    """The start of a file, to tell what kind it is. Only its UTF-8 comes out right."""
    return split_lines(content_of(path, most_bytes), path, code_page="latin-1")


def numbered_lines(path: Path, encoding: str | None = None) -> list[tuple[int, str]]:
    """Without the blank ones."""
    return [(number, line.strip()) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip()]
