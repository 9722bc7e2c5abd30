"""What the engine needs of threads at the end of a program, which the standard library does not give."""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Iterator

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
