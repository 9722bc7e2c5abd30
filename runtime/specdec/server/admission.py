"""Admission: the checks that every request passes before it reaches a route."""

import hmac
import logging

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.server.errors import ApiError
from specdec.server.service import Service

logger = logging.getLogger(__name__)

OPEN_ROUTES = frozenset({"/", "/health", "/ready"})
"""They need no key: probes carry none, and the page asks its user for one."""
ROUTES = OPEN_ROUTES | {"/metrics", "/v1/models", "/v1/completions", "/v1/chat/completions"}


class AdmissionMiddleware:
    """Refuses a request with a wrong Host header or API key, and counts every response."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        route = scope["path"].removeprefix(scope.get("root_path", "")) or "/"

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._service.metrics.responses.labels(
                    route if route in ROUTES else "other", message["status"]
                ).inc()
                logger.debug("%s %.200r %d", scope["method"], route, message["status"])
            await send(message)

        refusal = self._refusal(route, Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, count_and_send)

    def _refusal(self, route: str, headers: Headers) -> ApiError | None:
        hosts, key = self._service.settings.allowed_hosts, self._service.settings.api_key
        if hosts is not None and (host := _host_name(headers.get("host", ""))) not in hosts:
            message = (
                f"This server does not answer as {host!r:.80}. Use localhost, or start it with --allow-host."
            )
            return ApiError(403, message, code="host_not_allowed")
        if key is not None and route not in OPEN_ROUTES:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key.encode())):
                message = "The API key is missing or wrong. Send the header Authorization: Bearer KEY."
                return ApiError(401, message, code="invalid_api_key")
        return None


def _host_name(header: str) -> str:
    """Without the port, or the brackets of an IPv6 address."""
    return (header[1:].partition("]") if header.startswith("[") else header.partition(":"))[0].lower()
