"""The response to one POST, from the request's first byte to the reply's last, or a hang-up."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from specdec.server.body import parse_object, read_body
from specdec.server.callers import API_KEY, caller_options
from specdec.server.errors import ApiError
from specdec.server.event_stream import EventStream
from specdec.server.protocols.fields import Json
from specdec.server.protocols.translator import Translator
from specdec.server.service import Service


@dataclass
class Responder(ABC):
    """An ASGI endpoint. A framework's route would not notice a client leave before its reply has begun."""

    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self.service.admit():
                async with self.service.until_shutdown():
                    body = await read_body(Request(scope, receive), self.service.settings.max_body_bytes)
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
            await ApiError.of(error).response(scope)(scope, receive, send)

    @abstractmethod
    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None: ...


@dataclass
class GenerationResponder(Responder):
    protocol: type[Translator]

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.service.until_shutdown():
            # Megabytes of JSON take long enough to stall other clients' streams.
            translator = await asyncio.to_thread(self._translate, body, scope)
        if translator.request.stream:
            return await self._stream(translator, send)
        async with self.service.run(translator.request) as generation:
            response = JSONResponse(await translator.whole(generation))
        await response(scope, receive, send)

    def _translate(self, body: bytes, scope: Scope) -> Translator:
        fields = parse_object(body)
        translator = self.protocol(self.service, fields)
        translator.request.options.update(
            caller_options(fields, scope[API_KEY], self.service.settings.single_user)
        )
        return translator

    async def _stream(self, translator: Translator, send: Send) -> None:
        stream = EventStream()
        with contextlib.ExitStack() as cleanup:
            async with self.service.run(translator.request) as generation:
                sending = asyncio.create_task(stream.send_to(send))
                cleanup.callback(sending.cancel)
                await stream.fill(translator, generation)
            await sending  # outside `run`, so a slow reader holds nothing of the engine's


@dataclass
class TokensResponder(Responder):
    """For the routes that need the tokenizer alone."""

    reply: Callable[[Service, Json], Json]

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.service.until_shutdown():
            response = await asyncio.get_running_loop().run_in_executor(
                self.service.tokenizing, lambda: JSONResponse(self.reply(self.service, parse_object(body)))
            )
        await response(scope, receive, send)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
