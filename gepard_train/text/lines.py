"""Text as people save it: any common encoding, any line ending."""

import gzip
import re
import zlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import chardet

from gepard_train import console
from gepard_train.errors import GepardError, first_line, require

MAX_BYTES = 2 << 30
# What editors and spreadsheets save. Offered every encoding that it knows, chardet is more often wrong.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (874, *range(1250, 1259))),
    *("cp932", "cp949", "gb18030", "big5hkscs"),
)
# The commonest code page by far. On one Western sentence, chardet often rates it at only half of some other; on a
# sentence that really is in another, at a third or less.
_PRIORS: dict[str | None, float] = {"Windows-1252": 2.4}
_LINE_END = re.compile(r"\r*\n|\r")
# What `surrogateescape` leaves for a byte that is not UTF-8.
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")


def content_of(path: Path, most_bytes: int) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            # In steps, since a read of the whole limit would set that much memory aside.
            blocks, left = [], most_bytes
            while left and (block := file.read(min(left, 1 << 24))):
                blocks.append(block)
                left -= len(block)
            return b"".join(blocks)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise GepardError(f"{path} cannot be unpacked ({first_line(error)}). Copy it again.") from error


def _utf_8_lines(raw: bytes) -> list[str]:
    return _LINE_END.split(raw.decode("utf-8-sig", "surrogateescape"))


def _bytes_of(line: str) -> bytes:
    return line.encode("utf-8", "surrogateescape")


def _other_lines(raw: bytes) -> bytes:
    """Those that are not UTF-8. A file that two programs have written to can hold both kinds."""
    return b"\n".join(_bytes_of(line) for line in _utf_8_lines(raw) if _NOT_UTF_8.search(line))


def _detect(sample: bytes) -> str | None:
    """None for bytes that are not text."""
    if not sample:
        return "utf-8"
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_ENCODINGS)
    return max(guesses, key=lambda guess: guess["confidence"] * _PRIORS.get(guess["encoding"], 1))["encoding"]


def _is_wide(raw: bytes) -> bool:
    """UTF-16 or UTF-32, in which a line does not end at a single byte."""
    return b"\0" in raw[:4_096].rstrip(b"\0") or raw.startswith((b"\xff\xfe", b"\xfe\xff"))


@cache
def _tell(place: Path, encoding: str) -> None:
    console.say(f"Reading {place} as {encoding}. If its letters come out wrong, name the right one with encoding=.")


def code_page_of(paths: Iterable[Path], place: Path) -> str | None:
    """Of many short files together, since one sentence is too little to tell it by. None if they need none."""
    sample = b"\n".join(
        filter(None, (_other_lines(raw) for path in paths if not _is_wide(raw := content_of(path, 1 << 20))))
    )
    if encoding := _detect(sample) if sample else None:
        _tell(place, encoding)
    return encoding


def split_lines(raw: bytes, path: Path, encoding: str | None = None, code_page: str | None = None) -> list[str]:
    """`encoding` is that of the whole file, and `code_page` that of its lines that are not UTF-8."""
    try:
        if _is_wide(raw):
            encoding = _detect(raw) or encoding or "text"
        if encoding:
            lines = _LINE_END.split(raw.decode(encoding))
        else:
            other = _other_lines(raw)
            encoding = code_page or _detect(other) or "text"
            lines = _utf_8_lines(raw)
            if other:
                lines = [_bytes_of(line).decode(encoding) if _NOT_UTF_8.search(line) else line for line in lines]
            if other and not code_page:
                _tell(path, encoding)
    except (UnicodeError, LookupError) as error:
        raise GepardError(
            f"{path} cannot be read as {encoding}. Save it as UTF-8, or name its encoding, as in encoding=cp1251."
        ) from error
    return [line.lstrip("\ufeff").rstrip("\x1a\0") for line in lines]


def read_lines(path: Path, encoding: str | None = None, code_page: str | None = None) -> list[str]:
    too_large = f"{path} is over 2 GB. Split it, or convert it to Parquet."
    require(path.stat().st_size <= MAX_BYTES, too_large)
    raw = content_of(path, MAX_BYTES + 1)
    require(len(raw) <= MAX_BYTES, too_large)
    return split_lines(raw, path, encoding, code_page)
