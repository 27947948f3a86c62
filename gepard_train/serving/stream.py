"""One listener's speech, as the scheduler's thread sees it: what is left to say, and when it will run dry."""

import enum
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

import numpy as np
import soxr

from gepard_train import fsq
from gepard_train.audio.codecs import CodecStream
from gepard_train.audio.levels import first_audible
from gepard_train.audio.tempo import Tempo
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.serving.formats import Format
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.voices import ServedVoice
from gepard_train.synthesis import joins
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.request import Request
from gepard_train.synthesis.word_times import WordTime, word_times
from gepard_train.text.normalising import Reader
from gepard_train.text.script import Line, Pause, Utterance

# A longer silence is the model's doing, and its listener should hear that.
_LONGEST_TRIM = 2 * SAMPLE_RATE
_FADE_IN = joins.RISE[::2]  # 5 ms, which are kept before the first sound.
_NOTHING = np.zeros(0, np.float32)
LARGEST_CHUNK = 32
_LEAST_WHEN_LATE = 8
# With less than this left to play, a stream does not wait for a full chunk, but only for as much as it has left.
PRESSING_SECONDS = 0.25
# A stream rests while this much of its audio waits for a slow reader.
UNREAD_SECONDS = 10.0
# Of a long text's utterances, this many may be under way or waiting to be decoded.
LOOKAHEAD = 4
# Towards the limit on waiting text, a second of pause counts as a second of speech would.
CHARACTERS_A_SECOND = 15
Timestamps = Literal["written", "spoken"]


class Renderer:
    def __init__(self, codec: CodecStream, rate: int, trims: bool, follows_another: bool, speed: float = 1.0) -> None:
        self._tempo = None if speed == 1 else Tempo(speed)
        self.codec = codec
        self._needs_lead_in = follows_another
        self._silence = _NOTHING if trims else None
        self._last_sample = 0.0
        self._resampler = None if rate == SAMPLE_RATE else soxr.ResampleStream(SAMPLE_RATE, rate, 1)

    def _trimmed(self, samples: np.ndarray, is_end: bool) -> np.ndarray:
        if self._silence is None:
            return samples
        samples = np.concatenate([self._silence, samples])
        onset = first_audible(samples)
        if onset is None and not is_end and len(samples) < _LONGEST_TRIM:
            self._silence = samples
            return _NOTHING
        self._silence = None
        if onset is not None and onset > len(_FADE_IN):
            samples = samples[onset - len(_FADE_IN) :]
            samples[: len(_FADE_IN)] *= _FADE_IN
        return samples

    def render(self, frames: list[np.ndarray], is_end: bool, more_may_follow: bool) -> np.ndarray:
        parts = ([self.codec.push(np.stack(frames))] if frames else []) + ([self.codec.finish()] if is_end else [])
        decoded = np.concatenate(parts)
        decoded = self._tempo.push(decoded, is_end) if self._tempo else decoded
        if len(decoded):
            self._last_sample = decoded[-1]
        samples = self._trimmed(decoded, is_end)
        if self._needs_lead_in and len(samples):
            samples, self._needs_lead_in = np.concatenate([joins.lead_in(samples[0]), samples]), False
        if is_end and more_may_follow:
            samples = np.concatenate([samples, joins.lead_out(self._last_sample)])
        return self._resampler.resample_chunk(samples, last=is_end) if self._resampler else samples


@dataclass(frozen=True, eq=False)
class Order:
    voice: ServedVoice
    sampling: Sampling
    format: Format
    seed: int | None = None
    language: str | None = None
    trim_silence: bool = True
    reader: Reader = field(default_factory=Reader)
    speed: float = 1.0
    timestamps: Timestamps | None = None  # Which words to send the times of.


class Mark(enum.Enum):
    FLUSH = enum.auto()
    END = enum.auto()


@dataclass(frozen=True)
class Chunk:
    data: bytes
    seconds: float


@dataclass(frozen=True)
class Done:
    frames: int
    capped: bool


@dataclass(frozen=True)
class Words:
    times: list[WordTime]  # In seconds from the start of the stream's audio.


Event = Chunk | Words | Mark | Done | Refusal


def characters(item: Line | Mark) -> int:
    if isinstance(item, Utterance):
        return len(item.spoken)
    return 1 + round(CHARACTERS_A_SECOND * item.seconds) if isinstance(item, Pause) else 1


@dataclass(eq=False)
class _Utterance:
    line: Utterance
    number: int
    request: Request | None = None
    is_admitted: bool = False
    decoded: int = 0
    audio: list[np.ndarray] = field(default_factory=list)  # Kept only for timestamps.


class Stream:
    def __init__(self, voice: Synthesiser, order: Order, first_chunk: int, deliver: Callable[[Event], None]) -> None:
        self._voice, self._order, self._first_chunk, self.deliver = voice, order, first_chunk, deliver
        self._items: deque[_Utterance | Pause | Mark] = deque()
        self._encoder = order.format.encoder()
        self._renderer: Renderer | None = None
        self._held = np.zeros(0, np.float32)
        self._chunk = self._least = first_chunk
        self._utterances, self._frames, self._capped = 0, 0, False
        self.has_begun = self.is_over = False
        # When a player that began with the first chunk will have played all it was sent. Until then, the arrival.
        self.dry_at = time.monotonic()
        # Each has one writer: the reader's thread for `read_seconds`, the scheduler's for the others.
        self.made_seconds = self.read_seconds = 0.0
        self.spoken_characters = 0

    def extend(self, items: Iterable[Line | Mark]) -> None:
        for item in items:
            self._items.append(_Utterance(item, self._utterances) if isinstance(item, Utterance) else item)
            self._utterances += isinstance(item, Utterance)

    @property
    def is_resting(self) -> bool:
        return self.made_seconds - self.read_seconds > UNREAD_SECONDS

    @property
    def _upcoming(self) -> list[_Utterance]:
        return [item for item in islice(self._items, LOOKAHEAD) if isinstance(item, _Utterance)]

    @property
    def running(self) -> list[Request]:
        admitted = (one.request for one in self._upcoming if one.is_admitted)
        return [request for request in admitted if request and not request.is_finished]

    @property
    def is_queued(self) -> bool:
        return bool(self._items) and isinstance(self._items[0], _Utterance) and not self._items[0].is_admitted

    @property
    def has_work(self) -> bool:
        return bool(self._items) and not self.is_resting

    def admit_next(self, admit: Callable[[Request], bool]) -> bool:
        """Offers the next utterance to the engine. False if there is one and the engine turned it down."""
        one, order = next((one for one in self._upcoming if not one.is_admitted), None), self._order
        if one is None:
            return True
        if one.request is None:
            voice, seed = order.voice, None if order.seed is None else order.seed + one.number
            request = self._voice.request(
                one.line.spoken, voice.prefix, order.sampling, seed, order.language, voice.config
            )
            one.request = replace(request, adapter=voice.adapter)
        one.is_admitted = admit(one.request)
        return one.is_admitted

    def is_pressing(self, now: float) -> bool:
        return self.dry_at - now < PRESSING_SECONDS

    def is_ready(self, now: float) -> bool:
        head = self._items[0]
        if not isinstance(head, _Utterance) or head.request is None:
            return not isinstance(head, _Utterance)
        wanted = self._chunk
        if self.is_pressing(now):
            wanted = min(wanted, max(self._least, math.ceil((self.dry_at - now) * fsq.FRAME_RATE)))
        wanted = 1 if len(self._held) else wanted  # One more frame may complete the first chunk.
        return head.request.is_finished or len(head.request.frames) - head.decoded >= wanted

    def advance(self) -> None:
        """Delivers the next chunk, pause or mark. Call it only when `is_ready`."""
        head = self._items[0]
        if isinstance(head, _Utterance):
            self._decode(head)
            return
        self._items.popleft()
        self.spoken_characters += characters(head)
        if isinstance(head, Pause):
            rate = self._order.format.rate
            samples = joins.silence(head, rate)
            # A second at a time, since Cartesia's client closes the connection at a message over 1 MB.
            for part in np.split(samples, range(rate, len(samples), rate)):
                self._send(part, len(part) / rate)
            return
        if head is Mark.END:
            self.is_over = True
            self.deliver(Chunk(self._encoder.finish(), 0))
        self.deliver(Done(self._frames, self._capped) if self.is_over else head)

    def next_chunk(self) -> tuple[CodecStream, list[np.ndarray]] | None:
        """The frames that `advance` would now decode, with their decoder. Call it only when `is_ready`."""
        one, order = self._items[0], self._order
        if not isinstance(one, _Utterance) or one.request is None:
            return None
        if self._renderer is None:
            trims = order.trim_silence and not one.number
            self._renderer = Renderer(self._voice.codec.stream(), order.format.rate, trims, one.number > 0, order.speed)
        return self._renderer.codec, one.request.frames[one.decoded : one.decoded + self._chunk]

    def _decode(self, one: _Utterance) -> None:
        request, order, rate = one.request, self._order, self._order.format.rate
        chunk = self.next_chunk()
        assert request is not None and chunk is not None and self._renderer is not None
        _, frames = chunk
        one.decoded += len(frames)
        is_end = request.is_finished and one.decoded == len(request.frames)
        is_last = len(self._items) > 1 and self._items[1] is Mark.END
        rendered = self._renderer.render(frames, is_end, not is_last)
        samples = np.concatenate([self._held, rendered])
        if order.timestamps:
            one.audio.append(rendered)
        if is_end:
            self._items.popleft()
            self._renderer, self._capped = None, self._capped or not request.stopped
            self._frames += one.decoded
            self.spoken_characters += characters(one.line)
        # Trimming and resampling can leave a sliver of the first chunk, which would run dry before the second came.
        is_sliver = not self.has_begun and len(samples) / rate < (self._first_chunk - 0.5) / fsq.FRAME_RATE
        self._held = samples if is_sliver and not is_end else samples[:0].copy()
        if len(samples) > len(self._held):
            # Small chunks cost most for each frame, so an overloaded server that kept to them would never catch up.
            if self.has_begun and one.decoded > len(frames) and time.monotonic() > self.dry_at:
                self._least = max(self._least, min(2 * self._least, _LEAST_WHEN_LATE))
            self._chunk = max(self._chunk, self._least, min(2 * len(frames), LARGEST_CHUNK))
            self._send(samples, len(samples) / rate)
        if is_end and order.timestamps:
            self._send_times(one)

    def _send_times(self, one: _Utterance) -> None:
        """They need the whole utterance, and so follow its last chunk. That is well before it has been played."""
        audio, rate, line = np.concatenate(one.audio), self._order.format.rate, one.line
        if self._order.timestamps == "spoken":
            line = replace(line, words=tuple((word, at, at + 1) for at, word in enumerate(line.spoken.split())))
        if times := word_times(line, audio, rate, max(self.made_seconds - len(audio) / rate, 0)):
            self.deliver(Words(times))

    def _send(self, samples: np.ndarray, seconds: float) -> None:
        data = self._encoder.push(samples)
        self.has_begun, self.dry_at = True, max(self.dry_at, time.monotonic()) + seconds
        self.made_seconds += seconds
        self.deliver(Chunk(data, seconds))
