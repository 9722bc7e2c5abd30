"""What a stream's reader has yet to take, with a bound on what a slow one leaves in memory."""

import asyncio

from starlette.types import Send

from specdec.server.errors import ApiError
from specdec.server.settings import MAX_UNREAD_BYTES

STALL_SECONDS = 10.0
"""For a client that is over `MAX_UNREAD_BYTES` behind to take some more."""


class Backlog:
    """The events not yet sent to a client.

    The engine never waits for a reader. When too many events wait here, no more are written, and the engine's
    chunks wait instead. Being behind is no fault of the client's, since one event can be of any size. Only a
    client that is behind and has stopped reading loses its request.
    """

    def __init__(self) -> None:
        self._unsent: asyncio.Queue[list[bytes] | None] = asyncio.Queue()
        """Each event in its pieces. None marks the end."""
        self._unsent_bytes = 0
        self._piece_sent = asyncio.Event()

    def put(self, event: list[bytes]) -> None:
        self._unsent_bytes += sum(map(len, event))
        self._unsent.put_nowait(event)

    def end(self) -> None:
        self._unsent.put_nowait(None)

    async def send_to(self, send: Send) -> None:
        """Send the response's body, until its end."""
        while (event := await self._unsent.get()) is not None:
            for piece in event:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                self._unsent_bytes -= len(piece)
                self._piece_sent.set()
        await send({"type": "http.response.body", "body": b""})

    async def wait_for_reader(self) -> None:
        """Return once there is room for more. If the reader has stalled, drop what waits, and raise."""
        await asyncio.sleep(0)  # with a backlog of chunks, nothing else here would let other tasks run
        while self._unsent_bytes > MAX_UNREAD_BYTES:
            self._piece_sent.clear()
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await self._piece_sent.wait()
            except TimeoutError:
                # An event that is partly sent has left the queue, so the error never lands inside one.
                while not self._unsent.empty():
                    self._unsent.get_nowait()
                raise _too_slow() from None


def _too_slow() -> ApiError:
    message = (
        f"The request was cancelled, since over {MAX_UNREAD_BYTES} bytes of its stream were left unread for "
        f"{STALL_SECONDS:g} s. Read events as they come, or leave stream out."
    )
    return ApiError(408, message, code="slow_reader")
