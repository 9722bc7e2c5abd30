"""Work that a task hands to a thread."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import TypeVar

_Value = TypeVar("_Value")

tokenizing_turn: ContextVar[Callable[[], contextlib.AbstractAsyncContextManager[None]]] = ContextVar(
    "tokenizing_turn", default=contextlib.nullcontext
)
"""What a task holds while its prompt is tokenised, and not while its grammar compiles.

The server sets it, to bound how many large prompts are tokenised at once.
"""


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
