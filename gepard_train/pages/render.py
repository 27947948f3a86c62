"""Filling a template. Everything is escaped, so a transcript stays text."""

import base64
import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from gepard_train import files

TEMPLATES = Path(__file__).with_name("templates")
# The reports' only script. Their content security policy names it by its hash, so that no other can run.
SCRIPT = (TEMPLATES / "one_player.js").read_text(encoding="utf-8")
SCRIPT_SOURCE = f"'sha256-{base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()}'"
_OPENING = re.compile(r"((?:Better|Worse|Not known|No clear \w+)\b)?(.*)", re.DOTALL)


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _sentences(verdict: str) -> list[tuple[str, str]]:
    """Each sentence's opening words, if they give an outcome, and the rest of it."""
    return [_OPENING.findall(sentence)[0] for sentence in re.split(r"(?<=\.) (?=[A-Z])", verdict)]


@cache
def environment(*folders: Path) -> Environment:
    """Templates in `folders` can use the parts that the reports share."""
    loader = FileSystemLoader([*folders, TEMPLATES])
    made = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    made.filters["sentences"] = _sentences
    made.globals |= {"script": SCRIPT, "script_source": SCRIPT_SOURCE}
    return made


def html(template: str, **context: Any) -> str:
    return environment().get_template(template).render(**context)


def write(path: Path, template: str, **context: Any) -> None:
    files.write_text(path, html(template, **context))
