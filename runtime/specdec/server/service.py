"""The engines as the routes see them: requests go in, and the events of all their choices come out."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from specdec.engine import Engine
from specdec.engine.streams import AsyncStream
from specdec.options import RequestOptions
from specdec.server.body import Uploads
from specdec.server.body_budget import BodyBudget
from specdec.server.context import Context
from specdec.server.errors import ApiError, invalid
from specdec.server.generation import Generation
from specdec.server.metrics import Metrics
from specdec.server.models import Models
from specdec.server.request import GenerationRequest
from specdec.server.settings import MAX_CHOICES, ServerSettings
from specdec.server.store import ResponseStore


class Service:
    """Runs requests on the engines, and knows which are under way when the server drains."""

    def __init__(self, models: Models, settings: ServerSettings) -> None:
        self.models, self.settings = models, settings
        self.store = ResponseStore(settings.store_bytes, settings.store_seconds)
        self.metrics = Metrics(models, self.store)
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

    @contextlib.asynccontextmanager
    async def run(self, context: Context, request: GenerationRequest) -> AsyncIterator[Generation]:
        """Queue every choice or none, so that a refusal precedes any reply. Leaving cancels the rest."""
        engine = context.engine
        limit = min(MAX_CHOICES, engine.max_sequences + engine.max_queue)
        if request.choices > limit:  # a 429 would invite retries that can never succeed
            raise invalid("n", f"The request has {request.choices} choices. Split it into parts of {limit}.")
        generation = Generation(request.choices, context.record)
        shared = self._capped(request.options, engine) | {"group": context.id}
        with contextlib.ExitStack() as cleanup:
            for index in range(request.choices):
                prompt, choice = divmod(index, request.n)
                stream = engine.astream(request.prompts[prompt], **shared | {"choice": choice})
                cleanup.callback(stream.cancel)
                async with self.until_shutdown():
                    await stream.start()
                generation.stats.append(stream.stats)
                relay = self._relay(context.model, not request.may_reuse_a_guess, index, stream, generation)
                task = asyncio.create_task(relay)
                self._relays[task] = stream
                task.add_done_callback(self._relays.pop)
            yield generation

    def _capped(self, options: RequestOptions, engine: Engine) -> RequestOptions:
        if (cap := self.settings.max_tokens) is None:
            return options
        if (options.get("min_tokens") or 0) > cap:
            raise invalid("min_tokens", f"This server ends an answer after {cap} tokens. Lower min_tokens.")
        asked = options.get("max_tokens")
        own = (engine.manifest.sampling.max_new_tokens or cap) if asked is None else asked
        return options | {"max_tokens": min(own, cap)}

    async def _relay(
        self, model: str, counts_cached: bool, index: int, stream: AsyncStream, generation: Generation
    ) -> None:
        """Queue one choice's events. After a hang-up this goes on for a round, so that metrics count it."""
        began, queue = time.perf_counter(), generation.queue
        try:
            async for chunk in stream:
                queue.put_nowait((index, chunk))
            result = stream.result
            self.metrics.record(model, result, time.perf_counter() - began, counts_cached)
            # A client that is still connected can only have been cancelled by the end of a drain.
            queue.put_nowait(_shutting_down() if result.finish_reason == "cancelled" else (index, result))
        except Exception as error:
            self.metrics.finished.labels(model, "error").inc()
            queue.put_nowait(error)


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again.", code="shutting_down")
