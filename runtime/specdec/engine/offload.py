"""Work that a task hands to a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

_Value = TypeVar("_Value")


async def in_thread(threads: Executor | None, job: Callable[[], _Value]) -> _Value:
    """Run `job` on one of `threads`, or with None on one of the event loop's own.

    An executor keeps a cancelled job in its queue until a thread gets to it. Here the job is let go at once,
    so that the prompts of callers who have left cannot pile up behind a slow job.
    """
    pending = [job]
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: pending.pop()())
    finally:
        pending.clear()
