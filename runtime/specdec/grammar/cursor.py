"""One request's worker, and the thread that waits for its masks so that the engine's thread need not."""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import NamedTuple

from specdec.grammar.process import Worker

STEP_SECONDS = 0.2
"""The most processor time that one mask may take."""

_CHECKPOINT_SECONDS = 0.1  # the most work that is done again after a worker is lost


class PackedMask(NamedTuple):
    bits: bytes
    may_end: bool
    seconds: float
    """The processor time that it took."""


class Cursor:
    """Computes the mask after any tokens: at once, or in the background while `is_ready` is asked.

    A worker takes one call at a time. So a mask that is no longer wanted is still waited for, and dropped.
    """

    def __init__(self, start: Worker) -> None:
        self._follower = _Follower(start)
        self._unchanged = 0  # how many tokens have not been taken back since the last call
        self._pending: tuple[list[int], futures.Future[PackedMask]] | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None

    def is_ready(self, tokens: list[int], seconds: float, patience: float) -> bool:
        """Begin the mask after `tokens`, which may take `seconds`, and wait for it as long as `patience`."""
        deadline = time.monotonic() + patience
        if self._pending and self._pending[0] != tokens:
            if not futures.wait([self._pending[1]], patience).done:
                return False
            self._pending = None
        if self._pending is None:
            future: futures.Future[PackedMask] = futures.Future()
            self._background().put(partial(_fulfil, future, self._call(tokens, seconds)))
            self._pending = list(tokens), future
        return bool(futures.wait([self._pending[1]], max(0, deadline - time.monotonic())).done)

    def mask(self, tokens: list[int], seconds: float) -> PackedMask:
        if self._pending:
            asked, future = self._pending
            futures.wait([future])
            self._pending = None
            if asked == tokens:
                return future.result()
        return self._call(tokens, seconds)()

    def rewind(self, length: int) -> None:
        self._unchanged = min(self._unchanged, length)

    def close(self) -> None:
        """End the thread and the workers now. A failed mask's traceback may keep this object for long."""
        if self._jobs is None:
            self._follower.close()
        else:
            self._jobs.put(self._follower.close)  # after a mask that is under way
            self._jobs.put(None)

    def _call(self, tokens: list[int], seconds: float) -> Callable[[], PackedMask]:
        call = partial(self._follower.mask, list(tokens), self._unchanged, seconds)
        self._unchanged = len(tokens)
        return call

    def _background(self) -> "queue.SimpleQueue[Callable[[], None] | None]":
        # Not an executor, which takes no more work once the program's main thread has ended.
        if self._jobs is None:
            jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
            threading.Thread(target=_work, args=(jobs,), name="specdec-masks", daemon=True).start()
            weakref.finalize(self, jobs.put, None)
            self._jobs = jobs
        return self._jobs


class _Follower:
    """A worker that follows one request's tokens, and a checkpoint to go on from when the worker fails."""

    def __init__(self, start: Worker) -> None:
        self._checkpoint = start
        self._worker: Worker | None = None
        self._checkpoint_length = 0  # how many of the request's tokens it has
        self._since_checkpoint = 0.0

    def mask(self, tokens: list[int], unchanged: int, seconds: float) -> PackedMask:
        """The first `unchanged` tokens are those of the last call."""
        self._checkpoint_length = min(self._checkpoint_length, unchanged)
        worker, keep = self._worker, unchanged
        self._worker = None  # until it has answered: llguidance does not recover from an error
        if worker is None:
            worker, keep = self._checkpoint.fork(), self._checkpoint_length
            if keep < len(tokens) - 1:  # catching up is not charged to this mask
                worker.call("move", keep, tokens[keep:-1], seconds=_CHECKPOINT_SECONDS + STEP_SECONDS)
                keep = len(tokens) - 1
        (bits, may_end), used = worker.call("mask", keep, tokens[keep:], seconds=seconds)
        self._worker = worker
        self._since_checkpoint += used
        if self._since_checkpoint > _CHECKPOINT_SECONDS:
            self._checkpoint, self._checkpoint_length = worker.fork(), len(tokens)
            self._since_checkpoint = 0.0
        return PackedMask(bits, may_end, used)

    def close(self) -> None:
        del self._worker, self._checkpoint


def _fulfil(future: "futures.Future[PackedMask]", call: Callable[[], PackedMask]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:  # a panic in llguidance is no Exception
        future.set_exception(error)


def _work(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()
        del job  # it holds the workers, which end when the last reference to them goes
