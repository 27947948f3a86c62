"""A case is something to say; a take is one model saying it, with what the judges heard."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch

from gepard_train import console
from gepard_train.evaluation.config import Duration
from gepard_train.evaluation.listening import Heard, Listener, Sound
from gepard_train.evaluation.voices import Voice
from gepard_train.model.frames import by_channel
from gepard_train.model.sequence import Row, pack
from gepard_train.synthesis.api import Synthesiser, default_cap
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.decoding import Request
from gepard_train.wer import WordErrors, word_errors, words

CLEAN = "clean"
OUTCOMES = (CLEAN, "capped", "runaway", "nothing heard", "wrong words")
MAX_WER, RUNAWAY_LENGTHS = 0.2, 2.0
ONSET_FRAMES = 20
_ONSET_BATCH = 32
# Rollouts are seeded by three numbers, so no evaluation repeats one that DPO trained on.
_SEED_STREAM = (2**32 - 1,) * 3


@dataclass(frozen=True, eq=False)
class Case:
    text: str
    voice: Voice | None
    recording: Sound | None = None  # A person saying it.
    terms: tuple[str, ...] = ()  # Those of the user's that it holds.

    @property
    def subject(self) -> str:
        """Cases with the same subject tend to fail together."""
        return self.terms[0] if len(self.terms) == 1 and self.recording is None else self.text


@dataclass(frozen=True, eq=False)
class Take:
    case: Case
    sound: Sound
    stopped: bool
    heard: Heard
    expected_seconds: float
    text_tokens: int = 0
    entropy: np.ndarray | None = None  # Of each of the first frames: nats a channel.

    @cached_property
    def errors(self) -> WordErrors:
        return word_errors(self.case.text, self.heard.text)

    @cached_property
    def outcome(self) -> str:
        faults = (
            not self.stopped,
            self.heard.seconds > RUNAWAY_LENGTHS * self.expected_seconds,
            not words(self.heard.text),
            self.errors.rate > MAX_WER,
        )
        return next((name for name, is_so in zip(OUTCOMES[1:], faults, strict=True) if is_so), CLEAN)


@dataclass(frozen=True)
class Speaker:
    """A model, and how it is asked."""

    name: str
    synthesiser: Synthesiser
    sampling: Sampling
    language: str | None = None  # As in `generate`.
    clones: bool = True  # Otherwise it speaks in its default voice, and is still compared with the case's.


class Studio:
    """Every speaker gets the same noise for the same case, so that differences are paired."""

    def __init__(self, listener: Listener, duration: Duration, seed: int, batch_size: int) -> None:
        self._listener, self._duration, self._seed, self._batch_size = listener, duration, seed, batch_size
        self._known: dict[tuple[object, ...], Heard] = {}

    def _hear(self, name: str, sounds: Sequence[Sound], cases: Sequence[Case], quality: bool) -> list[Heard]:
        """Nothing is heard twice: the checks share many clips."""
        keys = [
            (
                s if isinstance(s, Path) else hashlib.sha256(s.tobytes()).digest(),
                c.voice,
                self._listener.language,
                quality,
            )
            for s, c in zip(sounds, cases, strict=True)
        ]
        new = list({key: number for number, key in enumerate(keys) if key not in self._known}.values())
        if new:
            with console.progress(f"{name}: listening", len(new), "clips") as bar:
                for place, heard in self._listener.hear(
                    [sounds[n] for n in new], [cases[n].voice for n in new], quality
                ):
                    self._known[keys[new[place]]] = heard
                    bar.update()
        return [self._known[key] for key in keys]

    def takes_of(self, name: str, sounds: Sequence[Sound], cases: Sequence[Case], quality: bool = False) -> list[Take]:
        return [
            Take(case, sound, True, heard, self._duration.expected(case.text))
            for case, sound, heard in zip(cases, sounds, self._hear(name, sounds, cases, quality), strict=True)
        ]

    def record(self, speaker: Speaker, cases: Sequence[Case], quality: bool = False) -> list[Take]:
        voice, sampling = speaker.synthesiser, speaker.sampling
        prefix = cache(lambda one: voice.prefix(one and one.codes))
        requests = [
            Request(
                voice.prompt(case.text, speaker.language),
                prefix(case.voice if speaker.clones else None),
                sampling,
                sampling.max_frames or default_cap(case.text),
                np.random.default_rng([*_SEED_STREAM, self._seed, number]),
            )
            for number, case in enumerate(cases)
        ]
        with console.progress(f"{speaker.name}: speaking", len(cases), "clips") as bar:
            for _ in voice.decode_loop(self._batch_size).run(requests):
                bar.update()
        takes = self.takes_of(speaker.name, [request.codes for request in requests], cases, quality)
        lengths = [_text_tokens(voice, request) for request in requests]
        entropies = [
            entropy
            for start in range(0, len(requests), _ONSET_BATCH)
            for entropy in _onset_entropies(voice, requests[start : start + _ONSET_BATCH])
        ]
        return [
            replace(take, stopped=request.stopped, text_tokens=tokens, entropy=entropy)
            for take, request, tokens, entropy in zip(takes, requests, lengths, entropies, strict=True)
        ]


def _text_tokens(voice: Synthesiser, request: Request) -> int:
    """Of one copy, language tag included, as the repetition thresholds count them."""
    return list(request.prompt).index(voice.model.config.special_tokens.end_of_text) - 1


@torch.no_grad()
def _onset_entropies(voice: Synthesiser, requests: Sequence[Request]) -> list[np.ndarray]:
    """Of the text branch, before temperature and guidance. A model that has lost its text is unsure from the start."""
    model = voice.model
    packed = pack([Row(r.prompt, r.codes[:ONSET_FRAMES][:-1]) for r in requests], model.config.slots, model.device)
    logits = model.decoder(packed, torch.stack([request.prefix for request in requests]))
    entropy = torch.special.entr(by_channel(logits.codes).softmax(-1)).sum(-1).mean(-1).cpu()
    return [part.numpy() for part in entropy.split([frames + 1 for frames in packed.frame_counts])]
