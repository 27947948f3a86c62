"""A request that cannot be served, and the answer that says why."""

from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

from gepard_train.errors import GepardError


class Refusal(GepardError):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        # The message may quote the request, which need not be valid Unicode.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status, self.field = status, field and field.encode(errors="backslashreplace").decode()

    @property
    def code(self) -> str:
        return HTTPStatus(self.status).name.lower()

    def for_cartesia(self) -> dict[str, Any]:
        title = HTTPStatus(self.status).phrase
        return {"status_code": self.status, "error_code": self.code, "title": title, "message": str(self)}

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.code}}

    def response(self, path: str) -> JSONResponse:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status)
        return JSONResponse(self.for_openai() if path.startswith("/v1/") else self.for_cartesia(), self.status, headers)
