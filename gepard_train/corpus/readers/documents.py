"""The words of documents and the cells of spreadsheets, without their formatting."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gepard_train.corpus.readers import delimited
from gepard_train.corpus.readers.clip import clean
from gepard_train.corpus.readers.text_files import is_text, read_lines, suffix_of
from gepard_train.errors import GepardError, first_line, require

ENDINGS = (".md", ".markdown", ".docx", ".odt", ".rtf", ".epub", ".html", ".htm", ".pdf")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_BYTES = 64 << 20
# Pictures make a document large, so the limit on its file is higher than that on its text.
_MOST_UNPACKED = 1 << 30
_BLOCKS = ("p", "h1", "h2", "h3", "h4", "h5", "h6", "li", "td", "th", "br", "div", "pre", "text:p", "text:h")
# Text for programs, whose syntax would be taken for the user's spelling.
_STRUCTURED = re.compile(r'\s*(\{\s*"|\[\s*[{"]|<[?!]?\w[^>]*>\s*<|#!)')
_FOR_PROGRAMS = (".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".log", ".py", ".sh", ".tex")


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        size = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as packed:
                size = sum(member.file_size for member in packed.infolist())
        require(size <= _MOST_UNPACKED, f"{path} holds over 1 GB. Save it as plain text, or as CSV.")
        yield
    except GepardError:
        raise
    except Exception as error:  # Each library raises its own types, and plain ones, on a damaged file.
        raise GepardError(f"{path} cannot be read ({first_line(error)}). Save it as plain text, or as CSV.") from error


def _cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # A sheet keeps 7 as 7.0.
        return str(int(value))
    return str(value.total_seconds()) if isinstance(value, datetime.timedelta) else clean(str(value))


def sheets_of(path: Path) -> list[list[list[str]]]:
    from python_calamine import CalamineWorkbook

    with _opening(path), CalamineWorkbook.from_path(path) as book:
        sheets = (book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names)
        return [[list(map(_cell, row)) for row in rows] for rows in sheets]


def _paragraphs(markup: str | bytes) -> list[str]:
    from lxml import html

    root = html.document_fromstring(markup, html.HTMLParser(encoding="utf-8"))
    for element in list(root.iter("head", "script", "style", "rt", "office:annotation", "text:note")):
        element.drop_tree()
    for element in root.iter("text:s", "text:tab", "text:line-break"):
        element.text = " "
    for element in root.iter(*_BLOCKS):
        element.text, element.tail = f"\u2029{element.text or ''}", f"\u2029{element.tail or ''}"
    return list(filter(None, map(clean, root.text_content().split("\u2029"))))


def _lines(path: Path, encoding: str | None) -> list[str]:
    suffix = suffix_of(path)
    if suffix == ".docx":
        import docx
        from docx.oxml.ns import qn

        # Also the paragraphs in tables, where scripts are often kept.
        return [paragraph.text for paragraph in docx.Document(str(path)).element.body.iter(qn("w:p"))]
    if suffix == ".pdf":
        import pypdf

        text = "\n".join(page.extract_text() for page in pypdf.PdfReader(path).pages)
        return re.sub(r"(?<=[^\W\d])-\n(?=[a-zß-ÿ])", "", text).split("\n")
    if suffix in (".odt", ".epub"):
        with zipfile.ZipFile(path) as packed:
            parts = [name for name in packed.namelist() if name.endswith(("html", ".htm")) or name == "content.xml"]
            return [line for name in sorted(parts) for line in _paragraphs(packed.read(name))]
    if suffix in SPREADSHEETS:
        return [cell for rows in sheets_of(path) for row in rows for cell in row]
    lines = read_lines(path, encoding)
    if suffix == ".rtf":
        from striprtf.striprtf import rtf_to_text

        return rtf_to_text("\n".join(lines)).split("\n")
    if suffix in (".md", ".markdown"):
        from markdown_it import MarkdownIt

        return _paragraphs(MarkdownIt().enable("table").render("\n".join(map(clean, lines))).encode() + b"<p>")
    if suffix in (".html", ".htm"):
        return _paragraphs("\n".join(map(clean, lines)).encode())
    if suffix in (".csv", ".tsv"):
        head = next(filter(None, lines), "")
        # Without a header that says otherwise, commas are the sentences' own.
        mark = next((one for one in "\t;," if re.fullmatch(rf'[\w "]*({one}[\w "]*)+', head)), "\t")
        return [cell for line in lines for cell in delimited.cells_of(line, mark)]
    return lines


def is_document(path: Path) -> bool:
    """Whether it is a text for people to read, whatever its ending."""
    suffix = suffix_of(path)
    if suffix in (*ENDINGS, *SPREADSHEETS):
        return True
    if suffix in _FOR_PROGRAMS or path.stat().st_size > MAX_BYTES or not is_text(path):
        return False
    text = " ".join(read_lines(path))
    return any(map(str.isalpha, text)) and not _STRUCTURED.match(text)


def read_document(path: Path, encoding: str | None = None) -> list[str]:
    """Its lines or, where it has formatting, its paragraphs."""
    with _opening(path):
        lines = _lines(path, encoding)
    require(sum(map(len, lines)) <= MAX_BYTES, f"{path} holds over 64 MB of text. Keep the part that was recorded.")
    return lines
