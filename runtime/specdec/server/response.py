"""The response to one POST, from the request's first byte to the reply's last, or a hang-up."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from specdec.engine.offload import in_thread
from specdec.options import RequestOptions
from specdec.server.body import parse_object
from specdec.server.body_budget import HeldBody
from specdec.server.callers import API_KEY, caller_options
from specdec.server.encoding import encode
from specdec.server.errors import ApiError
from specdec.server.event_stream import EventStream
from specdec.server.protocols.fields import Json
from specdec.server.protocols.translator import Translator
from specdec.server.service import Generation, Service


@dataclass
class Responder(ABC):
    """An ASGI endpoint. A framework's route would not notice a client leave before its reply has begun."""

    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self.service
        try:
            with service.admit(), contextlib.ExitStack() as held:
                async with service.until_shutdown():
                    body = held.enter_context(
                        service.bodies.hold(await service.uploads.read(Request(scope, receive)))
                    )
                await self._answer_unless_hung_up(body, scope, receive, send)
        except ClientDisconnect as error:
            _drop_tracebacks(error)
        except Exception as error:
            response = ApiError.of(error).response(scope)
            _drop_tracebacks(error)
            await response(scope, receive, send)

    async def _answer_unless_hung_up(
        self, body: HeldBody, scope: Scope, receive: Receive, send: Send
    ) -> None:
        answer = asyncio.create_task(self._answer(body, scope, send))
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            await asyncio.wait((answer, hang_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            try:
                await body.turn_ended()
            finally:
                answer.cancel()
        if answer.done():
            answer.result()

    def _parse(self, body: HeldBody, scope: Scope) -> tuple[Json, RequestOptions]:
        """The body's fields, and the options that say whose request it is."""
        fields = parse_object(body.data)
        return fields, caller_options(fields, scope[API_KEY], self.service.settings.single_user)

    @abstractmethod
    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None: ...


@dataclass
class GenerationResponder(Responder):
    protocol: type[Translator]

    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None:
        service = self.service
        async with contextlib.AsyncExitStack() as running:
            async with service.until_shutdown():
                turn = running.enter_context(await body.wait_for_turn())
                # Megabytes of JSON take long enough to stall other clients' streams.
                translator = await in_thread(
                    body.threads, lambda: self.protocol(service, *self._parse(body, scope))
                )
            generation = await running.enter_async_context(service.run(translator.request))
            turn.close()
            if translator.request.stream:
                return await _stream(translator, generation, running, send)
            reply = await translator.whole(generation)
        await _send_json(await encode(reply), send)


@dataclass
class TokensResponder(Responder):
    """For the routes that need the tokenizer alone."""

    reply: Callable[[Service, Json, RequestOptions], Json]

    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None:
        service = self.service
        threads = body.threads or service.tokenizing
        async with service.until_shutdown():
            with await body.wait_for_turn():
                pieces = await encode(
                    await in_thread(threads, lambda: self.reply(service, *self._parse(body, scope)))
                )
        await _send_json(pieces, send)


async def _stream(
    translator: Translator, generation: Generation, running: contextlib.AsyncExitStack, send: Send
) -> None:
    """`running` holds the request on the engine."""
    stream = EventStream()
    sending = asyncio.create_task(stream.send_to(send))
    try:
        await stream.fill(translator, generation)
        await running.aclose()  # so that a slow reader holds nothing of the engine's
        await sending
    finally:
        sending.cancel()


async def _send_json(pieces: list[bytes], send: Send) -> None:
    """Send one piece at a time, so that the transport never holds a second copy of a large reply."""
    length = sum(map(len, pieces))
    headers = [(b"content-length", b"%d" % length), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for piece in pieces[:-1]:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        await asyncio.sleep(0)  # `send` lets other tasks run only when the client is behind
    await send({"type": "http.response.body", "body": pieces[-1]})


def _drop_tracebacks(error: BaseException) -> None:
    """Free the body that the frames of a failed request hold.

    They and the error refer to each other, and the garbage collector may not look at them for a long time.
    """
    errors: list[BaseException | None] = [error]
    while errors:
        link = errors.pop()
        if link is not None and link.__traceback__ is not None:
            link.__traceback__ = None
            errors += [link.__cause__, link.__context__]


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
