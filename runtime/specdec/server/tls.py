"""TLS for the server's connections.

asyncio shows a protocol its connection only after the handshake. Until then no limit of ours would count it,
so the handshake is begun here, on a connection that is already counted.
"""

import asyncio
import ssl
from typing import Any

from specdec.errors import InvalidRequest
from specdec.server.connections import Connection, Connections, Wait
from specdec.server.settings import HEADER_SECONDS


def load_context(certificate: str, key: str | None) -> ssl.SSLContext:
    """`key` is None if the certificate's file holds it too."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # OpenSSL would ask for one on the terminal
    except OSError as error:
        raise InvalidRequest(
            f"Cannot use {certificate!r} for TLS: {error.strerror or error}. Give --tls-cert a certificate "
            "in PEM, and --tls-key its private key, with no password."
        ) from error
    return context


class Handshake(asyncio.Protocol):
    """A connection until its TLS is set up. It then hands over to a `Connection`."""

    def __init__(self, pool: Connections, context: ssl.SSLContext, **arguments: Any) -> None:
        """`arguments` are those with which uvicorn makes a connection."""
        self._pool, self._context, self._arguments = pool, context, arguments
        self._early = bytearray()  # a request may arrive together with the handshake's end
        self._is_lost = False

    def connection_made(self, transport: Any) -> None:
        self._socket = transport
        transport.pause_reading()
        transport.set_write_buffer_limits(0)  # so that what a client does not read piles up in one place
        self._task = asyncio.create_task(self._shake_hands())
        self._pool.open.add(self)
        self._pool.waiting[self] = Wait.SEND_HEADERS
        self._pool.make_room()

    def data_received(self, data: bytes) -> None:
        self._early += data

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True

    def drop(self) -> None:
        self._forget()
        self._task.cancel()
        self._socket.abort()

    async def _shake_hands(self) -> None:
        try:
            secure = await asyncio.get_running_loop().start_tls(
                self._socket, self, self._context, server_side=True, ssl_handshake_timeout=HEADER_SECONDS
            )
        except OSError:  # plain HTTP, a refused certificate, a timeout or a hang-up
            return
        finally:
            self._forget()
        if secure is None or self._is_lost:
            return
        connection: Connection = self._pool.protocol(**self._arguments)
        secure.set_protocol(connection)
        connection.connection_made(secure)
        if self._early:
            connection.data_received(bytes(self._early))

    def _forget(self) -> None:
        self._pool.open.discard(self)
        self._pool.waiting.pop(self, None)
