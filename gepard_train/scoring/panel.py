"""The judges, behind one call. `score` is the one way in which training and evaluation judge what a model said."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch

from gepard_train.audio import delivery, levels
from gepard_train.audio.codecs import Codec
from gepard_train.audio.pronunciation import MODEL, Saying, WordFinder, distance
from gepard_train.audio.quality import Dnsmos
from gepard_train.audio.reading import read_recording
from gepard_train.audio.recogniser import Recogniser
from gepard_train.audio.similarity import speaker_encoder
from gepard_train.errors import require
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.scoring.config import Duration, Judges
from gepard_train.scoring.failures import CLEAN, Limits, faults
from gepard_train.settings import Precision
from gepard_train.synthesis.samples import Sample
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.text.sounds import Term, around, context
from gepard_train.text.wer import WordErrors, word_errors
from gepard_train.user_functions import UserFunction

# Two batches are in memory at a time: one is being decoded while the other is heard.
BATCH = 8
_SHORTEST_TO_COMPARE = 0.2


@dataclass(frozen=True)
class Score:
    """What the judges found in one sample."""

    heard: str
    seconds: float
    leading_silence: float = 0.0
    speech_seconds: float = 0.0
    similarity: float | None = None
    quality: float | None = None
    custom: dict[str, float] = field(default_factory=dict)  # By the name of the user's function.
    pause_seconds: float | None = None
    pitch_range: float | None = None
    term_distances: Sequence[float] = ()  # For each of the prompt's terms. Up to 1, it is said rightly.


@dataclass(frozen=True)
class JudgedClip:
    """What a user's reward or measure is given."""

    text: str
    audio: np.ndarray  # Mono float32.
    sample_rate: int
    seconds: float
    stopped: bool
    heard: str
    similarity: float | None


def audio_of(sample: Sample, codec: Codec) -> np.ndarray:
    return read_recording(sample.recording).samples if sample.recording else codec.decode(sample.codes)


def _value(function: UserFunction, clip: JudgedClip) -> float:
    value = function(clip)
    require(
        isinstance(value, Real | np.bool_) and math.isfinite(value),
        f"{function.name} returned {value!r} for '{clip.text}'. Make it return a finite number.",
    )
    return float(value)


class Panel:
    """Making one loads the judges, so make it before anything expensive."""

    def __init__(
        self,
        judges: Judges,
        language: str,
        codec: Codec,
        device: torch.device,
        quality: bool = False,
        precision: Precision = "auto",
        functions: Sequence[UserFunction] = (),
    ) -> None:
        self.codec = codec
        self.language = language
        self._functions = functions
        self._device = device
        self._precision = precision
        self._recogniser_name = judges.recogniser
        self._quality = Dnsmos() if quality else None
        self._recogniser = Recogniser(judges.recogniser, language, device, precision)
        self._speakers = speaker_encoder(judges.speaker, device) if judges.speaker else None
        self._voice_embedding = cache(self._embed_voice)

    def listen_for(self, language: str) -> None:
        if language != self.language:
            self._recogniser.listen_for(language)
            self.language = language

    def transcribe(self, clips: Sequence[np.ndarray]) -> list[str]:
        return self._recogniser.transcribe(clips, BATCH)

    def _embed_voice(self, voice: ReferenceVoice) -> np.ndarray:
        assert self._speakers is not None
        total = np.sum([self._speakers.embed(clip) for clip in voice.audio(self.codec)], 0)
        return total / np.linalg.norm(total)

    @property
    def compares_voices(self) -> bool:
        return self._speakers is not None

    def similarities(self, audio: np.ndarray, voices: Sequence[ReferenceVoice]) -> list[float]:
        assert self._speakers is not None
        embedding = self._speakers.embed(audio)
        return [float(embedding @ self._voice_embedding(voice)) for voice in voices]

    @cached_property
    def _word_finder(self) -> WordFinder:
        """Only terms with recordings need it, and those recordings are heard before any training."""
        is_loaded = self._recogniser_name == MODEL
        return WordFinder(self._recogniser if is_loaded else Recogniser(MODEL, "en", self._device, self._precision))

    def saying(self, term: str, text: str, audio: np.ndarray) -> Saying:
        return self._word_finder.find(audio, *context(term, text, self.language))

    def term_distance(self, term: Term, text: str, audio: np.ndarray, heard: str | None = None) -> float:
        if term.examples:
            return distance(self.saying(term.written, text, audio), term.examples)
        return term.spelling_distance(text, self.transcribe([audio])[0] if heard is None else heard, self.language)

    def _score(self, sample: Sample, audio: np.ndarray, heard: str, rate_quality: bool) -> Score:
        seconds = len(audio) / SAMPLE_RATE
        start, end = levels.speech_span(audio)
        distances = [self.term_distance(term, sample.prompt.text, audio, heard) for term in sample.prompt.terms]
        score = Score(heard, seconds, start / SAMPLE_RATE, (end - start) / SAMPLE_RATE, term_distances=distances)
        if self._speakers and sample.prompt.voice and seconds >= _SHORTEST_TO_COMPARE:
            score = replace(score, similarity=self.similarities(audio, [sample.prompt.voice])[0])
        if rate_quality:
            score = replace(score, pause_seconds=delivery.pause_seconds(audio), pitch_range=delivery.pitch_range(audio))
        if self._quality and rate_quality:
            score = replace(score, quality=self._quality.rate(audio))
        clip = JudgedClip(sample.prompt.text, audio, SAMPLE_RATE, seconds, sample.stopped, heard, score.similarity)
        return replace(score, custom={function.label: _value(function, clip) for function in self._functions})

    def hear(self, samples: Sequence[Sample], rate_quality: bool = False) -> Iterator[tuple[int, Score]]:
        """Yields each sample's index with its score, the shortest first."""
        # Whisper decodes a batch for as long as its longest clip takes.
        order = sorted(range(len(samples)), key=lambda number: len(samples[number].codes))
        batches = [order[start : start + BATCH] for start in range(0, len(order), BATCH)]

        def decoded(batch: list[int]) -> list[np.ndarray]:
            return [audio_of(samples[number], self.codec) for number in batch]

        with ThreadPoolExecutor(1) as decoder:
            upcoming = decoder.submit(decoded, batches[0] if batches else [])
            for batch, following in zip(batches, [*batches[1:], []], strict=False):
                clips = upcoming.result()
                upcoming = decoder.submit(decoded, following)
                heard = self.transcribe(clips)
                for number, audio, text in zip(batch, clips, heard, strict=True):
                    yield number, self._score(samples[number], audio, text, rate_quality)


@dataclass(frozen=True, eq=False)
class Scored:
    sample: Sample
    score: Score
    expected_seconds: float
    language: str = "en"  # What the recogniser listened for.

    @property
    def text(self) -> str:
        return self.sample.prompt.text

    @cached_property
    def heard(self) -> str:
        """With the user's terms as they are written. Those are scored by their sound, and not among the words."""
        heard = self.score.heard
        for term in self.sample.prompt.terms:
            before, said, after = around(term.written, self.text, heard, self.language)
            heard = f"{before} {term.written} {after}" if said else heard
        return heard

    @property
    def terms_said(self) -> dict[Term, bool]:
        distances = zip(self.sample.prompt.terms, self.score.term_distances, strict=True)
        return {term: found <= 1 for term, found in distances}

    @cached_property
    def errors(self) -> WordErrors:
        return word_errors(self.text, self.heard, self.language)

    def faults(self, limits: Limits = Limits()) -> tuple[str, ...]:
        relative_length = self.score.seconds / self.expected_seconds
        return faults(self.text, self.heard, self.sample.stopped, relative_length, limits, self.language)

    @cached_property
    def outcome(self) -> str:
        return (*self.faults(), CLEAN)[0]


def score(
    samples: Sequence[Sample],
    panel: Panel,
    duration: Duration,
    rate_quality: bool = False,
    advance: Callable[[int], Any] = lambda count: None,
) -> list[Scored]:
    """In the order of `samples`. `advance` is told of each one that is done."""
    scores: dict[int, Score] = {}
    for number, found in panel.hear(samples, rate_quality):
        scores[number] = found
        advance(1)
    return [
        Scored(one, scores[number], duration.expected(one.prompt.text), panel.language)
        for number, one in enumerate(samples)
    ]
