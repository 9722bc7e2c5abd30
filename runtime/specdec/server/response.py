"""The response to one POST, from the request's first byte to the reply's last, or a hang-up."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from specdec.engine.offload import in_thread, tokenizing_turn
from specdec.server.body_budget import HeldBody
from specdec.server.callers import API_KEY, Caller
from specdec.server.context import Context
from specdec.server.encoding import encode
from specdec.server.errors import ApiError, invalid
from specdec.server.event_stream import EventStream
from specdec.server.protocols.fields import Json
from specdec.server.protocols.translator import Translator
from specdec.server.request import AFFINITY, new_id
from specdec.server.request_log import record_of
from specdec.server.service import Service
from specdec.server.store import Recalled


@dataclass
class Responder(ABC):
    """An ASGI endpoint. A framework's route would not notice a client leave before its reply has begun."""

    service: Service
    protocol: type[Translator]

    @property
    def _takes_images(self) -> bool:
        sources = self.service.models.sources.values()
        return self.protocol.has_messages and any(source.manifest.target.vision for source in sources)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self.service
        try:
            with service.admit(), contextlib.ExitStack() as held:
                async with service.until_shutdown():
                    data = await service.uploads.read(Request(scope, receive), self._takes_images)
                    body = held.enter_context(service.bodies.hold(data))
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
        hang_up = asyncio.create_task(wait_for_hang_up(receive))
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

    async def _open(
        self, body: HeldBody, scope: Scope, held: contextlib.AsyncExitStack
    ) -> tuple[Json, Context]:
        """Parse the body, and wait for the model that it names. `held` keeps that loaded."""
        service = self.service

        def parse() -> tuple[Json, Caller, Recalled]:
            fields = self.protocol.parse_body(body.data)
            caller = Caller.of(fields, scope[API_KEY], service.settings.single_user)
            return fields, caller, self.protocol.recall(fields, caller, service.store)

        async with service.until_shutdown():
            async with body.turn():  # megabytes of JSON take long enough to stall other clients' streams
                fields, caller, recalled = await in_thread(body.threads, parse)
            service.uploads.check_conversation(
                len(body.data) + sum(map(len, recalled.data)), self._takes_images
            )
            body.grow(recalled.data)
            if not isinstance(fields.get("model"), str | None):
                raise invalid("model", "model: Input should be a valid string.")
            source, record = service.models.find(fields.get("model")), record_of(scope)
            record.model = source.name
            engine = await held.enter_async_context(service.models.use(source))
        id_ = new_id(scope.get(AFFINITY))
        return fields, Context(engine, source.name, caller, id_, record, service.store, recalled)

    async def _translate(self, body: HeldBody, scope: Scope, held: contextlib.AsyncExitStack) -> Translator:
        fields, context = await self._open(body, scope, held)
        tokenizing_turn.set(body.turn)  # for the rest of this request's task
        async with self.service.until_shutdown():
            async with body.turn():
                translator = await in_thread(body.threads, lambda: self.protocol(context, fields))
            await translator.settle()
        return translator

    async def _tokenized(self, reply: Callable[[], Json], body: HeldBody) -> list[bytes]:
        """`reply` may tokenise the whole body."""
        async with self.service.until_shutdown(), body.turn():
            return await encode(await in_thread(body.threads or self.service.tokenizing, reply))

    @abstractmethod
    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None:
        """It lets go of the model before it waits for a reader, so a slow one holds up no other model."""


class GenerationResponder(Responder):
    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None:
        async with contextlib.AsyncExitStack() as held:
            translator = await self._translate(body, scope, held)
            generation = await held.enter_async_context(
                self.service.run(translator.context, translator.request)
            )
            if translator.request.stream:
                stream = EventStream(translator, generation)
                sending = asyncio.create_task(stream.send_to(send))
                try:
                    await stream.fill(translator.context.record)
                    await held.aclose()
                    return await sending
                finally:
                    sending.cancel()
            reply = await translator.whole(generation)
        await send_json(await encode(reply), send)


@dataclass
class CountResponder(Responder):
    """For the routes that count the tokens of a protocol's request."""

    reply: Callable[[int], Json]

    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None:
        async with contextlib.AsyncExitStack() as held:
            translator = await self._translate(body, scope, held)
            pieces = await self._tokenized(lambda: self.reply(len(translator.tokenize())), body)
        await send_json(pieces, send)


@dataclass
class TokensResponder(Responder):
    """For the routes that need the tokenizer alone."""

    reply: Callable[[Context, Json], Json]

    @property
    def _takes_images(self) -> bool:
        return False  # a larger body could be raw text, and nothing else bounds the work on that

    async def _answer(self, body: HeldBody, scope: Scope, send: Send) -> None:
        async with contextlib.AsyncExitStack() as held:
            fields, context = await self._open(body, scope, held)
            pieces = await self._tokenized(lambda: self.reply(context, fields), body)
        await send_json(pieces, send)


async def send_json(pieces: list[bytes], send: Send) -> None:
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


async def wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
