"""The engine as the routes see it: requests go in, and the events of all their choices come out."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from specdec.engine import Engine
from specdec.engine.streams import AsyncStream
from specdec.engine.whole_calls import WholeCalls
from specdec.results import Chunk, Result, Stats
from specdec.server.body import Uploads
from specdec.server.body_budget import BodyBudget
from specdec.server.errors import ApiError, invalid, unsupported
from specdec.server.metrics import Metrics
from specdec.server.request import GenerationRequest
from specdec.server.settings import MAX_CHOICES, ServerSettings

Event = tuple[int, Chunk | Result]
"""A choice's index, with its next chunk or, last of all, its result."""
_Queue = asyncio.Queue[Event | Exception]


class Generation:
    """A request on the engine. Iterate for the events of all its choices, in which calls come whole."""

    def __init__(self, choices: int) -> None:
        self.queue: _Queue = asyncio.Queue()
        self.stats: list[Stats] = []
        """Of each choice, so far."""
        self.unfinished = choices
        self._calls = [WholeCalls() for _ in range(choices)]

    @property
    def holds_a_call(self) -> bool:
        """While a long call is written, a stream has nothing to show, and must not look dead."""
        return any(calls.held for calls in self._calls)

    async def __aiter__(self) -> AsyncIterator[Event]:
        while self.unfinished:
            event = await self.queue.get()
            if isinstance(event, Exception):
                raise event
            index, output = event
            self.unfinished -= isinstance(output, Result)
            yield index, self._calls[index].filter(output) if isinstance(output, Chunk) else output


class Service:
    """Runs requests on the engine, and knows which are under way when the server drains."""

    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self.engine, self.settings = engine, settings
        self.model_name = settings.model_name or engine.manifest.target.source
        self.metrics = Metrics(engine)
        self.started = int(time.time())
        self.draining = False
        self.requests = 0
        """How many are being read, run or answered."""
        self.uploads = Uploads(settings.max_body_bytes)
        self.bodies = BodyBudget()
        self.tokenizing = ThreadPoolExecutor(1, "specdec-tokenize")
        """For small bodies on the routes that only tokenise. No context bounds their work."""
        self._out_of_time = False
        self._deadlines: set[asyncio.Timeout] = set()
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

    @contextlib.asynccontextmanager
    async def until_shutdown(self) -> AsyncIterator[None]:
        """For the steps before a request is queued: `cancel_all` interrupts them with a 503."""
        if self._out_of_time:
            raise _shutting_down()
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                try:
                    yield
                finally:
                    self._deadlines.discard(deadline)
        except TimeoutError:
            raise _shutting_down() from None
        if self._out_of_time:  # the step ended just before its interruption
            raise _shutting_down()

    def cancel_all(self) -> None:
        """End a drain: what runs now, and what is still on its way to the queue."""
        self._out_of_time = True
        while self._deadlines:
            self._deadlines.pop().reschedule(0)
        for stream in self._relays.values():
            stream.cancel()

    def tokenize(self, request: GenerationRequest) -> list[int]:
        """The ids of a chat, as `run` would read it."""
        self.check(request)
        return self.engine.tokenize(request.prompts[0], **request.options)

    def check(self, request: GenerationRequest) -> None:
        """Refuse a request that is not for this model."""
        self.check_model(request.model)
        if request.options.get("tools") and not self.engine.tokenizer.takes_tools:
            raise unsupported("tools", "This model's chat template does not take tools. Leave them out.")

    @contextlib.asynccontextmanager
    async def run(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        """Queue every choice or none, so that a refusal precedes any reply. Leaving cancels the rest."""
        limit = min(MAX_CHOICES, self.engine.max_sequences + self.engine.max_queue)
        if request.choices > limit:  # a 429 would invite retries that can never succeed
            raise invalid("n", f"The request has {request.choices} choices. Split it into parts of {limit}.")
        generation = Generation(request.choices)
        with contextlib.ExitStack() as cleanup:
            for index in range(request.choices):
                prompt, choice = divmod(index, request.n)
                options = request.options.copy()
                options["choice"], options["group"] = choice, request.id
                stream = self.engine.astream(request.prompts[prompt], **options)
                cleanup.callback(stream.cancel)
                async with self.until_shutdown():
                    await stream.start()
                generation.stats.append(stream.stats)
                relay = asyncio.create_task(self._relay(request, index, stream, generation.queue))
                self._relays[relay] = stream
                relay.add_done_callback(self._relays.pop)
            yield generation

    async def _relay(
        self, request: GenerationRequest, index: int, stream: AsyncStream, queue: _Queue
    ) -> None:
        """Queue one choice's events. After a hang-up this goes on for a round, so that metrics count it."""
        began = time.perf_counter()
        try:
            async for chunk in stream:
                queue.put_nowait((index, chunk))
            result = stream.result
            self.metrics.record(
                result, time.perf_counter() - began, counts_cached=not request.may_reuse_a_guess
            )
            # A client that is still connected can only have been cancelled by the end of a drain.
            queue.put_nowait(_shutting_down() if result.finish_reason == "cancelled" else (index, result))
        except Exception as error:
            self.metrics.finished.labels("error").inc()
            queue.put_nowait(error)


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again.", code="shutting_down")
