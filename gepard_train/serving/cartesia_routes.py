"""Cartesia's speech protocol over HTTP, and the parts that its WebSocket shares."""

import base64
import time
import uuid
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator

from gepard_train.serving.bodies import Body, Language, Name, Rate, Speaking, json_object, only, parse
from gepard_train.serving.formats import Encoding, Format
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.responses import SpeechResponse
from gepard_train.serving.service import Service
from gepard_train.serving.stream import Chunk, Done, Event, Order, Timestamps, Words
from gepard_train.settings import Speed

_NAMED_SPEEDS = {"slowest": 0.6, "slow": 0.8, "normal": 1.0, "fast": 1.2, "fastest": 1.5}


class OutputFormat(Body):
    container: Literal["raw", "wav", "mp3"]
    encoding: Encoding = "pcm_s16le"
    sample_rate: Rate
    bit_rate: Annotated[Any, only()] = None


class GenerationConfig(Body):
    speed: Speed | None = None
    volume: Annotated[Any, only(1.0)] = None
    emotion: Annotated[Any, only("neutral")] = None


class Generation(Speaking):
    transcript: str
    output_format: OutputFormat
    model_id: Name | None = None
    context_id: Name | None = None
    locale: Language | None = None
    generation_config: GenerationConfig | None = None
    speed: Annotated[Speed | None, BeforeValidator(lambda speed: _NAMED_SPEEDS.get(str(speed), speed))] = None
    normalization: Literal["off", "auto"] = "auto"  # As the server's normalise= says.
    save: Annotated[Any, only(False)] = None
    add_timestamps: bool = False
    add_phoneme_timestamps: Annotated[Any, only(False)] = None
    use_normalized_timestamps: bool = False
    pronunciation_dict_id: Annotated[Any, only()] = None

    def order(self, service: Service, in_events: bool) -> Order:
        asked = self.output_format
        if in_events and asked.container != "raw":
            raise Refusal(400, "output_format.container: events carry only raw audio.", "output_format.container")
        format_ = Format(asked.container, asked.encoding, asked.sample_rate)
        if self.add_timestamps and not in_events:
            raise Refusal(400, "add_timestamps: bare audio has no place for them. Use /tts/sse.", "add_timestamps")
        order = service.order(self, format_, self.language or self.locale, self.normalization != "off")
        speed = self.generation_config and self.generation_config.speed
        times: Timestamps = "spoken" if self.use_normalized_timestamps else "written"
        return replace(order, speed=speed or order.speed, timestamps=times if self.add_timestamps else None)


class Describer:
    """The JSON for one context's events."""

    def __init__(self, context_id: str | None) -> None:
        self._context_id, self._flush_id, self._last = context_id, 1, time.monotonic()

    def __call__(self, event: Event) -> dict[str, Any]:
        shared = {"context_id": self._context_id, "done": isinstance(event, Done | Refusal), "status_code": 206}
        if isinstance(event, Chunk):
            began, self._last = self._last, time.monotonic()
            data, milliseconds = base64.b64encode(event.data).decode(), round(1_000 * (self._last - began), 2)
            return shared | {"type": "chunk", "data": data, "step_time": milliseconds, "flush_id": self._flush_id}
        if isinstance(event, Done):
            return shared | {"type": "done", "status_code": 200, "frames": event.frames, "capped": event.capped}
        if isinstance(event, Refusal):
            return shared | {"type": "error", "request_id": uuid.uuid4().hex} | event.for_cartesia()
        if isinstance(event, Words):
            columns = dict(zip(("words", "start", "end"), zip(*event.times, strict=True), strict=True))
            return shared | {"type": "timestamps", "word_timestamps": columns, "flush_id": self._flush_id}
        self._flush_id += 1
        return shared | {"type": "flush_done", "flush_done": True, "flush_id": self._flush_id - 1}


class Bytes(Generation):
    stream: bool = True


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/tts")

    @routes.post("/bytes")
    async def as_bytes(request: Request) -> Response:
        body = parse(Bytes, json_object(await request.body()))
        order = body.order(service, in_events=False)
        return SpeechResponse(service, order, body.transcript, "transcript", whole=not body.stream)

    @routes.post("/sse")
    async def as_events(request: Request) -> Response:
        body = parse(Generation, json_object(await request.body()))
        order = body.order(service, in_events=True)
        return SpeechResponse(service, order, body.transcript, "transcript", Describer(body.context_id))

    return routes
