"""Checking what a caller asks to hear, before any model loads."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from gepard_train.audio import levels
from gepard_train.audio.reading import BadAudio, read_recording
from gepard_train.errors import GepardError, require
from gepard_train.fsq import SAMPLE_RATE

MAX_CHARACTERS = 1_000
# Training crops references to 15 s, so more is of no use to the model.
REFERENCE_SECONDS = 15


def checked_text(text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise GepardError(f"There is nothing to say: the text is {text!r}. Give some words.")
    require(
        len(text) <= MAX_CHARACTERS,
        f"The text has {len(text):,} characters, and one utterance takes at most {MAX_CHARACTERS:,}. "
        "Split it into sentences.",
    )
    require(
        all(unicodedata.category(character) != "Cs" for character in text),
        "The text is not valid Unicode. Check the terminal's or the file's encoding.",
    )
    return text


def reference_audio(path: str | os.PathLike[str]) -> np.ndarray:
    file = Path(path).expanduser()
    require(file.is_file(), f"The reference {path} does not exist. Give the path of an audio file.")
    try:
        samples = read_recording(file, max_seconds=3_600).samples[: REFERENCE_SECONDS * SAMPLE_RATE]
    except BadAudio as error:
        raise GepardError(f"The reference {path} cannot be used: {error}.") from error
    require(
        not levels.is_silent(samples) and len(samples) >= SAMPLE_RATE // 4,
        f"The reference {path} is silent or under a quarter of a second. Give 3 to 15 seconds of speech.",
    )
    return samples
