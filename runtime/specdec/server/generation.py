"""A request on the engine, as the events of all its choices."""

import asyncio
from collections.abc import AsyncIterator

from specdec.engine.whole_calls import WholeCalls
from specdec.results import Chunk, Result, Stats
from specdec.server.request_log import Record

Event = tuple[int, Chunk | Result]
"""A choice's index, with its next chunk or, last of all, its result."""


class Generation:
    """Iterate for the events, in which calls come whole."""

    def __init__(self, choices: int, record: Record) -> None:
        self.queue: asyncio.Queue[Event | Exception | None] = asyncio.Queue()
        """None is a pulse: the stream has been silent for a while."""
        self.stats: list[Stats] = record.stats
        """Of each choice, so far."""
        self.unfinished = choices
        self._record = record
        self._reasons: set[str] = set()
        self._calls = [WholeCalls() for _ in range(choices)]

    async def __aiter__(self) -> AsyncIterator[Event]:
        async for event in self.with_pulses():
            if event:
                yield event

    async def with_pulses(self) -> AsyncIterator[Event | None]:
        """At a None, a stream must show that it is alive. Clients and proxies drop one that is silent."""
        while self.unfinished:
            event = await self.queue.get()
            if isinstance(event, Exception):
                raise event
            yield event and self._counted(*event)

    def end_as(self, reason: str) -> None:
        """Note in the log why a choice has ended."""
        self._reasons.add(reason)
        self._record.cause = ",".join(sorted(self._reasons))

    def _counted(self, index: int, output: Chunk | Result) -> Event:
        if isinstance(output, Chunk):
            self._record.generated_tokens += len(output.token_ids)
            return index, self._calls[index].filter(output)
        self.unfinished -= 1
        self.end_as(
            "tool_calls" if output.tool_calls and output.finish_reason == "stop" else output.finish_reason
        )
        return index, output
