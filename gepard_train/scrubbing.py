"""Taking what tells of its owner's machine or accounts out of metadata, which is published with the model."""

import os
import re
from collections.abc import Collection
from typing import Any

from gepard_train import hub

TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_PRIVATE_KEY = re.compile(r"(^|[_-])(token|secret|password|api_?key|host_?name|user_?name|cwd)$", re.IGNORECASE)
_ROOT = r"(?:~[\w.-]*|\.{0,2}|[A-Za-z]:)[/\\]"
# A path inside other text, such as a command line.
_EMBEDDED_PATH = re.compile(rf"""(?:(?<=[\s="'(,\[])|file://){_ROOT}(?:[^\s/\\"',]+[/\\]+)*(?=[^\s/\\])""")
_URL_SECRETS = re.compile(r"(?<=://)[^/@\s]+@")


def is_path(text: str) -> bool:
    """A bare `a/b` is taken for a Hub name, unless `a` is a folder here."""
    if re.match(_ROOT, text):
        return True
    if "/" not in text or "://" in text or hub.is_hub_name(text[:255]):
        return False
    return not re.search(r"\s", text) or os.path.isdir(text.partition("/")[0])


def scrubbed_text(text: str) -> str:
    """Each path is cut to its last part."""
    text = _URL_SECRETS.sub("", TOKEN.sub("[removed]", text))
    return re.split(r"[/\\]", text.rstrip("/\\"))[-1] if is_path(text) else _EMBEDDED_PATH.sub("", text)


def scrubbed(value: Any, without: Collection[str] = ()) -> Any:
    if isinstance(value, dict):
        kept = (key for key in value if key not in without and not _PRIVATE_KEY.search(key))
        return {scrubbed_text(key): scrubbed(value[key], without) for key in kept}
    if isinstance(value, list):
        return [scrubbed(item, without) for item in value]
    return scrubbed_text(value) if isinstance(value, str) else value


def without_private_keys(tree: dict[str, Any]) -> dict[str, Any]:
    """For settings that resuming compares: it passes over a missing key, and would refuse a changed one."""
    return {
        key: without_private_keys(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if isinstance(value, dict) or scrubbed(value) == value
    }
