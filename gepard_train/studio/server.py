"""Serving the app, and the workspace's files, on a socket that is already bound."""

import base64
import hmac
import os
import signal
import socket
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from gepard_train import console
from gepard_train.pages.render import SCRIPT, SCRIPT_SOURCE, TEMPLATES
from gepard_train.serving.config import host_name, is_loopback
from gepard_train.studio.config import StudioConfig
from gepard_train.studio.workspace import FILES_ROUTE, Workspace

# Gradio would fetch a URL that is given in place of a file's path.
_FETCHING_ROUTES = ("/gradio_api/file", "/gradio_api/proxy")
_HERE = Path(__file__).parent
# A tab holds its stream of events open, and would keep the studio from stopping.
_SECONDS_TO_STOP = 1


def _offered_password(connection: HTTPConnection) -> bytes:
    try:
        return base64.b64decode(connection.headers.get("authorization", "").partition(" ")[2]).partition(b":")[2]
    except ValueError:
        return b""


class Guard:
    def __init__(self, app: ASGIApp, password: str | None) -> None:
        self._app = app
        self._password = password

    def _refusal(self, connection: HTTPConnection) -> PlainTextResponse | None:
        host = connection.headers.get("host", "localhost")
        # Any site that the user visits can make their browser call the studio, or point its own name at loopback.
        origin = connection.headers.get("origin", f"//{host}")
        if host_name(origin) is None or urlsplit(origin).netloc != host:
            return PlainTextResponse("The studio answers only its own page.", 403)
        if self._password is None and not is_loopback(host_name(f"//{host}")):
            return PlainTextResponse("Without a password, the studio answers only under loopback names.", 403)
        if self._password and not hmac.compare_digest(_offered_password(connection), self._password.encode()):
            challenge = {"WWW-Authenticate": 'Basic realm="Gepard studio", charset="UTF-8"'}
            return PlainTextResponse("Give the studio's password, with any user name.", 401, challenge)
        if connection.scope["path"].startswith(_FETCHING_ROUTES) and "://" in connection.scope["path"]:
            return PlainTextResponse("The studio serves only the files of its workspace.", 403)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(HTTPConnection(scope))
        await (refusal or self._app)(scope, receive, send)


class _WorkspaceFiles(StaticFiles):
    def file_response(self, *arguments: Any, **keys: Any) -> Response:
        """An uploaded archive may hold a web page, and a script in that could press the studio's buttons."""
        response = super().file_response(*arguments, **keys)
        response.headers["Content-Security-Policy"] = f"script-src {SCRIPT_SOURCE}"
        return response


def _application(config: StudioConfig, scratch: Path) -> Guard:
    # Gradio reads these as it is imported. It is mounted and not launched, so it has no way to share the app.
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=str(scratch), GRADIO_ALLOWED_PATHS="")
    import gradio as gr

    from gepard_train.studio.app import build_app

    server = FastAPI(openapi_url=None)
    server.mount(FILES_ROUTE, _WorkspaceFiles(directory=config.workspace))
    gr.mount_gradio_app(
        server,
        build_app(Workspace(config.workspace, scratch), config),
        "/",
        # The default theme fetches its fonts from the web.
        theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
        css_paths=[TEMPLATES / "parts.css", _HERE / "studio.css"],
        head=f"<script>{SCRIPT}{(_HERE / 'studio.js').read_text(encoding='utf-8')}</script>",
        max_file_size=config.max_upload_mb * 1_000_000,
        footer_links=[],
        run_history=False,
        show_error=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
    )
    return Guard(server, config.secret)


def serve(config: StudioConfig, listener: socket.socket, url: str) -> None:
    config.workspace.mkdir(parents=True, exist_ok=True)
    # uvicorn passes the signal on once it has stopped. As an exception, it lets the scratch folder be removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # In the workspace, so that an upload is moved into place and not copied.
    with tempfile.TemporaryDirectory(prefix=".studio-", dir=config.workspace) as scratch:
        app = _application(config, Path(scratch).resolve())
        listener.listen()
        console.result(f"The studio is at {url}, on the workspace {config.workspace}. Ctrl-C stops it, and no job.")
        settings = uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=_SECONDS_TO_STOP)
        uvicorn.Server(settings).run([listener])
