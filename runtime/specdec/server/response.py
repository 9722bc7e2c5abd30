"""The response to one generation request, from the request's first byte to the reply's last, or a hang-up."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from specdec.server.body import parse_object, read_body
from specdec.server.errors import ApiError
from specdec.server.event_stream import EventStream
from specdec.server.protocols.openai.replies import Reply
from specdec.server.request import GenerationRequest
from specdec.server.service import Service

Parser = Callable[[dict[str, Any]], GenerationRequest]


class Responder:
    """An ASGI endpoint. A framework's route would not notice a client leave before its reply has begun."""

    def __init__(self, service: Service, parse: Parser, reply: type[Reply]):
        self._service, self._parse, self._reply = service, parse, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.admit():
                request = await self._read(scope, receive)
                answer = asyncio.create_task(
                    self._stream(request, send)
                    if request.body.stream
                    else self._whole(request, scope, receive, send)
                )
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

    async def _read(self, scope: Scope, receive: Receive) -> GenerationRequest:
        async with self._service.until_shutdown():
            body = await read_body(Request(scope, receive), self._service.settings.max_body_bytes)
            # Megabytes of JSON take long enough to stall other clients' streams.
            return await asyncio.to_thread(lambda: self._parse(parse_object(body)))

    async def _whole(self, request: GenerationRequest, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._service.run(request) as events:
            response = JSONResponse(await self._reply(self._service, request).whole(events))
        await response(scope, receive, send)

    async def _stream(self, request: GenerationRequest, send: Send) -> None:
        stream = EventStream()
        with contextlib.ExitStack() as cleanup:
            async with self._service.run(request) as events:
                sending = asyncio.create_task(stream.send_to(send))
                cleanup.callback(sending.cancel)
                await stream.fill(self._reply(self._service, request).chunks(events))
            await sending  # outside `run`, so a slow reader holds nothing of the engine's


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
