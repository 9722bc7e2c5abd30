"""A request's chunks as they come, for threads and for asyncio.

Any number of threads and tasks may use one stream. Each chunk goes to one reader, and all see its end.
"""

import asyncio
import contextlib
import copy
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Self

from specdec.core.sequence import Event, Sequence
from specdec.errors import InvalidRequest, SpecdecError
from specdec.results import Chunk, Result, Stats
from specdec.waiting import take

Listener = Callable[[Event], None]


class _Inbox:
    """The events of one request. It takes no lock, so no reader can hold up the engine's thread.

    The engine refers to the inbox and not to the stream, so a stream that its caller drops is collected.
    """

    def __init__(self) -> None:
        self.chunks: deque[Chunk] = deque()
        self.outcome: Result | SpecdecError | None = None
        self._waiters: set[Callable[[], None]] = set()

    def put(self, event: Event) -> None:
        if isinstance(event, Chunk):
            self.chunks.append(event)
        else:
            self.outcome = event
        self.wake_all()

    def ended(self) -> bool:
        return self.outcome is not None

    def readable(self) -> bool:
        return bool(self.chunks) or self.ended()

    def exhausted(self) -> bool:
        return self.ended() and not self.chunks  # in this order, since no chunk arrives after the outcome

    def wake_all(self) -> None:
        for wake in self._waiters.copy():
            wake()

    def wait(self, condition: Callable[[], bool]) -> None:
        signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        with self._waking(lambda: signals.put(None)):
            while not condition():
                take(signals)

    async def async_wait(self, condition: Callable[[], bool]) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the waiter's loop has closed
                loop.call_soon_threadsafe(changed.set)

        with self._waking(wake):
            while not condition():
                await changed.wait()
                changed.clear()

    @contextlib.contextmanager
    def _waking(self, wake: Callable[[], None]) -> Iterator[None]:
        """A waiter registers before it tests its condition, so it cannot miss a change."""
        self._waiters.add(wake)
        try:
            yield
        finally:
            self._waiters.discard(wake)


class _BaseStream:
    """What both kinds of stream share: they can be cancelled, and they end in one result or one error."""

    def __init__(self) -> None:
        self._inbox = _Inbox()
        self._sequence: Sequence | None = None
        self._cancelled = False

    def cancel(self) -> None:
        """Stop within a round, with the reason "cancelled". Any thread may call this, at any time."""
        self._cancelled = True
        if self._sequence is not None:
            self._sequence.cancelled = True

    @property
    def stats(self) -> Stats:
        """The statistics so far. They may be ahead of the chunks that have been read."""
        return Stats() if self._sequence is None else self._sequence.stats

    def __del__(self) -> None:
        self.cancel()  # nobody is left to read on

    def _result(self) -> Result:
        outcome = self._inbox.outcome
        if isinstance(outcome, SpecdecError):
            # Raising an error changes its traceback, so each caller gets a copy.
            raise copy.copy(outcome) from outcome.__cause__
        if outcome is None:
            raise InvalidRequest(
                "The stream has not ended. Read it to its end, or leave its `async with` block."
            )
        return outcome


class Stream(_BaseStream):
    """Iterate for chunks. Leaving the loop or the `with` block early cancels the request."""

    def __init__(self, submit: Callable[[Listener], Sequence]) -> None:
        super().__init__()
        self._submit = submit  # keeps the engine alive
        self._sequence = submit(self._inbox.put)

    @property
    def result(self) -> Result:
        """The whole answer. Waits for it, and leaves the unread chunks to whoever iterates."""
        with self:  # Ctrl-C during the wait cancels the request
            self._inbox.wait(self._inbox.ended)
        return self._result()

    def __next__(self) -> Chunk:
        while not self._inbox.exhausted():
            self._inbox.wait(self._inbox.readable)
            with contextlib.suppress(IndexError):  # the request has ended, or another reader was quicker
                return self._inbox.chunks.popleft()
        self._result()
        raise StopIteration

    def __iter__(self) -> Iterator[Chunk]:
        with self:
            while (chunk := next(self, None)) is not None:
                yield chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class AsyncStream(_BaseStream):
    """`Stream` for asyncio. It joins the queue at `start`, at `async with`, or when first read."""

    def __init__(self, submit: Callable[[Listener], Awaitable[Sequence]]) -> None:
        super().__init__()
        self._submit = submit
        self._starting = threading.Lock()  # asyncio's own lock serves only one event loop

    async def start(self) -> None:
        """Check the request and queue it, once. A refusal comes here, before any chunk is awaited."""
        if self._sequence is not None:
            return
        while not self._starting.acquire(blocking=False):
            await self._inbox.async_wait(lambda: not self._starting.locked())
        try:
            if self._sequence is None:
                self._sequence = await self._submit(self._inbox.put)
            if self._cancelled:
                self.cancel()
        finally:
            self._starting.release()
            self._inbox.wake_all()

    @property
    def result(self) -> Result:
        """The whole answer, once the stream has been read to its end or its `async with` block is left."""
        return self._result()

    async def __anext__(self) -> Chunk:
        await self.start()
        while not self._inbox.exhausted():
            await self._inbox.async_wait(self._inbox.readable)
            with contextlib.suppress(IndexError):  # the request has ended, or another reader was quicker
                return self._inbox.chunks.popleft()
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
        if error is None:
            await self._inbox.async_wait(self._inbox.ended)
