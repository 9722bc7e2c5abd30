"""The response to one POST, from the request's first byte to the reply's last, or a hang-up."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from specdec.engine.offload import in_thread, tokenizing_turn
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

    def _caller(self, fields: Json, scope: Scope) -> RequestOptions:
        """The options that say whose request it is."""
        return caller_options(fields, scope[API_KEY], self.service.settings.single_user)

    async def _translate(self, protocol: type[Translator], body: HeldBody, scope: Scope) -> Translator:
        def read() -> Translator:
            fields = protocol.parse_body(body.data)
            return protocol(self.service, fields, self._caller(fields, scope))

        tokenizing_turn.set(body.turn)  # for the rest of this request's task
        async with self.service.until_shutdown():
            async with body.turn():  # megabytes of JSON take long enough to stall other clients' streams
                translator = await in_thread(body.threads, read)
            self.service.check(translator.request)
            await translator.settle()
        return translator

    async def _send_tokenized(self, reply: Callable[[], Json], body: HeldBody, send: Send) -> None:
        """`reply` may tokenise the whole body."""
        async with self.service.until_shutdown(), body.turn():
            pieces = await encode(await in_thread(body.threads or self.service.tokenizing, reply))
        await _send_json(pieces, send)

    @abstractmethod
    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None: ...


@dataclass
class GenerationResponder(Responder):
    protocol: type[Translator]

    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None:
        translator = await self._translate(self.protocol, body, scope)
        async with contextlib.AsyncExitStack() as running:
            generation = await running.enter_async_context(self.service.run(translator.request))
            if translator.request.stream:
                return await _stream(translator, generation, running, send)
            reply = await translator.whole(generation)
        await _send_json(await encode(reply), send)


@dataclass
class CountResponder(Responder):
    """For the routes that count the tokens of a protocol's request."""

    protocol: type[Translator]
    reply: Callable[[int], Json]

    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None:
        request = (await self._translate(self.protocol, body, scope)).request
        await self._send_tokenized(lambda: self.reply(len(self.service.tokenize(request))), body, send)


@dataclass
class TokensResponder(Responder):
    """For the routes that need the tokenizer alone."""

    reply: Callable[[Service, Json, RequestOptions], Json]

    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None:
        def reply() -> Json:
            fields = parse_object(body.data)
            return self.reply(self.service, fields, self._caller(fields, scope))

        await self._send_tokenized(reply, body, send)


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
