"""Admission: the checks that every request passes before it reaches a route."""

import hmac
import ipaddress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from specdec.server.callers import API_KEY
from specdec.server.errors import ApiError, route_of
from specdec.server.settings import ServerSettings

PROBES = frozenset({"/health", "/ready"})
"""A cluster's probes carry no key, and name the pod's address as their host. They learn nothing private."""
OPERATORS_ROUTES = frozenset({"/metrics", "/reload"})


class AdmissionMiddleware:
    """Refuses a request with a wrong Host header or API key."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            scope = {**scope, API_KEY: admit(scope, self._settings)}
        except ApiError as refusal:
            return await refusal.response(scope)(scope, receive, send)
        await self._app(scope, receive, send)


def admit(scope: Scope, settings: ServerSettings) -> str | None:
    """Returns the request's API key, if it needs one."""
    route, headers, hosts = route_of(scope), Headers(scope=scope), settings.allowed_hosts
    if route in PROBES:
        return None
    if hosts is not None and (host := _host_name(headers.get("host", ""))) not in hosts:
        message = (
            f"This server does not answer as {host!r:.80}. Use localhost, or start it with --allow-host."
        )
        raise ApiError(403, message, code="host_not_allowed")
    if route == "/":  # the page asks its user for a key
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
    if route in OPERATORS_ROUTES and key != settings.api_keys[0]:
        raise ApiError(403, f"{route} concerns every caller. Send the server's first API key.")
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
