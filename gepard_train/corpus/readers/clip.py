"""What every reader yields."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\ufeff]")
# The scripts that are written without spaces: Thai, Lao, Myanmar, Khmer, kana and Han, and their punctuation.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uff60"


@dataclass(frozen=True)
class Passage:
    """A line or a paragraph of a text that has no times."""

    file: str
    line: int
    text: str
    speaker: str | None = None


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
    channel: int | None = None  # From 0. None takes them all.
    is_speaker_guessed: bool = False  # From a folder's name, which may be that of a session and not of a person.
    tokens: np.ndarray | None = None  # [8, T], for a row that comes tokenised
    dnsmos: float | None = None  # The score that such a row brings with it.
    problem: tuple[str, str] | None = None  # A reason to count by, and this row's details.
    passages: tuple[Passage, ...] = ()  # Its text as its own transcript file has it.
    is_cut: bool = False  # By us, out of a longer recording, which may hold other voices.
    is_transcribed: bool = False  # By us.
    # What proofreading and the transcript check add.
    text_as_read: str | None = None
    audio_digest: str | None = None  # Of audio that is not a file, which cannot be read again later.
    is_proofread: bool = False
    has_edited_speaker: bool = False
    heard: str | None = None
    disagreement: float | None = None

    def rejected(self, reason: str, detail: str) -> "Clip":
        return self if self.problem else replace(self, problem=(reason, detail))


@dataclass(frozen=True)
class Unaligned:
    """Whole recordings, and a text that may hold their words in any order."""

    recordings: list[Clip]
    passages: list[Passage]


@dataclass(frozen=True)
class Part:
    """Some rows of a source, which another machine can read by itself."""

    identity: str  # It changes when the rows may have.
    read: Callable[[], Iterable[Clip]]


@dataclass
class Reading:
    layout: str
    clips: Iterable[Clip]
    count: int | None
    notes: list[str] = field(default_factory=list)
    codec_id: str | None = None  # If the source is tokenised and says by what.
    # What a recogniser has to hear before it gives clips.
    unaligned: list[Unaligned] = field(default_factory=list)
    untranscribed: list[Clip] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)  # Each file that gave no row, with the reason.
    # The same rows, where the source is in shards. They lack the labels that the user gave.
    parts: Callable[[], list[Part]] | None = None


def joined_words(first: str, second: str) -> str:
    return first + ("" if re.fullmatch(f"[{UNSPACED}]{{2}}", first[-1:] + second[:1]) else " ") + second


def clean(text: str) -> str:
    """Only what no one can see changes: white space, control codes, and how accents are composed."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", text)).split())
