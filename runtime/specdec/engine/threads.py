"""What the engine needs of threads at the end of a program, which the standard library does not give."""

import atexit
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

_LONGEST_WAIT = 30  # seconds


class _NativeCalls:
    """The calls into the tokenizer and the grammar compiler that are under way on callers' threads.

    The interpreter ends a daemon thread where it next asks for the GIL. Inside a Rust library that aborts the
    process. So at exit we wait for such calls, and daemon threads that start another are parked.
    """

    def __init__(self) -> None:
        self._changed, self._count, self._exiting = threading.Condition(), 0, False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not (self._exiting and threading.current_thread().daemon))
            self._count += 1
        try:
            yield
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()

    def drain(self) -> None:
        with self._changed:
            self._exiting = True
            self._changed.wait_for(lambda: not self._count, _LONGEST_WAIT)


native_call = _NativeCalls()


@functools.cache
def drain_at_exit() -> None:
    """Call it after making an engine's finalizer, so that at exit callers are parked before that runs."""
    atexit.register(native_call.drain)
    if hasattr(os, "register_at_fork"):  # the threads that were counted do not exist in a child
        os.register_at_fork(after_in_child=functools.partial(_NativeCalls.__init__, native_call))


class SideThread(Executor):
    """An executor with one thread. `ThreadPoolExecutor` refuses work once the main thread has returned."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, functools.partial(function, *arguments, **named)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
