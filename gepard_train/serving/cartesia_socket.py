"""Cartesia's WebSocket: many contexts on one connection."""

import asyncio
import contextlib
import json
import uuid
from collections import OrderedDict
from typing import Any, Literal

from pydantic import Field
from starlette.websockets import WebSocket, WebSocketDisconnect

from gepard_train.serving.bodies import Body, Name, json_object, parse
from gepard_train.serving.cartesia_routes import Describer, Generation
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.service import Service
from gepard_train.serving.stream import Done, Mark
from gepard_train.text.script import Line, lines_of
from gepard_train.text.sentences import SentenceBuffer

# Text that ends like a sentence is spoken once nothing has followed it for this long.
SETTLE_SECONDS = 0.15
# Text that breaks off in a number or a tag waits this long for the rest, whatever max_buffer_delay_ms says.
UNFINISHED_SECONDS = 5.0
# "It is 12." is more often a whole sentence, and waits less.
POINT_SECONDS = 1.0
_MAY_CHANGE = {"transcript", "continues", "flush", "max_buffer_delay_ms", "model_id"}
_REMEMBERED = 256


class Input(Generation):
    context_id: Name
    transcript: str = ""
    continues: bool = Field(default=False, alias="continue")
    flush: bool = False
    max_buffer_delay_ms: int = Field(default=3_000, ge=0, le=5_000)


class Context:
    def __init__(self, service: Service, first: Input) -> None:
        self._service, self._first, self._loop = service, first, asyncio.get_running_loop()
        order = first.order(service, in_events=True)
        self._reader = order.reader
        self._buffer = SentenceBuffer(order.reader.normalises, order.reader.longest)
        self._delay = first.max_buffer_delay_ms / 1_000
        self._timer: asyncio.TimerHandle | None = None
        self._held_since = self._heard_at = self._loop.time()
        self.has_ended = False
        self.channel = service.open(order)

    def take(self, message: Input) -> None:
        # The official client fills a message without text with a voice and a format of its own.
        if message.transcript:
            self._check(message)
        if self.has_ended:
            return
        if "max_buffer_delay_ms" in message.model_fields_set:
            self._delay = message.max_buffer_delay_ms / 1_000
        self._heard_at, was_empty, held_one = self._loop.time(), not self._buffer, self._buffer.holds_an_utterance
        # Without a delay each message is a sentence, and the next comes with no space before it.
        is_full_stop = self._buffer.ends_in_a_point and message.transcript[:1].isalpha() and not self._delay
        utterances = self._buffer.push("", is_last=True) if is_full_stop else []
        is_due = not self._delay and not self._buffer.is_unfinished(message.transcript)
        utterances += self._buffer.push(message.transcript, message.flush or not message.continues or is_due)
        if utterances or was_empty or (self._buffer.holds_an_utterance and not held_one):
            self._held_since = self._heard_at
        self.has_ended = not message.continues
        marks = [Mark.FLUSH] * message.flush + [Mark.END] * self.has_ended
        self.channel.say([*self._lines(utterances), *marks])
        self._set_timer()

    def _lines(self, utterances: list[str]) -> list[Line]:
        return self._service.check_readable(lines_of(utterances, self._reader), "transcript")

    def _check(self, message: Input) -> None:
        if self.has_ended:
            raise Refusal(400, "This context's text has ended. Use a new context_id.", "context_id")
        for name in sorted(message.model_fields_set - _MAY_CHANGE):
            if getattr(message, name) != getattr(self._first, name):
                raise Refusal(400, f"{name} cannot change within a context. Use a new context_id.", name)

    @property
    def waiting_characters(self) -> int:
        return self.channel.waiting_characters + len(self._buffer)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.has_ended:
            self._timer = None
        elif self._buffer.holds_an_utterance:
            self._timer = self._loop.call_at(self._held_since + min(self._delay, SETTLE_SECONDS), self._stop_waiting)
        elif self._buffer.is_unfinished():
            seconds = max(self._delay, POINT_SECONDS) if self._buffer.ends_in_a_point else UNFINISHED_SECONDS
            self._timer = self._loop.call_at(self._heard_at + seconds, self._stop_waiting)
        elif self._buffer:
            settled = [self._heard_at + SETTLE_SECONDS] if self._buffer.seems_complete else []
            self._timer = self._loop.call_at(min([self._held_since + self._delay, *settled]), self._stop_waiting)
        else:
            self._timer = self._loop.call_later(self._service.config.idle_seconds, self._expire)

    def _stop_waiting(self) -> None:
        self._held_since = self._loop.time()
        is_arriving = self._held_since - self._heard_at < SETTLE_SECONDS and not self._buffer.seems_complete
        if self._buffer.holds_an_utterance and (self._buffer.is_unfinished() or not self._buffer.seems_complete):
            utterances = self._buffer.whole_utterances()
        else:
            utterances = self._buffer.whole_words() if is_arriving else self._buffer.push("", is_last=True)
        try:
            self.channel.say(self._lines(utterances))
        except Refusal as refusal:  # No message is being answered now, so it has to come as the stream's last event.
            self.channel.refuse(refusal)
        else:
            self._set_timer()

    def _expire(self) -> None:
        self.has_ended = True
        self.channel.say([Mark.END])

    def close(self) -> None:
        self.has_ended = True
        self._set_timer()
        self.channel.close()


class Cancel(Body):
    context_id: Name
    cancel: Literal[True]


class Connection:
    def __init__(self, service: Service, socket: WebSocket) -> None:
        self._service, self._socket, self._sending = service, socket, asyncio.Lock()
        self._contexts: dict[str, tuple[Context, asyncio.Task[None]]] = {}
        # Contexts that are over, and whether a refusal broke them off in the middle of their text.
        self._past: OrderedDict[str, bool] = OrderedDict()

    async def serve(self) -> None:
        await self._socket.accept()
        # The client has left, or has stopped reading.
        with contextlib.suppress(WebSocketDisconnect, TimeoutError):
            try:
                async with asyncio.TaskGroup() as self._tasks:
                    while (message := await self._socket.receive())["type"] == "websocket.receive":
                        await self._handle(message.get("text") or message.get("bytes") or "")
                    raise WebSocketDisconnect
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
            finally:
                for context, _ in self._contexts.values():
                    context.close()

    async def _send(self, message: dict[str, Any]) -> None:
        # LiveKit looks at `done` first, and would take an error for a normal end. Other clients wait for it.
        if message["type"] == "error" and "livekit" in self._socket.headers.get("user-agent", "").lower():
            message = message | {"done": False}
        async with asyncio.timeout(self._service.config.idle_seconds), self._sending:
            try:
                await self._socket.send_text(json.dumps(message))
            except RuntimeError as error:  # Starlette's answer to a send after the close.
                raise WebSocketDisconnect from error

    async def _handle(self, raw: str | bytes) -> None:
        fields: dict[str, Any] = {}
        try:
            fields = json_object(raw)
            if fields.get("cancel"):
                # No event follows: the official client would take a late "done" for another context's.
                self._forget(parse(Cancel, fields).context_id)
            else:
                fields.pop("cancel", None)
                fields["context_id"] = fields.get("context_id") or uuid.uuid4().hex
                self._take(parse(Input, fields))
        except Refusal as refusal:
            self._service.note_refusal(refusal, self._socket.url.path)
            name = fields.get("context_id")
            name = name[:256] if isinstance(name, str) else None
            if name:
                self._forget(name, is_broken=bool(fields.get("continue")))
            await self._send(Describer(name)(refusal))

    def _take(self, message: Input) -> None:
        name = message.context_id
        context = self._contexts[name][0] if name in self._contexts else None
        if context is None and name in self._past:
            if not message.transcript and not message.continues:
                self._past[name] = False
                return
            if self._past[name]:
                raise Refusal(400, "An earlier part of this context was refused. Use a new context_id.", "context_id")
        waiting = context.waiting_characters if context else 0
        self._service.check_text(message.transcript, "transcript", waiting)
        if context is None:
            context = Context(self._service, message)
            self._contexts[name] = context, self._tasks.create_task(self._relay(name, context))
        context.take(message)

    async def _relay(self, name: str, context: Context) -> None:
        describe = Describer(name)
        while not isinstance(event := await context.channel.next_event(), Done | Refusal):
            await self._send(describe(event))
        self._forget(name, is_broken=not context.has_ended)
        await self._send(describe(event))

    def _forget(self, name: str, is_broken: bool = False) -> None:
        if name in self._contexts:
            context, relay = self._contexts.pop(name)
            context.close()
            if relay is not asyncio.current_task():
                relay.cancel()
        self._past[name] = is_broken
        if len(self._past) > _REMEMBERED:
            self._past.popitem(last=False)
