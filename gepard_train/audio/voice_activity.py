"""Telling speech from music and noise, with Silero's voice activity detector."""

from typing import NamedTuple

import numpy as np
import soxr
import torch

from gepard_train.fsq import SAMPLE_RATE

_RATE = 16_000
# Pauses of a second have ended a clip already, so a longer stretch without speech holds some other sound.
_LONGEST_GAP_SECONDS = 1.5
_MARGIN_SECONDS = 0.25
_SHORTEST_SPEECH_MS = 100


class Stretch(NamedTuple):
    start: int  # In samples.
    end: int
    is_speech: bool


class VoiceDetector:
    def __init__(self) -> None:
        # Importing it sets torch to one thread, for the whole process.
        threads = torch.get_num_threads()
        import silero_vad

        torch.set_num_threads(threads)
        self._model = silero_vad.load_silero_vad()
        self._find = silero_vad.get_speech_timestamps

    def stretches(self, samples: np.ndarray) -> list[Stretch]:
        """They cover the clip. One that is all speech, pauses and breaths included, is one stretch."""
        audio = soxr.resample(samples, SAMPLE_RATE, _RATE)
        # It misses quiet speech, so every clip is brought to one level.
        audio = torch.from_numpy(audio * (0.5 / max(float(np.abs(audio).max()), 1e-6)))
        found = self._find(audio, self._model, sampling_rate=_RATE, min_speech_duration_ms=_SHORTEST_SPEECH_MS)
        if not found:
            return [Stretch(0, len(samples), False)]
        edges = [0, *(span[side] * SAMPLE_RATE // _RATE for span in found for side in ("start", "end")), len(samples)]
        margin = round(_MARGIN_SECONDS * SAMPLE_RATE)
        stretches = []
        position = 0
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            if end - start > _LONGEST_GAP_SECONDS * SAMPLE_RATE:
                start = start + margin if start else 0
                end = end - margin if end < len(samples) else end
                stretches += [Stretch(position, start, True), Stretch(start, end, False)]
                position = end
        stretches.append(Stretch(position, len(samples), True))
        return [one for one in stretches if one.start < one.end]
