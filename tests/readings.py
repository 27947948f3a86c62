"""Scoring the normaliser on model-written lines, each with the readings that its author accepts."""

import json
import re

from gepard_train import normalise

_LEFT_OVER = re.compile(r"""[^\w\s.,!?;:'"‘’“”()…–—-]|[\d_]""")


def _letters(text):
    return re.sub(r"[\W_]", "", text.lower())


def _pattern(reading):
    """Braces hold alternatives: "{one|a} hundred {and|} five"."""
    parts = re.split(r"\{([^{}]*)\}", reading)
    return "".join(f"(?:{'|'.join(map(_letters, part.split('|')))})" for part in parts)


def is_right(line, said):
    if line["kind"] == "prose":
        return said == line["text"]
    return not _LEFT_OVER.search(said) and any(re.fullmatch(_pattern(one), _letters(said)) for one in line["readings"])


def mistakes(path):
    """The lines that come out wrong, each with what was said, and how many lines there are."""
    lines = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    return [line | {"said": said} for line in lines if not is_right(line, said := normalise(line["text"]))], len(lines)
