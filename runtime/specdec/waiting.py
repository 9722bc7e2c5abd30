"""Waits that Ctrl-C can end. On Windows it is noticed only between two waits, so each is short."""

import contextlib
import queue
from concurrent import futures
from typing import TypeVar

_SECONDS = 0.25

_T = TypeVar("_T")


def take(items: "queue.SimpleQueue[_T] | queue.Queue[_T]") -> _T:
    while True:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=_SECONDS)


def result(future: "futures.Future[_T]") -> _T:
    while not future.done():
        futures.wait([future], _SECONDS)
    return future.result()
