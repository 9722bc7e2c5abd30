"""The engine as the routes see it: orders go in, and the events of all their choices come out."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from specdec.engine import Engine
from specdec.engine.streams import AsyncStream
from specdec.results import Chunk, Result
from specdec.server.errors import ApiError, invalid, unsupported
from specdec.server.metrics import Metrics
from specdec.server.orders import Order
from specdec.server.settings import MAX_CHOICES, ServerSettings

Event = tuple[int, Chunk | Result]
"""A choice's index, with its next chunk or, last of all, its result."""
_Queue = asyncio.Queue[Event | Exception]


class Service:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self.engine, self.settings = engine, settings
        self.model_name = settings.model_name or engine.manifest.target.source
        self.metrics = Metrics(engine)
        self.started = int(time.time())
        self.draining = False
        self.requests = 0
        """How many are being read, run or answered."""
        self._out_of_time = False
        self._relays: dict[asyncio.Task[None], AsyncStream] = {}

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model_name):
            message = f"There is no model {name!r:.80} here. Ask for {self.model_name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    def check_ready(self) -> None:
        if self.draining:
            raise _shutting_down()

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Count a request as one that a drain must wait for."""
        self.check_ready()
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    def cancel_all(self) -> None:
        """End a drain: what runs now, and what is still on its way to the queue."""
        self._out_of_time = True
        for stream in self._relays.values():
            stream.cancel()

    @contextlib.asynccontextmanager
    async def run(self, order: Order) -> AsyncIterator[AsyncIterator[Event]]:
        """Queue every choice or none, so that a refusal precedes any reply. Leaving cancels the rest."""
        self.check_model(order.request.model)
        if order.toolbox and not self.engine.tokenizer.takes_tools:
            raise unsupported("tools", "This model's chat template does not take tools. Leave them out.")
        limit = min(MAX_CHOICES, self.engine.max_sequences + self.engine.max_queue)
        if order.choices > limit:  # a 429 would invite retries that can never succeed
            raise invalid("n", f"The request has {order.choices} choices. Split it into parts of {limit}.")
        queue: _Queue = asyncio.Queue()
        with contextlib.ExitStack() as cleanup:
            for index in range(order.choices):
                prompt, choice = divmod(index, order.request.n)
                options = order.options.copy()
                options["choice"] = choice
                stream = self.engine.astream(order.prompts[prompt], **options)
                cleanup.callback(stream.cancel)
                await stream.start()
                if self._out_of_time:
                    raise _shutting_down()
                relay = asyncio.create_task(self._relay(index, stream, queue))
                self._relays[relay] = stream
                relay.add_done_callback(self._relays.pop)
            yield _events(queue, order.choices)

    async def _relay(self, index: int, stream: AsyncStream, queue: _Queue) -> None:
        """Outlives a client that hangs up by a round, so that the work done for it is still counted."""
        began = time.perf_counter()
        try:
            async for chunk in stream:
                queue.put_nowait((index, chunk))
            result = stream.result
            self.metrics.record(result, time.perf_counter() - began)
            # If anyone still listens, it was the end of a drain that cancelled.
            queue.put_nowait(_shutting_down() if result.finish_reason == "cancelled" else (index, result))
        except Exception as error:
            self.metrics.finished.labels("error").inc()
            queue.put_nowait(error)


async def _events(queue: _Queue, unfinished: int) -> AsyncIterator[Event]:
    while unfinished:
        event = await queue.get()
        if isinstance(event, Exception):
            raise event
        unfinished -= isinstance(event[1], Result)
        yield event


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again.", code="shutting_down")
