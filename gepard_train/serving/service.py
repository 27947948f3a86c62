"""What every route does with a request: check it, open a stream, and hear back from the scheduler's thread."""

import asyncio
import logging
import re
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from gepard_train.errors import GepardError
from gepard_train.serving.bodies import Speaking, parse
from gepard_train.serving.config import ServerConfig
from gepard_train.serving.engine import Engine
from gepard_train.serving.formats import Format
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.scheduler import Scheduler
from gepard_train.serving.stream import (
    CHARACTERS_A_SECOND,
    UNREAD_SECONDS,
    Chunk,
    Done,
    Event,
    Mark,
    Order,
    Stream,
    characters,
)
from gepard_train.serving.voice_folder import DEFAULT
from gepard_train.serving.voices import VoiceRegistry
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.inputs import checked_text
from gepard_train.text.markup import check_breaks
from gepard_train.text.script import Line, script

_LATENCIES = (0.01, 0.025, 0.05, 0.075, 0.1, 0.2, 0.3, 0.5, 1, 2, 5, 15)
REMEMBERED_OUTCOMES = 1_000
_WAITING_UPLOADS = 8
Changed = TypeVar("Changed")
_log = logging.getLogger(__name__)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()  # vLLM fills the global one.
        ProcessCollector(registry=registry)
        self.streams = Counter("gepard_streams", "Streams that have ended.", ["outcome"], registry=registry)
        self.refusals = Counter("gepard_refusals", "Requests that were refused.", ["status"], registry=registry)
        self.audio = Counter("gepard_audio_seconds", "Audio handed to clients.", registry=registry)
        self.first_audio = Histogram(
            "gepard_first_audio_seconds", "From a first utterance to its audio.", buckets=_LATENCIES, registry=registry
        )
        self.open = Gauge("gepard_streams_open", "Streams that are open.", registry=registry)
        self.queued = Gauge("gepard_streams_queued", "Streams that wait for a slot.", registry=registry)
        self.slots = Gauge("gepard_slots_in_use", "Utterances in the engine.", registry=registry)
        self.voices = Gauge("gepard_voices", "VoiceRegistry, the default included.", registry=registry)
        for outcome in ("stopped", "capped", "cancelled", "failed"):
            self.streams.labels(outcome)


def _parts(language: str) -> list[str]:
    return re.split("[-_]", language.lower())


class Service:
    def __init__(
        self, config: ServerConfig, synthesiser: Synthesiser, engine: Engine, voices: VoiceRegistry, tags: Sequence[str]
    ) -> None:
        self.config, self.synthesiser, self._engine = config, synthesiser, engine
        self.voices, self._tags = voices, tags
        self.scheduler, self.metrics = Scheduler(engine, config.max_streams), Metrics()
        self.channels: set[Channel] = set()
        self.outcomes: OrderedDict[str, dict[str, Any]] = OrderedDict()
        self._uploads, self._upload_lock = 0, asyncio.Lock()
        self.metrics.open.set_function(lambda: len(self.channels))
        self.metrics.queued.set_function(lambda: self.scheduler.queued)
        self.metrics.slots.set_function(lambda: self.scheduler.slots_in_use)
        self.metrics.voices.set_function(lambda: len(self.voices.all()))

    def note_refusal(self, refusal: Refusal, path: str) -> None:
        """Some clients show their user nothing but silence."""
        self.metrics.refusals.labels(refusal.status).inc()
        if path != "/favicon.ico":
            # Quoted, since both may hold what the client wrote.
            _log.warning("Refused %r with %d: %r", path[:100], refusal.status, str(refusal)[:500])

    def check_text(self, text: str, field: str, waiting: int = 0) -> None:
        most = self.config.max_characters
        waiting += len(text)
        try:
            if waiting <= most:
                checked_text(text + ".", most + 1)  # White space alone is a fine part of a longer text.
                waiting += round(CHARACTERS_A_SECOND * check_breaks(text))
        except GepardError as error:
            raise Refusal(400, f"{field}: {error}", field) from None
        if waiting > most:
            message = f"{field}: {waiting:,} characters would be waiting, and the limit is {most:,}."
            raise Refusal(413, f"{message} Send the text in parts.", field)

    def check_readable(self, lines: list[Line], field: str) -> list[Line]:
        try:
            self.synthesiser.check_readable(lines)
        except GepardError as error:
            raise Refusal(400, f"{field}: {error}", field) from None
        return lines

    def order(self, body: Speaking, format_: Format, language: str | None, may_normalise: bool = True) -> Order:
        keys = set(Sampling.model_fields)
        given = body.model_dump(include=keys, exclude_none=True)
        sampling = parse(Sampling, self.config.model_dump(include=keys) | given)
        voice = self.voices.find(body.voice)
        try:
            self._engine.check(sampling)
        except GepardError as error:
            raise Refusal(400, str(error)) from None
        reader = (voice.reader if may_normalise else replace(voice.reader, normalises=False)).in_language(language)
        trims = self.config.trim_silence if body.trim_silence is None else body.trim_silence
        tag = self._tag(language, voice.config.language)
        return Order(voice, sampling, format_, body.seed, tag, trims, reader, body.speed or self.config.speed)

    def _tag(self, language: str | None, own: str | None = None) -> str | None:
        """A tag that the model never saw would be read out. Without one, it tells the language from the text."""
        if language is None:
            return None
        alike = [tag for tag in (*self._tags, own) if tag and _parts(tag)[0] == _parts(language)[0]]
        return max(alike, key=lambda tag: _parts(tag) == _parts(language), default="")

    def new_stream(self, order: Order) -> tuple[Stream, asyncio.Queue[Event]]:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def deliver(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        stream = Stream(self.synthesiser, order, self.config.first_chunk_frames, deliver)
        self.scheduler.call(lambda: self.scheduler.streams.append(stream))
        return stream, events

    def open(self, order: Order) -> "Channel":
        if self.scheduler.fault:
            raise Refusal(503, "The engine has stopped. The server must be restarted.")
        if len(self.channels) >= self.config.max_streams + self.config.max_queue:
            raise Refusal(429, f"The server is full, with {len(self.channels)} streams open. Try again shortly.")
        return Channel(self, order)

    async def warm_up(self) -> None:
        """The first request would pay for the tokenizer and the kernels, and be the one to find a fault."""
        body = Speaking(voice=DEFAULT, max_frames=2 * self.config.first_chunk_frames)
        order = self.order(body, Format("raw", "pcm_s16le", 24_000), None)
        stream, events = self.new_stream(order)
        self.scheduler.call(lambda: stream.extend([*script("Hello there.", order.reader), Mark.END]))
        while not isinstance(event := await events.get(), Done):
            if isinstance(event, Refusal):
                raise event

    async def change_voices(self, change: Callable[[], Changed]) -> Changed:
        if self._uploads >= _WAITING_UPLOADS:
            raise Refusal(429, "Too many uploads are waiting. Try again shortly.")
        self._uploads += 1
        try:
            async with self._upload_lock:
                return await asyncio.to_thread(change)
        finally:
            self._uploads -= 1


class Channel:
    """A stream, as the event loop sees it. Whoever opens one must close it."""

    def __init__(self, service: Service, order: Order) -> None:
        self.id, self._service = uuid.uuid4().hex, service
        self._stream, self._events = service.new_stream(order)
        self._sent_characters = 0
        self._first_text_at: float | None = None
        service.channels.add(self)

    @property
    def waiting_characters(self) -> int:
        return self._sent_characters - self._stream.spoken_characters

    def say(self, items: Sequence[Line | Mark]) -> None:
        if items:
            stream, self._first_text_at = self._stream, self._first_text_at or time.monotonic()
            self._sent_characters += sum(map(characters, items))
            self._service.scheduler.call(lambda: stream.extend(items))

    def refuse(self, refusal: Refusal) -> None:
        self._events.put_nowait(refusal)

    async def next_event(self) -> Event:
        while isinstance(event := await self._events.get(), Chunk):
            self._count(event)
            if event.data:
                return event
        if isinstance(event, Done):
            self.close("capped" if event.capped else "stopped", frames=event.frames)
        elif isinstance(event, Refusal):
            self.close("failed")
        return event

    def _count(self, chunk: Chunk) -> None:
        stream, metrics = self._stream, self._service.metrics
        if chunk.seconds and not stream.read_seconds and self._first_text_at:
            metrics.first_audio.observe(time.monotonic() - self._first_text_at)
        metrics.audio.inc(chunk.seconds)
        stream.read_seconds += chunk.seconds
        if stream.made_seconds - stream.read_seconds + chunk.seconds > UNREAD_SECONDS / 2:
            self._service.scheduler.call(lambda: None)  # It may be asleep, with this stream resting.

    def close(self, outcome: str = "cancelled", **details: int) -> None:
        service, stream = self._service, self._stream
        if self not in service.channels:
            return
        service.channels.remove(self)
        service.scheduler.call(lambda: service.scheduler.remove(stream))
        service.metrics.streams.labels(outcome).inc()
        service.outcomes[self.id] = {"id": self.id, "outcome": outcome, "capped": outcome == "capped", **details}
        if len(service.outcomes) > REMEMBERED_OUTCOMES:
            service.outcomes.popitem(last=False)
