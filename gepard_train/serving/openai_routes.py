"""OpenAI's speech protocol."""

import base64
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response

from gepard_train.serving.bodies import Name, Rate, Speaking, json_object, only, parse
from gepard_train.serving.formats import Container, Encoding, Format
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.responses import SpeechResponse
from gepard_train.serving.service import Service
from gepard_train.serving.stream import Chunk, Done, Event

MODEL = "gepard"
_FORMATS: dict[str, tuple[Container, Encoding]] = {
    "mp3": ("mp3", "pcm_s16le"),
    "opus": ("opus", "pcm_s16le"),
    "flac": ("flac", "pcm_s16le"),
    "wav": ("wav", "pcm_s16le"),
    "pcm": ("raw", "pcm_s16le"),
    "mulaw": ("raw", "pcm_mulaw"),
    "alaw": ("raw", "pcm_alaw"),
}


class SpeechBody(Speaking):
    input: str
    model: Name = MODEL  # A server has one model, whatever a client calls it.
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm", "mulaw", "alaw"] = "mp3"
    sample_rate: Rate | None = None
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = True
    instructions: Annotated[Any, only("")] = None

    @property
    def format(self) -> Format:
        # OpenAI's clients play headerless audio at 24 kHz without asking, and telephones theirs at 8.
        usual = 8_000 if self.response_format in ("mulaw", "alaw") else 24_000
        return Format(*_FORMATS[self.response_format], self.sample_rate or usual)


def _described(event: Event) -> dict[str, Any]:
    if isinstance(event, Chunk):
        return {"type": "speech.audio.delta", "audio": base64.b64encode(event.data).decode()}
    if isinstance(event, Done):
        return {"type": "speech.audio.done", "frames": event.frames, "capped": event.capped}
    assert isinstance(event, Refusal)
    return {"type": "speech.audio.error", **event.for_openai()}


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/audio/speech")
    async def speech(request: Request) -> Response:
        body = parse(SpeechBody, json_object(await request.body()))
        events = _described if body.stream_format == "sse" else None
        if events and not body.stream:
            raise Refusal(400, "stream: false asks for one whole file, and stream_format for events.", "stream")
        order = service.order(body, body.format, body.language)
        return SpeechResponse(service, order, body.input, "input", events, whole=not body.stream)

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "gepard-train"}]}

    @routes.get("/audio/models")
    async def models_for_open_webui() -> dict[str, Any]:
        return {"models": [{"id": MODEL, "name": MODEL}]}

    return routes
