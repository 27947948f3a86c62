"""What the columns of a file without a header hold."""

import re
from collections import Counter
from pathlib import Path

from rapidfuzz import fuzz

from gepard_train.errors import GepardError

_FEW_ROWS = 10
_LANGUAGE = re.compile(r"[A-Za-z]{2,3}([-_][A-Za-z]{2,4})?|\d+")


def _mostly(flags: list[bool]) -> bool:
    return sum(flags) > 0.6 * len(flags)


def _looks_like_speakers(names: list[str], texts: list[str]) -> bool:
    if not _mostly([0 < len(name.split()) <= 3 and name[-1] not in ".!?,。" for name in names]):
        return False
    if _mostly([bool(re.fullmatch(r"\d+[.,]\d+", name)) for name in names]):  # Durations.
        return False
    if len(set(names)) < len(set(texts)) and len(set(names)) <= (len(names) + 1) // 2:
        return True
    if len(names) > _FEW_ROWS:
        return False
    # Too few rows to repeat: one word beside a sentence will do, unless it is a number that the other spells out.
    return _mostly(
        [
            n.isascii() and n[:1].isalpha() and " " not in n and t.count(" ") >= 2
            for n, t in zip(names, texts, strict=True)
        ]
    )


def _of_three(rows: list[list[str]]) -> list[str] | None:
    second, third = [row[1] for row in rows], [row[2] for row in rows]
    if _mostly([not cell for cell in second]):
        return ["audio", "skip", "text"]
    if _mostly([not b or fuzz.ratio(a.casefold(), b.casefold()) >= 60 for a, b in zip(second, third, strict=True)]):
        return ["audio", "raw", "text"]
    speaker_first, speaker_last = _looks_like_speakers(second, third), _looks_like_speakers(third, second)
    if speaker_first == speaker_last:
        return None
    return ["audio", "speaker", "text"] if speaker_first else ["audio", "text", "speaker"]


def guess_columns(rows: list[list[str]], delimiter: str, path: Path) -> list[str]:
    """`raw` is LJSpeech's middle column, which serves where the normalised one is empty."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    width = max(widths, key=lambda width: (widths[width], -width), default=2)
    usual = [row for row in rows if len(row) == width]
    guess = None
    if width == 2:
        guess = ["audio", "text"]
    elif width == 3 and delimiter in "|\t":
        guess = _of_three(usual)
    elif width == 4 and delimiter == "|" and _mostly([bool(_LANGUAGE.fullmatch(row[2])) for row in usual]):
        guess = ["audio", "speaker", "skip", "text"]
    if guess is None:
        raise GepardError(
            f"{path} has no header, and its {width} columns are ambiguous: '{delimiter.join(usual[0])[:120]}'. Say "
            "what each holds with columns=, such as columns=audio,speaker,text or columns=audio,skip,text."
        )
    return guess
