"""Filling a template. Everything is escaped, so a transcript stays text."""

import base64
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from gepard_train import files

TEMPLATES = Path(__file__).with_name("templates")


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@cache
def environment(*folders: Path) -> Environment:
    """Templates in `folders` can use the parts that the reports share."""
    loader = FileSystemLoader([*folders, TEMPLATES])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)


def html(template: str, **context: Any) -> str:
    return environment().get_template(template).render(**context)


def write(path: Path, template: str, **context: Any) -> None:
    files.write_text(path, html(template, **context))
