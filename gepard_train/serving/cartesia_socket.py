"""Cartesia's WebSocket: many contexts on one connection."""

import asyncio
import contextlib
import json
import uuid
from collections import OrderedDict
from typing import Any, Literal

from starlette.websockets import WebSocket, WebSocketDisconnect

from gepard_train.serving.bodies import Body, Name, json_object, parse
from gepard_train.serving.cartesia_routes import Describer
from gepard_train.serving.contexts import Context, Input
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.service import Service
from gepard_train.serving.stream import Done

_REMEMBERED = 256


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
