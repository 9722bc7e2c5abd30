"""Failures in the shape, and with the status, that OpenAI's or Anthropic's clients expect."""

import logging
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from specdec.chat.messages import InvalidMessage, UnsupportedContent
from specdec.errors import ContextOverflow, InvalidAnswer, InvalidRequest, Overloaded, SpecdecError

logger = logging.getLogger(__name__)

NO_THREADS = "thread_unsupported_request"
"""Anthropic's code for a thread that cannot be kept. Its tool runner then sends whole conversations."""

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    408: "timeout_error",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_ENGINE_ERRORS: tuple[tuple[type[SpecdecError], int, str | None], ...] = (
    (ContextOverflow, 400, "context_length_exceeded"),
    (UnsupportedContent, 400, "unsupported_parameter"),
    (InvalidRequest, 400, None),
    (InvalidAnswer, 422, "invalid_answer"),  # no 5xx, which clients repeat unasked
    (Overloaded, 429, "rate_limit_exceeded"),
)


class ApiError(SpecdecError):
    """An error with its HTTP status, and the `param` and `code` of OpenAI's error object."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None):
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """What the client is told about `error`. The details of a bug go to the log alone."""
        if isinstance(error, ApiError):
            return error
        for kind, status, code in _ENGINE_ERRORS:
            if isinstance(error, kind):
                param = error.param if isinstance(error, InvalidMessage) else None
                return cls(status, str(error), param=param, code=code)
        logger.error("A request failed.", exc_info=error)
        known = isinstance(error, SpecdecError)
        return cls(500, str(error) if known else "The server failed on this request. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        details = {"details": {"error_code": self.code}} if self.code == NO_THREADS else {}
        return {"type": "error", "error": {"type": kind, "message": str(self), **details}}

    def response(self, scope: Scope) -> JSONResponse:
        """In the shape of the protocol that the request speaks."""
        is_anthropic = route_of(scope).startswith("/v1/messages") or "anthropic-version" in Headers(
            scope=scope
        )
        body = self.anthropic_body() if is_anthropic else self.body()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def route_of(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "")) or "/"


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, message, param=param)


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param, code="unsupported_parameter")
