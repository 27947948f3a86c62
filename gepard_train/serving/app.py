"""The routes, put together."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import gepard_train
from gepard_train.errors import GepardError
from gepard_train.serving import cartesia_routes, openai_routes, voice_routes
from gepard_train.serving.cartesia_socket import Connection
from gepard_train.serving.guard import Guard
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.service import REMEMBERED_OUTCOMES, Service

_POLICY = "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; connect-src 'self'; media-src blob:"


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        hint = " Speech is at POST /v1/audio/speech, /tts/bytes and /tts/sse." * (error.status_code in (404, 405))
        return Refusal(error.status_code, f"{error.detail.rstrip('.')}.{hint}")
    return Refusal(400, str(error) or "The request broke off.")


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its documentation pages load scripts from elsewhere.
    page, script = (Path(__file__).with_name(name).read_bytes() for name in ("page.html", "page.js"))
    app.add_middleware(Guard, service=service)
    for module in (openai_routes, cartesia_routes, voice_routes):
        app.include_router(module.router(service))

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _as_refusal(error)
        service.note_refusal(refusal, request.scope["path"])
        return refusal.response(request.scope["path"])

    for kind in (GepardError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)

    @app.websocket("/tts/websocket")
    async def websocket(socket: WebSocket) -> None:
        await Connection(service, socket).serve()

    @app.get("/health")
    async def health() -> Response:
        is_sound = service.scheduler.fault is None
        status = {"ok": is_sound, "version": gepard_train.__version__, "engine": service.config.engine}
        return JSONResponse(status, 200 if is_sound else 503)

    @app.get("/")
    async def front(request: Request) -> Response:
        if "text/html" not in request.headers.get("accept", ""):
            return await health()  # Cartesia's status route.
        return Response(page, media_type="text/html", headers={"Content-Security-Policy": _POLICY})

    @app.get("/page.js")
    async def page_script() -> Response:
        return Response(script, media_type="text/javascript")

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/requests/{identity}")
    async def outcome(identity: str) -> dict[str, Any]:
        """Bare audio has no place to say, at its end, that it was capped."""
        if identity not in service.outcomes:
            raise Refusal(404, f"That is not the X-Request-Id of one of the last {REMEMBERED_OUTCOMES:,} to end.")
        return service.outcomes[identity]

    return app
