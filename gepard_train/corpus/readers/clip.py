"""What every reader yields."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\ufeff]")


@dataclass(frozen=True)
class Clip:
    """A row of a source. A bad row is a Clip too, with its `problem`, so that none vanishes."""

    file: str  # Where the row was read: a manifest, or the audio itself.
    line: int | None
    id: str = ""
    text: str = ""
    speaker: str | None = None
    audio: Path | bytes | None = None
    start: float = 0.0
    end: float | None = None
    tokens: np.ndarray | None = None  # [8, T], for a row that comes tokenised
    problem: tuple[str, str] | None = None  # A reason to count by, and this row's details.
    # What proofreading and the transcript check add.
    text_as_read: str | None = None
    is_proofread: bool = False
    has_edited_speaker: bool = False
    heard: str | None = None
    disagreement: float | None = None

    def rejected(self, reason: str, detail: str) -> "Clip":
        return self if self.problem else replace(self, problem=(reason, detail))


@dataclass
class Reading:
    layout: str
    clips: Iterable[Clip]
    count: int | None
    notes: list[str] = field(default_factory=list)
    codec_id: str | None = None  # If the source is tokenised and says by what.


@dataclass(frozen=True)
class Untranscribed:
    """A source whose recordings have yet to be cut and transcribed."""

    recordings: list[Path]
    notes: list[str]


def clean(text: str) -> str:
    """Only what no one can see changes: white space, control codes, and how accents are composed."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", text)).split())
