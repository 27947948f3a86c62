"""Checking what a caller asks to hear, before any model loads."""

import codecs
import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gepard_train.audio import levels
from gepard_train.audio.reading import BadAudio, opened, to_recording
from gepard_train.corpus.readers.text_files import read_lines
from gepard_train.errors import GepardError, require
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.text.markup import check_breaks
from gepard_train.text.normalising import Reader
from gepard_train.text.script import Cuts, Line, script, utterances_of

MAX_CHARACTERS = 1_000
# Of a text that is split into utterances: about nine hours, which a WAV file can still hold.
MAX_LONG_CHARACTERS = 500_000
MAX_FILE_BYTES = 20_000_000
# Training crops references to 15 s, so more is of no use to the model.
REFERENCE_SECONDS = 15
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b]")
# Read as lines, these would be spoken with their ids, quotes and markup.
_NOT_PLAIN = (".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".docx", ".pdf", ".rtf", ".html", ".srt", ".vtt")


@dataclass(frozen=True)
class Speaker:
    """One that the checkpoint carries, in place of a reference."""

    name: str


def checked_text(text: object, most: int = MAX_CHARACTERS) -> str:
    if not isinstance(text, str) or not text.strip():
        raise GepardError(f"There is nothing to say: the text is {text!r}. Give some words.")
    require(
        len(text) <= most,
        f"The text has {len(text):,} characters, and one call takes at most {most:,}. Split it into parts.",
    )
    require(not _SURROGATE.search(text), "The text is not valid Unicode. Check the terminal's or the file's encoding.")
    return text


def checked_script(text: str, reader: Reader, cuts: Cuts) -> list[Line]:
    check_breaks(text)
    lines = script(text, reader, cuts)
    require(utterances_of(lines), f"There is nothing to say: {text[:80]!r} is only markup. Give some words.")
    return lines


def text_lines(name: Path, key: str, encoding: str | None = None) -> list[str]:
    """A plain text file's lines, blank ones included."""
    require(name.is_file(), f"{key}={name} does not exist. Give the path of a text file.")
    require(name.stat().st_size <= MAX_FILE_BYTES, f"{key}={name} is over 20 MB. Split it.")
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise GepardError(f"encoding={encoding} is not known. Give a name such as utf-8, cp1251 or gbk.") from None
    fix = "Save only the words to speak, as a .txt file."
    require(name.suffix.lower() not in _NOT_PLAIN, f"{key}={name} is not plain text. {fix}")
    lines = [unicodedata.normalize("NFC", line) for line in read_lines(name, encoding)]
    for number, line in enumerate(lines, 1):
        require(not _CONTROL.search(line), f"{name}, line {number}: this holds control codes, not text. {fix}")
    filled = [line.strip() for line in lines if line.strip()]
    is_table = len(filled) > 1 and any(all(mark in line for line in filled) for mark in "|\t")
    require(not is_table, f"{key}={name} is a table, whose ids would be spoken too. {fix}")
    require(filled, f"{key}={name} is empty. Write some words in it.")
    return lines


def spoken_lines(lines: list[str]) -> list[tuple[int, str]]:
    """With their numbers, and without blank lines and comments."""
    return [(n, line) for n, line in enumerate(lines, 1) if line.strip() and not line.lstrip().startswith("# ")]


def read_texts(name: Path, key: str, encoding: str | None = None) -> list[str]:
    """One text a line."""
    texts = []
    for number, line in spoken_lines(text_lines(name, key, encoding)):
        require(
            len(line) <= MAX_LONG_CHARACTERS,
            f"{name}, line {number}: a text has at most {MAX_LONG_CHARACTERS:,} characters. Split it.",
        )
        texts.append(" ".join(line.split()))
    require(texts, f"{key}={name} holds only comments. Write some words in it.")
    return texts


def reference_samples(audio: Path | bytes, name: object) -> np.ndarray:
    """Reads no more than is used, however long the recording is."""
    try:
        with opened(audio) as (rate, blocks):
            parts, wanted = [], REFERENCE_SECONDS * rate + rate // 10  # The resampler looks a little ahead.
            for block in blocks:
                parts.append(block[:wanted])
                if (wanted := wanted - len(block)) <= 0:
                    break
        recording = to_recording(np.concatenate(parts) if parts else np.zeros((0, 1), np.float32), rate)
    except BadAudio as error:
        raise GepardError(f"The reference {name} cannot be used: {error}.") from error
    samples = recording.samples[: REFERENCE_SECONDS * SAMPLE_RATE]
    require(
        len(samples) >= SAMPLE_RATE // 4 and not levels.is_silent(samples),
        f"The reference {name} is silent or under a quarter of a second. Give 3 to 15 seconds of speech.",
    )
    return samples


def reference_audio(path: str | os.PathLike[str]) -> np.ndarray:
    file = Path(path).expanduser()
    require(file.is_file(), f"The reference {path} does not exist. Give the path of an audio file.")
    return reference_samples(file, path)
