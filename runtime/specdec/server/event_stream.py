"""A response as server-sent events, with a bound on what a slow reader leaves in memory."""

import asyncio
from typing import Any

from starlette.types import Send

from specdec.server.encoding import encode
from specdec.server.errors import ApiError
from specdec.server.protocols.translator import Translator
from specdec.server.service import Generation
from specdec.server.settings import MAX_UNREAD_BYTES

HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
STALL_SECONDS = 10.0
"""For a client that is over `MAX_UNREAD_BYTES` behind to take some more."""


class EventStream:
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

    async def fill(self, translator: Translator, generation: Generation) -> None:
        """Queue the events as they come, until they end or fail, or the client stalls."""
        named = translator.named_events
        try:
            async for event in translator.events(generation):
                self._put([b":\n\n"] if event is None else await _encode_event(event, named))
                if generation.unfinished:  # otherwise there is nothing left to cancel
                    await self._wait_for_reader()
            if not named:
                self._put([b"data: [DONE]\n\n"])
        except Exception as error:  # too late for a status
            for event in translator.failure(ApiError.of(error)):
                self._put(await _encode_event(event, named))
        self._unsent.put_nowait(None)

    async def send_to(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        while (event := await self._unsent.get()) is not None:
            for piece in event:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                self._unsent_bytes -= len(piece)
                self._piece_sent.set()
        await send({"type": "http.response.body", "body": b""})

    def _put(self, event: list[bytes]) -> None:
        self._unsent_bytes += sum(map(len, event))
        self._unsent.put_nowait(event)

    async def _wait_for_reader(self) -> None:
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


async def _encode_event(data: dict[str, Any], named: bool) -> list[bytes]:
    name = f"event: {data['type']}\n" if named else ""
    pieces = await encode(data, ascii_only=True)  # some clients split lines at U+2028 and its like
    pieces[0] = f"{name}data: ".encode() + pieces[0]
    pieces[-1] += b"\n\n"
    return pieces


def _too_slow() -> ApiError:
    message = (
        f"The request was cancelled, since over {MAX_UNREAD_BYTES} bytes of its stream were left unread for "
        f"{STALL_SECONDS:g} s. Read events as they come, or leave stream out."
    )
    return ApiError(408, message, code="slow_reader")
