"""Serving the app, and the workspace's files, on a socket that is already bound."""

import os
import signal
import socket
import tempfile
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from gepard_train import console
from gepard_train.pages.render import TEMPLATES
from gepard_train.studio.config import StudioConfig
from gepard_train.studio.guard import Guard
from gepard_train.studio.workspace import FILES_ROUTE, Workspace

_HERE = Path(__file__).parent
# A tab holds its stream of events open, and would keep the studio from stopping.
_SECONDS_TO_STOP = 1


class _WorkspaceFiles(StaticFiles):
    def file_response(self, *arguments: Any, **keys: Any) -> Response:
        """An uploaded archive may hold a web page, and a script in that could press the studio's buttons."""
        response = super().file_response(*arguments, **keys)
        response.headers["Content-Security-Policy"] = "script-src 'none'"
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
        head=f"<script>{(_HERE / 'studio.js').read_text(encoding='utf-8')}</script>",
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
