"""Before any route: who may come in."""

import base64
import hmac
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gepard_train.serving.config import host_name, is_loopback

# Gradio would fetch a URL that is given in place of a file's path.
_FETCHING_ROUTES = ("/gradio_api/file", "/gradio_api/proxy")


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
