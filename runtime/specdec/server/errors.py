"""Failures in the shape, and with the status, that OpenAI's or Anthropic's clients expect."""

import logging
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from specdec.chat.messages import InvalidMessage, UnsupportedContent
from specdec.errors import ContextOverflow, InvalidAnswer, InvalidRequest, Overloaded, SpecdecError
from specdec.installing import without_command
from specdec.server.request_log import RECORD, record_of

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
    (UnsupportedContent, 400, "unsupported_parameter"),
    (InvalidRequest, 400, None),
    (InvalidAnswer, 422, "invalid_answer"),  # no 5xx, which clients repeat unasked
    (Overloaded, 429, "rate_limit_exceeded"),
)


class ApiError(SpecdecError):
    """An error with its HTTP status, and the `param` and `code` of OpenAI's error object."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None):
        super().__init__(without_command(message))
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """What the client is told about `error`. The details of a bug go to the log alone."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextOverflow):
            return _Overflow(error)
        for kind, status, code in _ENGINE_ERRORS:
            if isinstance(error, kind):
                param = error.param if isinstance(error, InvalidMessage) else None
                return cls(status, str(error), param=param, code=code)
        logger.error("A request failed.", exc_info=error)
        known = isinstance(error, SpecdecError)
        return cls(500, str(error) if known else "The server failed on this request. Its log has the cause.")

    @property
    def kind(self) -> str:
        return "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")

    @property
    def cause(self) -> str:
        """For the log. A message may quote the request."""
        return self.code or self.kind

    def body(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self.kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        details = {"details": {"error_code": self.code}} if self.code == NO_THREADS else {}
        return {"type": "error", "error": {"type": kind, "message": str(self), **details}}

    def response(self, scope: Scope) -> JSONResponse:
        """In the shape of the protocol that the request speaks."""
        if RECORD in scope:
            record_of(scope).cause = self.cause
        is_anthropic = route_of(scope).startswith("/v1/messages") or "anthropic-version" in Headers(
            scope=scope
        )
        body = self.anthropic_body() if is_anthropic else self.body()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


class _Overflow(ApiError):
    """A full context. Agents know it by each provider's own words, and only then shorten the chat."""

    def __init__(self, error: ContextOverflow) -> None:
        message = f"This model's maximum context length is {error.context_length} tokens. {error}"
        super().__init__(400, message, code="context_length_exceeded")
        most = error.context_length - 1
        self._anthropic = ApiError(
            400, f"prompt is too long: {error.prompt_tokens} tokens > {most} maximum. Shorten it."
        )

    def anthropic_body(self) -> dict[str, Any]:
        return self._anthropic.anthropic_body()


def route_of(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "")) or "/"


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, message, param=param)


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param, code="unsupported_parameter")
