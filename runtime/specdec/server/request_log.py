"""One line of the log for each request, and the headers that tell its client the same id and notices.

A line has no text of the request or of its answer. So a cause is an error's code, and never its message.
"""

import logging
import re
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.results import Stats

logger = logging.getLogger("specdec.requests")

RECORD = "specdec.record"
"""Where a request's ASGI scope holds its `Record`."""
ID_HEADER = "x-request-id"
IGNORED_HEADER = "x-specdec-ignored"
HUNG_UP = 499
"""The status in the log of a request whose client left before its reply began, as nginx has it."""

_PROBES = frozenset({"/health", "/ready", "/metrics"})
_GIVEN_ID = re.compile(r"[!-~]{1,128}")
_MAX_NAMES = 32
"""In one header."""
_MAX_LOGGED_NAMES = 1024


@dataclass
class Record:
    """What is known of one request. Each step adds its part."""

    id: str
    status: int = HUNG_UP
    cause: str = ""
    """Why it ended: an error's code, or its choices' reasons."""
    model: str | None = None
    stats: list[Stats] = field(default_factory=list)
    """Of each choice."""
    generated_tokens: int = 0
    ignored: dict[str, None] = field(default_factory=dict)
    """The fields and tools that the server left out, as they may stand in a header."""

    def ignore(self, names: Iterable[str]) -> None:
        for name in names:
            if len(self.ignored) == _MAX_NAMES:
                return
            self.ignored[quote(name[:80], safe="[]=")] = None

    def counts(self) -> dict[str, float]:
        if not self.stats:
            return {}
        return {
            "prompt_tokens": sum(stats.prompt_tokens for stats in self.stats),
            "cached_tokens": sum(stats.cached_tokens for stats in self.stats),
            "generated_tokens": self.generated_tokens,
            "accepted_tokens": sum(stats.accepted for stats in self.stats),
            "first_token_seconds": round(self.stats[0].time_to_first_token, 3),
        }


def record_of(scope: Scope) -> Record:
    record: Record = scope[RECORD]
    return record


class RequestLog:
    """The outermost middleware, so that it sees every response."""

    def __init__(
        self, app: ASGIApp, route_name: Callable[[Scope], str], count: Callable[[str, int], None]
    ) -> None:
        """`route_name` gives one of few names, since a path is the client's text, and may hold a secret."""
        self._app, self._route_name, self._count = app, route_name, count
        self._logged_names: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get(ID_HEADER, "")
        record = Record(given if _GIVEN_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}")
        route, began, is_sent = self._route_name(scope), time.perf_counter(), False

        async def send_with_headers(message: Message) -> None:
            nonlocal is_sent
            if message["type"] == "http.response.start":
                record.status = message["status"]
                self._count(route, record.status)
                message = {**message, "headers": [*message.get("headers", ()), *self._headers(record)]}
            is_sent = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app({**scope, RECORD: record}, receive, send_with_headers)
        finally:
            record.cause = record.cause if is_sent else "hung_up"
            _log(record, scope["method"], route, time.perf_counter() - began)

    def _headers(self, record: Record) -> list[tuple[bytes, bytes]]:
        headers = {ID_HEADER: record.id}
        if record.ignored:
            headers[IGNORED_HEADER] = ", ".join(record.ignored)
        for name in record.ignored:
            if name not in self._logged_names and len(self._logged_names) < _MAX_LOGGED_NAMES:
                self._logged_names.add(name)
                logger.warning("A request has %s, which this server leaves out. This is logged once.", name)
        return [(name.encode(), value.encode()) for name, value in headers.items()]


def _log(record: Record, method: str, route: str, seconds: float) -> None:
    fields = {
        "id": record.id,
        "method": quote(method[:16]),
        "route": route,
        "status": record.status,
        "cause": record.cause or None,
        "model": record.model,
        **record.counts(),
        "seconds": round(seconds, 3),
    }
    fields = {name: value for name, value in fields.items() if value is not None}
    level = logging.DEBUG if route in _PROBES and record.status == 200 else logging.INFO
    logger.log(level, " ".join(f"{name}={value}" for name, value in fields.items()), extra={"fields": fields})
