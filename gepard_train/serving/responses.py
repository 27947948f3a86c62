"""A stream as an HTTP response: bare audio, server-sent events, or one whole file."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from gepard_train.serving.refusals import Refusal
from gepard_train.serving.service import Channel, Service
from gepard_train.serving.stream import Chunk, Done, Event, Mark, Order
from gepard_train.text.script import Pause, script

# A protocol's JSON for an event.
Describe = Callable[[Event], dict[str, Any]]


class SpeechResponse(Response):
    """The headers wait for the first chunk, so that a fault before it is still an HTTP error."""

    def __init__(
        self, service: Service, order: Order, text: str, field: str, events: Describe | None = None, whole: bool = False
    ) -> None:
        super().__init__()
        service.check_text(text, field)
        if not text.strip():
            raise Refusal(400, f"{field}: there is nothing to say. Give some words.", field)
        # An agent may send a line of Markdown alone, which is no mistake and has no sound.
        self._lines = service.check_readable(script(text, order.reader), field) or [Pause(0.1)]
        self._service, self._order, self._events, self._whole = service, order, events, whole

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def patiently(message: Message) -> None:
            async with asyncio.timeout(self._service.config.idle_seconds):
                await send(message)

        async def disconnection() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        channel = self._service.open(self._order)
        sending = asyncio.create_task((self._send_whole if self._whole else self._send_live)(channel, patiently))
        watching = asyncio.create_task(disconnection())
        try:
            channel.say([*self._lines, Mark.END])
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
            if sending.done() and not isinstance(sending.exception(), TimeoutError):
                sending.result()
        finally:
            sending.cancel()
            watching.cancel()
            channel.close()

    def _start(self, channel: Channel, **more: object) -> Message:
        headers = {
            "content-type": "text/event-stream" if self._events else self._order.format.media_type,
            "cache-control": "no-store",
            "x-accel-buffering": "no",  # nginx would otherwise collect the chunks.
            "x-request-id": channel.id,
            "x-sample-rate": self._order.format.rate,
        } | {name.replace("_", "-"): value for name, value in more.items()}
        encoded = [(name.encode(), str(value).encode()) for name, value in headers.items()]
        return {"type": "http.response.start", "status": 200, "headers": encoded}

    async def _send_live(self, channel: Channel, send: Send) -> None:
        event = await channel.next_event()
        if isinstance(event, Refusal):
            raise event
        await send(self._start(channel))
        while True:
            if self._events:
                body = f"data: {json.dumps(self._events(event))}\n\n".encode()
            elif isinstance(event, Refusal):
                return  # The connection breaks off, so that no client takes half the speech for all of it.
            else:
                body = event.data if isinstance(event, Chunk) else b""
            is_last = isinstance(event, Done | Refusal)
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})
            if is_last:
                return
            event = await channel.next_event()

    async def _send_whole(self, channel: Channel, send: Send) -> None:
        parts = []
        while isinstance(event := await channel.next_event(), Chunk):
            parts.append(event.data)
        if isinstance(event, Refusal):
            raise event
        assert isinstance(event, Done)
        body = self._order.format.as_file(b"".join(parts))
        await send(self._start(channel, content_length=len(body), x_capped=json.dumps(event.capped)))
        await send({"type": "http.response.body", "body": body})
