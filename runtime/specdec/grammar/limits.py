"""Shares out processor time among jobs that a request can make as costly as it likes."""

import threading
from collections.abc import Callable
from typing import TypeVar

from specdec.errors import Overloaded

# These are processor time, so that a busy machine fails no request.
QUICK_SECONDS = 0.2
SLOW_SECONDS = 2.0
MAX_QUICK_JOBS = 4
MAX_SLOW_JOBS = 2

_T = TypeVar("_T")


class TimeLimits:
    """Every job gets a short try. Few at once get a long one, so costly ones hold few threads."""

    def __init__(self) -> None:
        self._quick = threading.Semaphore(MAX_QUICK_JOBS)
        self._slow = threading.Semaphore(MAX_SLOW_JOBS)

    def run(self, attempt: Callable[[float], _T | None], slowness: str) -> _T | None:
        """`attempt` gets its seconds, and gives None if it passes a limit. `slowness` begins an error."""
        with self._quick:
            if (outcome := attempt(QUICK_SECONDS)) is not None:
                return outcome
        if not self._slow.acquire(blocking=False):
            raise Overloaded(f"{slowness}, and so are others now. Try again, or simplify it.")
        try:
            return attempt(SLOW_SECONDS)
        finally:
            self._slow.release()
