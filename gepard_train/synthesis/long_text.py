"""Speaking texts of any length into WAV files, with no more in memory than a few batches."""

import wave
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gepard_train import console, files
from gepard_train.audio.writing import raw_bytes
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.synthesis import joins
from gepard_train.synthesis.api import BATCH_SIZE, Reference, Speech, Synthesiser

# This many utterances are sorted by length and decoded together.
WINDOW = 8 * BATCH_SIZE


@dataclass(frozen=True)
class Written:
    seconds: float
    capped: list[Speech]


def speak_in_order(
    voice: Synthesiser, utterances: Sequence[str], reference: Reference, seed: int | None, **options: Any
) -> Iterator[Speech]:
    """Utterance number i sounds as it would alone with `seed + i`."""
    codes = voice.reference_codes(reference)
    for start in range(0, len(utterances), WINDOW):
        if len(utterances) > BATCH_SIZE:
            console.say(f"Speaking: {start:,} of {len(utterances):,} utterances are done.")
        window = list(utterances[start : start + WINDOW])
        yield from voice.generate(window, codes, seed=None if seed is None else seed + start, **options)


def write_joined(voice: Synthesiser, speeches: Iterator[Speech], count: int, path: Path) -> Written:
    """Writes the next `count` utterances as one 16-bit WAV."""
    capped = []
    with files.atomic_file(path) as scratch, scratch.open("wb") as file, wave.open(file, "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for number, speech in enumerate(islice(speeches, count)):
            audio = voice.codec.decode(speech.codes.numpy())  # speech.audio would keep it.
            before = [joins.lead_in(audio[0])] if number else []
            after = [joins.lead_out(audio[-1])] if number < count - 1 else []
            sound.writeframes(raw_bytes(np.concatenate([*before, audio, *after]), "PCM_16"))
            capped += [] if speech.stopped else [speech]
        return Written(sound.getnframes() / SAMPLE_RATE, capped)
