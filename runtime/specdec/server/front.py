"""The application before several replicas. It holds clients to their limits, and routes their chats."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncGenerator, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.engine.offload import in_thread
from specdec.server import affinity
from specdec.server.admission import admit
from specdec.server.backlog import Backlog
from specdec.server.body import Uploads, parse_object
from specdec.server.body_budget import BodyBudget
from specdec.server.callers import Caller
from specdec.server.errors import ApiError, route_of
from specdec.server.event_stream import HEADERS, encode_event
from specdec.server.request import AFFINITY, TAG_LENGTH
from specdec.server.request_log import RequestLog
from specdec.server.response import wait_for_hang_up
from specdec.server.settings import ServerSettings

logger = logging.getLogger(__name__)

Forward = Callable[[Scope, bytes], AsyncGenerator[Message, None]]
"""Gives a request to the replica of its tag, and yields the messages of `answer`. Closing it hangs up."""

_FORWARDED = (
    "type",
    "http_version",
    "method",
    "scheme",
    "path",
    "root_path",
    "query_string",
    "headers",
    "server",
)
_TRIES = 3
"""If its replica is full or gone, a request tries others, and has its prompt read again."""


class Front:
    def __init__(self, settings: ServerSettings, forward: Forward) -> None:
        self._settings, self._forward = settings, forward
        self._uploads, self._bodies = Uploads(settings.max_body_bytes), BodyBudget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            with contextlib.ExitStack() as held:
                data, place = await self._read(scope, receive, held)
                relay = asyncio.create_task(self._relay(scope, data, place, send))
                hang_up = asyncio.create_task(wait_for_hang_up(receive))
                held.callback(relay.cancel)
                held.callback(hang_up.cancel)
                await asyncio.wait((relay, hang_up), return_when=asyncio.FIRST_COMPLETED)
                if relay.done():
                    relay.result()
        except ClientDisconnect:
            pass
        except ApiError as error:  # a replica logs the requests that reach it
            await RequestLog(_refusing(error), lambda _: "other", lambda *_: None)(scope, receive, send)

    async def _read(
        self, scope: Scope, receive: Receive, held: contextlib.ExitStack
    ) -> tuple[bytes, affinity.Affinity]:
        """The body of a request that is not admitted stays unread. A replica then refuses it."""
        stored = affinity.of_id(route_of(scope).rpartition("/")[2])
        try:
            api_key = admit(scope, self._settings)
        except ApiError:
            return b"", _anywhere()
        if scope["method"] != "POST":
            return b"", stored or _anywhere()
        # Only a replica knows whether its model takes images, so it checks the size again.
        data = await self._uploads.read(Request(scope, receive), with_images=True)
        body = held.enter_context(self._bodies.hold(data))

        def find() -> affinity.Affinity:
            fields = parse_object(body.data)
            return affinity.of_body(fields, Caller.of(fields, api_key, self._settings.single_user))

        async with body.turn():
            return body.data, await in_thread(body.threads, find)

    async def _relay(self, scope: Scope, data: bytes, place: affinity.Affinity, send: Send) -> None:
        forwarded = {name: scope[name] for name in _FORWARDED if name in scope}
        tags = [place.tag, *(_anywhere().tag for _ in range(0 if place.is_binding else _TRIES - 1))]
        for tries_left, tag in zip(reversed(range(len(tags))), tags, strict=True):
            async with contextlib.aclosing(self._forward(forwarded | {AFFINITY: tag}, data)) as messages:
                try:
                    start = await anext(messages)
                except Exception as error:
                    if tries_left:
                        continue
                    raise _replica_lost(error) from error
                if start["status"] != 429 or not tries_left:
                    return await _pass_on(scope, start, messages, send)


async def _pass_on(scope: Scope, start: Message, messages: AsyncGenerator[Message, None], send: Send) -> None:
    await send(start)
    is_stream = _is_stream(start)
    backlog = Backlog()
    sending = asyncio.create_task(backlog.send_to(send))
    try:
        try:
            async for message in messages:
                if is_stream:
                    await backlog.wait_for_reader()
                backlog.put([message["body"]])
        except Exception as error:
            await messages.aclose()
            failure = error if isinstance(error, ApiError) else _replica_lost(error)
            if is_stream:  # a whole reply is left shorter than its stated length
                is_anthropic = route_of(scope).startswith("/v1/messages")
                event = failure.anthropic_body() if is_anthropic else failure.body()
                backlog.put(await encode_event(event, named=is_anthropic))
        backlog.end()
        await sending
    finally:
        sending.cancel()


async def answer(app: ASGIApp, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
    """In a replica: the response's start, and then its body. A stream's events come whole."""
    received: asyncio.Queue[Message] = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": body})
    sent: asyncio.Queue[Message | None] = asyncio.Queue()

    async def send(message: Message) -> None:
        sent.put_nowait(message)

    running = asyncio.ensure_future(app(scope, received.get, send))
    running.add_done_callback(lambda _: sent.put_nowait(None))
    try:
        pieces, is_stream = [], False
        while message := await sent.get():
            if message["type"] == "http.response.start":
                is_stream = _is_stream(message)
                yield message
                continue
            pieces.append(message.get("body", b""))
            if not is_stream or pieces[-1].endswith(b"\n\n"):
                yield {"body": b"".join(pieces)}
                pieces = []
    finally:
        received.put_nowait({"type": "http.disconnect"})
        await asyncio.shield(running)


def _is_stream(start: Message) -> bool:
    return HEADERS[0] in map(tuple, start["headers"])


def _anywhere() -> affinity.Affinity:
    return affinity.Affinity(secrets.token_hex(TAG_LENGTH // 2))


def _refusing(error: ApiError) -> ASGIApp:
    return lambda scope, receive, send: error.response(scope)(scope, receive, send)


def _replica_lost(error: Exception) -> ApiError:
    logger.error("A replica failed: %s", type(error).__name__)
    return ApiError(503, "The replica that had this request has gone. Send it again.", code="replica_lost")
