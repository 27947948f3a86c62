"""Before any route: who may come in, and how much they may send."""

import asyncio
import hmac

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gepard_train.serving.config import host_name, is_loopback
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.service import Service
from gepard_train.serving.voice_routes import UPLOAD_PATHS

# The page asks for the key itself, and a load balancer has none.
_OPEN_PATHS = ("/", "/page.js", "/health")
_FORM_BYTES = 16_384


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._config = service.config
        self._key = service.config.key
        self._allowed = service.config.host_names

    def _check_caller(self, connection: HTTPConnection) -> None:
        headers = connection.headers
        if self._key is None:
            # Any site that the user visits can make their browser call loopback, or point its own name at it.
            for name in map(host_name, (f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost"))):
                if not is_loopback(name) and name not in self._allowed:
                    fix = f"If you trust {name[:255]}, add allowed_hosts={name[:255]}, or set" if name else "Set"
                    raise Refusal(403, f"Without a key, this server answers only under loopback names. {fix} api_key=.")
            return
        offered = [headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")]
        if connection.scope["type"] == "websocket":  # A browser cannot set a WebSocket's headers.
            offered.append(connection.query_params.get("api_key", ""))
        if not any(hmac.compare_digest(one.encode(), self._key.encode()) for one in offered):
            raise Refusal(401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")

    def _limited(self, connection: HTTPConnection, receive: Receive) -> Receive:
        config = self._config
        if connection.scope["path"] in UPLOAD_PATHS:
            most, limit = config.max_upload_mb * 1e6 + _FORM_BYTES, f"{config.max_upload_mb:g} MB. Send 3 to 15 seconds"
        else:
            most, limit = config.max_json_bytes, f"{config.max_characters:,} characters of text. Send it in parts"
        received, is_complete = 0, False

        def check(size: int) -> None:
            if size > most:
                raise Refusal(413, f"The request is too large: the limit is {limit}.")

        async def counted() -> Message:
            nonlocal received, is_complete
            try:
                async with asyncio.timeout(None if is_complete else config.idle_seconds):
                    message = await receive()
            except TimeoutError:
                raise Refusal(408, "The rest of the request did not arrive.") from None
            received, is_complete = received + len(message.get("body", b"")), not message.get("more_body")
            check(received)
            return message

        check(int(connection.headers.get("content-length", 0)))
        return counted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] not in _OPEN_PATHS:
            connection = HTTPConnection(scope)
            try:
                self._check_caller(connection)
                receive = self._limited(connection, receive) if scope["type"] == "http" else receive
            except Refusal as refusal:
                self._service.note_refusal(refusal, scope["path"])
                return await refusal.response(scope["path"])(scope, receive, send)
        await self._app(scope, receive, send)
