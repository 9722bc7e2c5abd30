"""Failures in the shape, and with the status, that OpenAI's clients expect."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from specdec.errors import ContextOverflow, InvalidRequest, Overloaded, SpecdecError
from specdec.text.messages import InvalidMessage, UnsupportedContent

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_ENGINE_ERRORS: tuple[tuple[type[SpecdecError], int, str | None], ...] = (
    (ContextOverflow, 400, "context_length_exceeded"),
    (UnsupportedContent, 400, "unsupported_parameter"),
    (InvalidRequest, 400, None),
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

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, message, param=param)


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param, code="unsupported_parameter")
