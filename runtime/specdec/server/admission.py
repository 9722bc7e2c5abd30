"""Admission: the checks that every request passes before it reaches a route."""

import hmac
import ipaddress
import logging
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.server.callers import API_KEY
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

        try:
            scope = {**scope, API_KEY: self._admit(route, scope)}
        except ApiError as refusal:
            return await refusal.response(scope)(scope, receive, count_and_send)
        await self._app(scope, receive, count_and_send)

    def _admit(self, route: str, scope: Scope) -> str | None:
        """Returns the request's API key, if it needs one."""
        settings, headers = self._service.settings, Headers(scope=scope)
        hosts = settings.allowed_hosts
        if hosts is not None and (host := _host_name(headers.get("host", ""))) not in hosts:
            message = (
                f"This server does not answer as {host!r:.80}. Use localhost, or start it with --allow-host."
            )
            raise ApiError(403, message, code="host_not_allowed")
        if route in OPEN_ROUTES:
            return None
        if not settings.api_keys:
            # `specdec serve` checks this at its start. In another's server, the address shows only now.
            if not settings.allow_no_key and _came_from_network(scope):
                message = (
                    "This server has no API key, so it answers only on the loopback. "
                    "Its operator can give it api_keys, or allow_no_key."
                )
                raise ApiError(403, message, code="api_key_required")
            return None
        key = _matching_key(headers, settings.api_keys)
        if key is None:
            message = "The API key is missing or wrong. Send Authorization: Bearer KEY, or X-Api-Key: KEY."
            raise ApiError(401, message, code="invalid_api_key")
        if route == "/metrics" and key != settings.api_keys[0]:
            raise ApiError(403, "The metrics count every caller's tokens. Send the server's first API key.")
        return key


def _matching_key(headers: Headers, keys: tuple[str, ...]) -> str | None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    for offered in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        for key in keys:
            if hmac.compare_digest(offered.strip().encode(), key.encode()):
                return key
    return None


def _came_from_network(scope: Scope) -> bool:
    """Whether the connection's own end has an IP address other than the loopback."""
    try:
        address = ipaddress.ip_address((scope.get("server") or [""])[0])
    except ValueError:  # a Unix socket, or a client in this process
        return False
    return not (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _host_name(header: str) -> str:
    """Without the port, or the brackets of an IPv6 address."""
    return (header[1:].partition("]") if header.startswith("[") else header.partition(":"))[0].lower()
