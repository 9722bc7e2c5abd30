"""One generation over HTTP, from the request's first byte to the reply's last, or to a hang-up."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from specdec.server.body import parse_object, read_body
from specdec.server.errors import ApiError
from specdec.server.orders import Order
from specdec.server.replies import Json, Reply
from specdec.server.service import Service

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Exchange:
    """An ASGI endpoint. A framework's route would not notice a client leave before its reply has begun."""

    def __init__(self, service: Service, parse: Callable[[dict[str, Any]], Order], reply: type[Reply]):
        self._service, self._parse, self._reply = service, parse, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.admit():
                body = await read_body(Request(scope, receive), self._service.settings.max_body_bytes)
                answer = asyncio.create_task(self._answer(body, scope, receive, send))
                hang_up = asyncio.create_task(_hang_up(receive))
                try:
                    await asyncio.wait((answer, hang_up), return_when=asyncio.FIRST_COMPLETED)
                    if answer.done():
                        answer.result()
                finally:
                    answer.cancel()
                    hang_up.cancel()
        except ClientDisconnect:
            pass
        except Exception as error:
            await ApiError.of(error).response()(scope, receive, send)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        # Megabytes of JSON take long enough to stall other clients' streams.
        order = await asyncio.to_thread(lambda: self._parse(parse_object(body)))
        async with self._service.run(order) as events:
            reply = self._reply(self._service, order)
            if order.request.stream:
                await _send_events(reply.chunks(events), send)
            else:
                await JSONResponse(await reply.whole(events))(scope, receive, send)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _send_events(chunks: AsyncIterator[Json], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    last = b"data: [DONE]\n\n"
    try:
        async for chunk in chunks:
            await send({"type": "http.response.body", "body": _event(chunk), "more_body": True})
    except Exception as error:  # too late for a status; OpenAI's clients raise on this event
        last = _event(ApiError.of(error).body())
    await send({"type": "http.response.body", "body": last})


def _event(data: Json) -> bytes:
    # ASCII alone: some clients split lines at U+2028 and its like.
    return b"data: %s\n\n" % json.dumps(data, separators=(",", ":"), ensure_ascii=True).encode()
