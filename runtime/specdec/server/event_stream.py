"""A response as server-sent events."""

import asyncio
from typing import Any

from starlette.types import Send

from specdec.server.backlog import Backlog
from specdec.server.encoding import encode
from specdec.server.errors import ApiError
from specdec.server.generation import Generation
from specdec.server.protocols.translator import Translator
from specdec.server.request_log import Record

HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
PULSE_SECONDS = 5.0
"""A stream that sent nothing since the last look gets a pulse, so it is never silent for twice as long."""


class EventStream:
    """One request's events, from the translator to the client."""

    def __init__(self, translator: Translator, generation: Generation) -> None:
        self._translator, self._generation = translator, generation
        self._backlog = Backlog()
        self._has_spoken = False

    async def fill(self, record: Record) -> None:
        """Queue the events as they come, until they end or fail, or the client stalls."""
        translator = self._translator
        pulses = asyncio.create_task(self._pulse())
        try:
            async for event in translator.events(self._generation):
                await self._put(event)
                if self._generation.unfinished:  # otherwise there is nothing left to cancel
                    await self._backlog.wait_for_reader()
            if translator.ends_with_done:
                self._backlog.put([b"data: [DONE]\n\n"])
        except Exception as error:  # too late for a status
            failure = ApiError.of(error)
            record.cause = failure.cause
            for event in translator.failure(failure):
                await self._put(event)
        finally:
            pulses.cancel()
        self._backlog.end()

    async def send_to(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        await self._backlog.send_to(send)

    async def _put(self, event: dict[str, Any] | None) -> None:
        self._has_spoken = True
        self._backlog.put(
            [b":\n\n"] if event is None else await encode_event(event, self._translator.named_events)
        )

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            if not self._has_spoken:
                self._generation.queue.put_nowait(None)
            self._has_spoken = False


async def encode_event(data: dict[str, Any], named: bool) -> list[bytes]:
    name = f"event: {data['type']}\n" if named else ""
    pieces = await encode(data, ascii_only=True)  # some clients split lines at U+2028 and its like
    pieces[0] = f"{name}data: ".encode() + pieces[0]
    pieces[-1] += b"\n\n"
    return pieces
