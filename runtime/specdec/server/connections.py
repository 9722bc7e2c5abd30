"""Client connections: how long one may keep the server waiting, and how many may be open.

Uvicorn sets no deadline for a request's headers or for a client to read, and accepts until no file is left.
"""

import asyncio
import enum
import sys
from typing import Any, ClassVar, Protocol

from uvicorn.protocols.http.h11_impl import H11Protocol

from specdec.server.settings import HEADER_SECONDS, MAX_CONNECTIONS, READ_SECONDS

SPARE_FILES = 256
"""File descriptors kept for the models, and for connections that are accepted but not yet counted."""
_WINDOWS_CONNECTIONS = 400
"""`select` takes 512 sockets there. The rest are for connections that are not yet counted, or closing."""


class Wait(enum.Enum):
    """What the server is waiting for a client to do."""

    SEND_HEADERS = enum.auto()
    SEND_BODY = enum.auto()
    READ_RESPONSE = enum.auto()


class Droppable(Protocol):
    def drop(self) -> None: ...


class Connections:
    """The open connections of one server."""

    def __init__(self) -> None:
        self.limit = _connection_limit()
        self.open: set[Droppable] = set()
        self.waiting: dict[Droppable, Wait] = {}
        """Those that wait for their client, the longest wait first."""
        self.protocol: type[Connection] = type("Connection", (Connection,), {"pool": self})
        """The class from which uvicorn makes this server's connections."""

    @property
    def unsent(self) -> bool:
        """Whether any client has yet to take a response."""
        return Wait.READ_RESPONSE in self.waiting.values()

    def make_room(self) -> None:
        """Drop the connection that has waited longest for its client, if there are too many."""
        if len(self.open) > self.limit:
            # This is the new connection itself only if the server is at work on all the others.
            next(iter(self.waiting)).drop()

    def drop_all(self) -> None:
        for connection in self.open.copy():
            connection.drop()


class Connection(H11Protocol):
    """Uvicorn's HTTP/1.1 connection, which is dropped if its client stalls."""

    pool: ClassVar[Connections]
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # `pause_writing` then reports any byte that cannot be sent. TLS would pause at once at 0.
        transport.set_write_buffer_limits(1 if transport.get_extra_info("ssl_object") else 0, 0)
        self.pool.open.add(self)
        self._update()
        self.pool.make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update()

    def drop(self) -> None:
        """Close at once. The application sees a hang-up, and cancels the request."""
        self._forget()
        self.transport.abort()

    def _current_wait(self) -> Wait | None:
        if self.flow.write_paused:
            return Wait.READ_RESPONSE
        if self.cycle is None or self.cycle.response_complete:
            return Wait.SEND_HEADERS
        return Wait.SEND_BODY if self.cycle.more_body else None

    def _update(self) -> None:
        """Start the clock when a new wait begins. A trickle of header bytes does not restart it."""
        wait = self._current_wait()
        if self not in self.pool.open or wait is self.pool.waiting.get(self):
            return
        self._end_wait()
        if wait is not None:
            self.pool.waiting[self] = wait
        # The body's deadline is in `Uploads`, which can still answer with a 408.
        if wait is Wait.SEND_HEADERS:
            self._deadline = self.loop.call_later(HEADER_SECONDS, self.drop)
        elif wait is Wait.READ_RESPONSE:
            self._expect_reading(sys.maxsize)

    def _expect_reading(self, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent < unsent_before:
            self._deadline = self.loop.call_later(READ_SECONDS, self._expect_reading, unsent)
        else:
            self.drop()

    def _end_wait(self) -> None:
        self.pool.waiting.pop(self, None)
        if self._deadline is not None:
            self._deadline.cancel()

    def _forget(self) -> None:
        self._end_wait()
        self.pool.open.discard(self)


def _connection_limit() -> int:
    if sys.platform == "win32":
        return min(MAX_CONNECTIONS, _WINDOWS_CONNECTIONS)
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if files == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, max(files - SPARE_FILES, files // 2))
