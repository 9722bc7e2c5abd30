"""Admission: the checks that every request passes before it reaches a route."""

import hmac
import logging
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.server.errors import ApiError, route_of
from specdec.server.service import Service

logger = logging.getLogger(__name__)

OPEN_ROUTES = frozenset({"/", "/health", "/ready"})
"""They need no key: probes carry none, and the page asks its user for one."""


class AdmissionMiddleware:
    """Refuses a request with a wrong Host header or API key, and counts every response."""

    def __init__(self, app: ASGIApp, service: Service, routes: Collection[str]) -> None:
        """Responses of other paths than `routes` are counted together."""
        self._app, self._service, self._routes = app, service, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        route = route_of(scope)

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._service.metrics.responses.labels(
                    route if route in self._routes else "other", message["status"]
                ).inc()
                logger.debug("%s %.200r %d", scope["method"], route, message["status"])
            await send(message)

        refusal = self._refusal(route, Headers(scope=scope))
        await (refusal.response(scope) if refusal else self._app)(scope, receive, count_and_send)

    def _refusal(self, route: str, headers: Headers) -> ApiError | None:
        hosts, key = self._service.settings.allowed_hosts, self._service.settings.api_key
        if hosts is not None and (host := _host_name(headers.get("host", ""))) not in hosts:
            message = (
                f"This server does not answer as {host!r:.80}. Use localhost, or start it with --allow-host."
            )
            return ApiError(403, message, code="host_not_allowed")
        if key is not None and route not in OPEN_ROUTES:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            offered = (given if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(text.strip().encode(), key.encode()) for text in offered):
                message = (
                    "The API key is missing or wrong. Send Authorization: Bearer KEY, or X-Api-Key: KEY."
                )
                return ApiError(401, message, code="invalid_api_key")
        return None


def _host_name(header: str) -> str:
    """Without the port, or the brackets of an IPv6 address."""
    return (header[1:].partition("]") if header.startswith("[") else header.partition(":"))[0].lower()
