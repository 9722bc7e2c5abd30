"""A request's chunks as they come, for threads and for asyncio."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Self

from specdec.core.sequence import Event, Sequence
from specdec.errors import InvalidRequest, SpecdecError
from specdec.results import Chunk, Result

Listener = Callable[[Event], None]


class _Reader:
    """What both kinds of stream share: they end in one result or one error."""

    def __init__(self) -> None:
        self._sequence: Sequence | None = None
        self._outcome: Result | SpecdecError | None = None
        self._cancelled = False

    def cancel(self) -> None:
        """Stop within a round, with the reason "cancelled". Any thread may call this."""
        self._cancelled = True
        if self._sequence is not None:
            self._sequence.cancelled = True

    def __del__(self) -> None:
        self.cancel()  # nobody is left to read on

    def _chunk(self, event: Event) -> Chunk | None:
        if isinstance(event, Chunk):
            return event
        self._outcome = event
        return None

    def _result(self) -> Result:
        if isinstance(self._outcome, SpecdecError):
            raise self._outcome
        if self._outcome is None:
            raise InvalidRequest(
                "The stream has not ended. Read it to its end, or leave its `async with` block."
            )
        return self._outcome


class Stream(_Reader):
    """Iterate for chunks. Leaving the loop or the `with` block early cancels the request."""

    def __init__(self, submit: Callable[[Listener], Sequence]) -> None:
        super().__init__()
        self._submit = submit  # keeps the engine alive
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._sequence = submit(self._events.put)

    @property
    def result(self) -> Result:
        """The whole answer. Waits for it, and passes over the chunks not yet read."""
        for _ in self:
            pass
        return self._result()

    def __next__(self) -> Chunk:
        if self._outcome is None and (chunk := self._chunk(self._events.get())) is not None:
            return chunk
        self._result()
        raise StopIteration

    def __iter__(self) -> Iterator[Chunk]:
        try:
            while (chunk := next(self, None)) is not None:
                yield chunk
        finally:
            self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class AsyncStream(_Reader):
    """`Stream` for asyncio. It joins the queue at `start`, at `async with`, or when first read."""

    def __init__(self, submit: Callable[[Listener], Awaitable[Sequence]]) -> None:
        super().__init__()
        self._submit = submit
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    async def start(self) -> None:
        """Check the request and queue it, so that a refusal comes before any chunk is awaited."""
        if self._sequence is not None:
            return
        loop, events = asyncio.get_running_loop(), self._events

        def listen(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and the stream with it
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._sequence = await self._submit(listen)
        if self._cancelled:
            self.cancel()

    @property
    def result(self) -> Result:
        """The whole answer, once the stream has been read to its end or its `async with` block is left."""
        return self._result()

    async def __anext__(self) -> Chunk:
        await self.start()
        if self._outcome is None and (chunk := self._chunk(await self._events.get())) is not None:
            return chunk
        self._result()
        raise StopAsyncIteration

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        try:
            while (chunk := await anext(self, None)) is not None:
                yield chunk
        finally:
            self.cancel()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.cancel()
        while error is None and self._outcome is None:
            self._chunk(await self._events.get())
