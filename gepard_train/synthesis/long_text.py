"""Speaking texts of any length into WAV files, with no more in memory than a few batches."""

import wave
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gepard_train import console, files
from gepard_train.audio.writing import raw_bytes
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.synthesis import joins
from gepard_train.synthesis.api import BATCH_SIZE, Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.inputs import Speaker
from gepard_train.synthesis.request import Request
from gepard_train.text.script import Line, utterances_of

# This many utterances are sorted by length and decoded together.
WINDOW = 8 * BATCH_SIZE


@dataclass(frozen=True)
class Written:
    seconds: float
    capped: list[tuple[str, int]]  # The utterances that did not stop by themselves, and their frames.


class Utterance(NamedTuple):
    spoken: str
    reference: str | Path | Speaker | None
    tag: str | None  # None is the model's own, and "" is no tag.


def speak_in_order(
    voice: Synthesiser, utterances: Sequence[Utterance], sampling: Sampling, seed: int | None
) -> Iterator[Request]:
    """Different voices share a batch. Utterance number i sounds as it would alone with `seed + i`."""
    prefix_of = lru_cache(WINDOW)(voice.reference_prefix)
    for start in range(0, len(utterances), WINDOW):
        if len(utterances) > BATCH_SIZE:
            console.say(f"Speaking: {start:,} of {len(utterances):,} utterances are done.")
        requests = [
            voice.request(spoken, prefix_of(reference), sampling, None if seed is None else seed + number, tag)
            for number, (spoken, reference, tag) in enumerate(utterances[start : start + WINDOW], start)
        ]
        voice.run(requests)
        yield from requests


def write_joined(
    voice: Synthesiser, finished: Iterator[Request], lines: Sequence[Line], speed: float, path: Path
) -> Written:
    """Writes one script as a 16-bit WAV. It takes one of `finished` for each utterance."""
    capped = []

    def clips() -> Iterator[np.ndarray]:
        for spoken, request in zip(utterances_of(lines), finished, strict=False):
            if not request.stopped:
                capped.append((spoken, len(request.frames)))
            yield voice.codec.decode(request.codes)

    with files.atomic_file(path) as scratch, scratch.open("wb") as file, wave.open(file, "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for audio in joins.joined(lines, clips(), speed):
            sound.writeframes(raw_bytes(audio, "PCM_16"))
        return Written(sound.getnframes() / SAMPLE_RATE, capped)
