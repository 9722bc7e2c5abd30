"""A response as server-sent events, with a bound on what a slow reader leaves in memory."""

import asyncio
import json
from typing import Any

from starlette.types import Send

from specdec.server.errors import ApiError
from specdec.server.protocols.translator import Translator
from specdec.server.service import Generation
from specdec.server.settings import MAX_UNREAD_BYTES

HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class EventStream:
    """The events not yet sent to a client. The engine never waits for a reader, so they queue here."""

    def __init__(self) -> None:
        self._unsent: asyncio.Queue[bytes | None] = asyncio.Queue()  # None marks the end
        self._unsent_bytes = 0

    async def fill(self, translator: Translator, generation: Generation) -> None:
        """Queue the events as they come, until they end or fail, or the client is too far behind."""
        named = translator.named_events
        try:
            async for event in translator.events(generation):
                # The events that close a reply come at once, and may each repeat all of its text.
                if self._unsent_bytes > MAX_UNREAD_BYTES and generation.unfinished:
                    self._discard()
                    raise _too_slow()
                self._put(_event(event, named))
            if not named:
                self._put(b"data: [DONE]\n\n")
        except Exception as error:  # too late for a status
            for event in translator.failure(ApiError.of(error)):
                self._put(_event(event, named))
        self._unsent.put_nowait(None)

    async def send_to(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        while (event := await self._unsent.get()) is not None:
            self._unsent_bytes -= len(event)
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    def _put(self, event: bytes) -> None:
        self._unsent_bytes += len(event)
        self._unsent.put_nowait(event)

    def _discard(self) -> None:
        while not self._unsent.empty():
            self._unsent.get_nowait()
        self._unsent_bytes = 0


def _event(data: dict[str, Any], named: bool) -> bytes:
    name = f"event: {data['type']}\n" if named else ""
    # ASCII alone: some clients split lines at U+2028 and its like.
    return f"{name}data: {json.dumps(data, separators=(',', ':'), ensure_ascii=True)}\n\n".encode()


def _too_slow() -> ApiError:
    message = (
        f"The request was cancelled, since over {MAX_UNREAD_BYTES} bytes of its stream were left unread. "
        "Read events as they come, or leave stream out."
    )
    return ApiError(408, message, code="slow_reader")
