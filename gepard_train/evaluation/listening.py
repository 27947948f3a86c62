"""The judges, behind one call: sounds in, what was heard out. Evaluation and DPO's scoring both use it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

from gepard_train.audio import levels
from gepard_train.audio.codecs import Codec
from gepard_train.audio.quality import Dnsmos
from gepard_train.audio.reading import read_recording
from gepard_train.audio.recogniser import Recogniser
from gepard_train.audio.similarity import speaker_encoder
from gepard_train.evaluation.config import Judges
from gepard_train.evaluation.voices import Voice
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.settings import Precision

# Two batches are in memory at a time: one is being decoded while the other is heard.
BATCH = 8
_SHORTEST_TO_COMPARE = 0.2
Sound = np.ndarray | Path  # Codes, or a recording.


@dataclass(frozen=True)
class Heard:
    text: str
    seconds: float
    leading_silence: float
    speech_seconds: float
    similarity: float | None = None
    quality: float | None = None


def audio_of(sound: Sound, codec: Codec) -> np.ndarray:
    return read_recording(sound).samples if isinstance(sound, Path) else codec.decode(sound)


class Listener:
    """Making one loads the judges, so make it before anything expensive."""

    def __init__(
        self,
        judges: Judges,
        language: str,
        codec: Codec,
        device: torch.device,
        quality: bool = False,
        precision: Precision = "auto",
    ) -> None:
        self._codec, self.language = codec, language
        self._quality = Dnsmos() if quality else None
        self._recogniser = Recogniser(judges.recogniser, language, device, precision)
        self._speakers = speaker_encoder(judges.speaker, device) if judges.speaker else None
        self._voice_embedding = cache(self._embed_voice)

    def listen_for(self, language: str) -> None:
        if language != self.language:
            self._recogniser.listen_for(language)
            self.language = language

    def _embed_voice(self, voice: Voice) -> np.ndarray:
        assert self._speakers is not None
        return self._speakers.embed(voice.audio(self._codec))

    def _measured(self, audio: np.ndarray, text: str, voice: Voice | None, rate_quality: bool) -> Heard:
        seconds, (start, end) = len(audio) / SAMPLE_RATE, levels.speech_span(audio)
        similarity = None
        if self._speakers and voice and seconds >= _SHORTEST_TO_COMPARE:
            similarity = float(self._speakers.embed(audio) @ self._voice_embedding(voice))
        quality = self._quality.rate(audio) if self._quality and rate_quality else None
        return Heard(text, seconds, start / SAMPLE_RATE, (end - start) / SAMPLE_RATE, similarity, quality)

    def hear(
        self, sounds: Sequence[Sound], voices: Sequence[Voice | None], rate_quality: bool = False
    ) -> Iterator[tuple[int, Heard]]:
        """Yields each sound's index with its result, in no fixed order. `voices` are what to compare them with."""
        # Whisper decodes a batch for as long as its longest clip takes.
        order = sorted(range(len(sounds)), key=lambda n: len(s) if isinstance(s := sounds[n], np.ndarray) else 0)
        batches = [order[start : start + BATCH] for start in range(0, len(order), BATCH)]

        def decoded(batch: list[int]) -> list[np.ndarray]:
            return [audio_of(sounds[number], self._codec) for number in batch]

        with ThreadPoolExecutor(1) as decoder:
            upcoming = decoder.submit(decoded, batches[0] if batches else [])
            for batch, following in zip(batches, [*batches[1:], []], strict=False):
                clips, upcoming = upcoming.result(), decoder.submit(decoded, following)
                for number, audio, text in zip(batch, clips, self._recogniser.transcribe(clips, BATCH), strict=True):
                    yield number, self._measured(audio, text, voices[number], rate_quality)
