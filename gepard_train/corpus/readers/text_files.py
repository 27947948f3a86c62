"""Text as people save it: any common encoding, any line ending."""

import codecs
import re
from pathlib import Path

from gepard_train.errors import GepardError, require

MAX_BYTES = 2 << 30
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LINE_END = re.compile(r"\r*\n|\r")


def _wide_encoding(raw: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    head = raw[:4_096].rstrip(b"\0")
    if head.count(0) > len(head) // 8:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return None


def _narrow_line(line: bytes, path: Path, number: int) -> str:
    """Line by line, because a file that two programs have written to can hold both encodings."""
    try:
        return line.decode("utf-8")
    except UnicodeDecodeError:
        # Western languages never run four accented letters together; Cyrillic, Arabic and CJK code pages always do.
        if not re.search(rb"[\x81\x8d\x8f\x90\x9d]|[\xa1-\xff]{4}|(?:[\x82\x83][\x40-\xfc]){3}", line):
            return line.decode("cp1252")
    raise GepardError(
        f"{path}, line {number}: the text is not UTF-8, UTF-16 or Windows-1252. Save the file as UTF-8, or name its "
        "encoding, as in encoding=cp1251 or encoding=gbk."
    )


def split_lines(raw: bytes, path: Path, encoding: str | None = None) -> list[str]:
    encoding = _wide_encoding(raw) or encoding
    if encoding is None:
        lines = re.split(_LINE_END.pattern.encode(), raw.removeprefix(codecs.BOM_UTF8))
        decoded = [_narrow_line(line, path, number) for number, line in enumerate(lines, 1)]
    else:
        try:
            decoded = _LINE_END.split(raw.decode(encoding))
        except UnicodeError as error:
            raise GepardError(
                f"{path} is not valid {encoding} text. Save it as UTF-8, or correct encoding=."
            ) from error
    return [line.lstrip("\ufeff").rstrip("\x1a\0") for line in decoded]


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over 2 GB. Split it, or convert it to Parquet.")
    return split_lines(path.read_bytes(), path, encoding)


def numbered_lines(path: Path, encoding: str | None = None) -> list[tuple[int, str]]:
    """Without the blank ones."""
    return [(number, line.strip()) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip()]
