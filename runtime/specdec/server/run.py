"""The server as a process: its socket, and how it drains."""

import asyncio
import functools
import ipaddress
import logging
import socket
import ssl
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from specdec.errors import InvalidRequest
from specdec.server.connections import Connections
from specdec.server.service import Service
from specdec.server.tls import Handshake

logger = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 5
"""How long cancelled requests get to tell their clients, once a drain has run out of time."""
ACCEPT_BATCH = 16
"""Connections accepted at a time. A larger burst could use up the files before any connection is counted."""
LISTEN_BACKLOG = 2048
SEND_BUFFER_BYTES = 256 << 10
"""Left alone, the kernel takes megabytes for a client that does not read, and hides that it has stalled."""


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
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return (
        f"{scheme}://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{scheme}://{host}:{port}"
    )


def serve(
    app: FastAPI,
    listener: socket.socket,
    drain_seconds: float,
    on_ready: Callable[[], None],
    tls: ssl.SSLContext | None = None,
) -> None:
    """Answer requests until SIGTERM, Ctrl-C or Ctrl-Break, then finish those under way."""
    connections = Connections()
    config = limited_config(app, connections, tls)
    server = _DrainingServer(config, app.state.service, connections, drain_seconds, on_ready)
    # Windows' default event loop closes the listening socket when one `accept` fails.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(server.serve([listener]))


def limited_config(app: ASGIApp, connections: Connections, tls: ssl.SSLContext | None) -> uvicorn.Config:
    """For a uvicorn whose connections keep to our limits."""
    protocol: Any = functools.partial(Handshake, connections, tls) if tls else connections.protocol
    return uvicorn.Config(
        app,
        loop="asyncio",
        http=protocol,
        ws="none",
        backlog=ACCEPT_BATCH,
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=2 * SHUTDOWN_SECONDS,
    )


class _DrainingServer(uvicorn.Server):
    """Uvicorn shuts its port at the signal. This keeps it open, so that a balancer sees /ready fail."""

    def __init__(
        self,
        config: uvicorn.Config,
        service: Service,
        connections: Connections,
        drain_seconds: float,
        on_ready: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._service, self._drain_seconds, self._on_ready = service, drain_seconds, on_ready
        self._connections = connections
        self._deadline = 0.0
        self._announced = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(LISTEN_BACKLOG)  # asyncio has set the kernel's queue to ACCEPT_BATCH too
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # A dropped connection ends its request quietly. Uvicorn would cancel it, with a 500 and a traceback.
        asyncio.get_running_loop().call_later(SHUTDOWN_SECONDS, self._connections.drop_all)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        again = self._service.draining
        self._deadline = time.monotonic() + (0 if again else self._drain_seconds)
        self._service.draining = True

    async def on_tick(self, counter: int) -> bool:
        service = self._service
        if service.draining and service.requests and not self._announced:
            self._announced = True
            logger.warning("Finishing %d request(s). Signal again to cancel them.", service.requests)
        if service.draining and (self._idle() or time.monotonic() >= self._deadline):
            service.cancel_all()
            return True
        return await super().on_tick(counter)

    def _idle(self) -> bool:
        return not (self._service.requests or self._connections.unsent)
