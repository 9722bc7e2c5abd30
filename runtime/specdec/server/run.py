"""The server as a process: its socket, and how it drains."""

import ipaddress
import logging
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from specdec.errors import InvalidRequest
from specdec.server.service import Service

logger = logging.getLogger(__name__)

FAREWELL_SECONDS = 5
"""How long cancelled requests get to tell their clients, once a drain has run out of time."""


def bind(host: str, port: int) -> socket.socket:
    """Take the port now, so that a clash shows before the models load. Clients wait until `serve` begins."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(
            f"Cannot listen on {host!r}, port {port}: {reason}. Change --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # tokens must not wait for a full packet
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def serve(app: FastAPI, listener: socket.socket, drain_seconds: float, on_ready: Callable[[], None]) -> None:
    """Answer requests until SIGTERM or Ctrl-C, then finish those under way."""
    config = uvicorn.Config(
        app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=FAREWELL_SECONDS
    )
    _DrainingServer(config, app.state.service, drain_seconds, on_ready).run([listener])


class _DrainingServer(uvicorn.Server):
    """Uvicorn shuts its port at the signal. This keeps it open, so that a balancer sees /ready fail."""

    def __init__(
        self, config: uvicorn.Config, service: Service, drain_seconds: float, on_ready: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._service, self._drain_seconds, self._on_ready = service, drain_seconds, on_ready
        self._deadline = 0.0
        self._announced = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        again = self._service.draining
        self._deadline = time.monotonic() + (0 if again else self._drain_seconds)
        self._service.draining = True

    async def on_tick(self, counter: int) -> bool:
        service = self._service
        if service.draining and service.requests and not self._announced:
            self._announced = True
            logger.warning("Finishing %d request(s). Signal again to cancel them.", service.requests)
        if service.draining and (not service.requests or time.monotonic() >= self._deadline):
            service.cancel_all()
            return True
        return await super().on_tick(counter)
