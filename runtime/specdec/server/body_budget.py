"""The bound on the memory that whole bodies take, as bytes or parsed, until their requests end.

Bodies are counted in three classes of size, each with its own room and threads. So large ones can neither
crowd out smaller ones nor make them wait.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from specdec.server.errors import ApiError


class SizeClass(NamedTuple):
    largest: float
    """The most that one of its bodies costs. See `memory_cost`."""
    room: int
    """What its bodies may cost together. One that is alone always fits."""
    turns: int | None
    """How many are parsed and tokenised at once, which can take a hundred times their size. None: all."""


SIZE_CLASSES = (
    SizeClass(largest=256 << 10, room=128 << 20, turns=None),
    # The turns add up to fewer than the five threads that an event loop has at least, since the engine
    # tokenises on those.
    SizeClass(largest=4 << 20, room=256 << 20, turns=3),
    SizeClass(largest=math.inf, room=256 << 20, turns=1),
)


def memory_cost(data: bytes) -> int:
    """Estimate the bytes that this JSON and its parsed forms take. Every value becomes a Python object."""
    return 4 * len(data) + 512 * data.count(b"{") + 128 * data.count(b"[") + 64 * data.count(b",")


class _Pool:
    """The bodies of one size class."""

    def __init__(self, size_class: SizeClass) -> None:
        self.size_class = size_class
        self.used = 0
        turns = size_class.turns
        self.turns = asyncio.Semaphore(turns) if turns else None
        self.threads = ThreadPoolExecutor(turns, "specdec-body") if turns else None


class HeldBody:
    """A body that the budget counts."""

    def __init__(self, data: bytes, pools: list[_Pool]) -> None:
        self.data = data
        self._pools, self._pool, self._cost = pools, pools[0], 0
        self._between_turns = asyncio.Event()
        self._between_turns.set()

    @property
    def threads(self) -> ThreadPoolExecutor | None:
        """Where to parse and tokenise it. None for a small body, which may use any thread."""
        return self._pool.threads

    def grow(self, more: list[bytes]) -> None:
        """Count this JSON too, or refuse it with a 429. That may move the body to another class."""
        cost = self._cost + memory_cost(b"".join(more))
        self.release()
        pool = next(pool for pool in self._pools if cost <= pool.size_class.largest)
        if pool.used and pool.used + cost > pool.size_class.room:
            message = "Too many requests of this size are waiting. Send it again later, or send less."
            raise ApiError(429, message, code="rate_limit_exceeded")
        pool.used += cost
        self._pool, self._cost = pool, cost

    def release(self) -> None:
        self._pool.used -= self._cost
        self._cost = 0

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """A turn in which to parse or to tokenise the body. Leaving it lets the next body in."""
        if self._pool.turns is None:
            yield
            return
        async with self._pool.turns:
            self._between_turns.clear()
            try:
                yield
            finally:
                self._between_turns.set()

    async def turn_ended(self) -> None:
        """Wait until the body has no turn. A thread cannot be stopped, so a turn outlasts a hang-up."""
        while not self._between_turns.is_set():  # one turn may follow another at once
            await self._between_turns.wait()


class BodyBudget:
    """Counts the bodies of one server."""

    def __init__(self) -> None:
        self._pools = [_Pool(size_class) for size_class in SIZE_CLASSES]

    @contextlib.contextmanager
    def hold(self, data: bytes) -> Iterator[HeldBody]:
        """Count a body until the block ends, or refuse it with a 429."""
        body = HeldBody(data, self._pools)
        try:
            body.grow([data])
            yield body
        finally:
            body.release()
