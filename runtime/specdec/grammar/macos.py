"""A worker's process on macOS. It keeps its own limit on time, and its parent keeps the one on memory.

Linux's limit is on the address space, which is no measure here: macOS reserves far more than it uses.
"""

import contextlib
import ctypes
import functools
import os
import signal
import sys
import time
from typing import Any, Self

from specdec.grammar.process import PATIENCE, WATCH_SECONDS, ForkingProcess
from specdec.grammar.worker import MEMORY

_RUSAGE_INFO_V0 = 0


class _Usage(ctypes.Structure):
    """rusage_info_v0"""

    _fields_ = (
        ("ri_uuid", ctypes.c_uint8 * 16),
        ("times_counts_and_sizes", ctypes.c_uint64 * 7),
        ("ri_phys_footprint", ctypes.c_uint64),
        ("start_and_exit", ctypes.c_uint64 * 2),
    )


class WatchedFork(ForkingProcess):
    _most_memory = sys.maxsize

    def call(self, method: str, *arguments: Any, seconds: float) -> tuple[Any, float]:
        outcome = super().call(method, *arguments, seconds=seconds)
        if method == "load":
            self._most_memory = footprint(self._id) + MEMORY
        return outcome

    def fork(self) -> Self:
        child = super().fork()
        child._most_memory = self._most_memory
        return child

    def _wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds + PATIENCE
        while True:
            has_answered = bool(self._connection.poll(WATCH_SECONDS))
            if footprint(self._id) > self._most_memory:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._id, signal.SIGKILL)
                return False
            if has_answered or time.monotonic() > deadline:
                return has_answered


def footprint(process_id: int) -> int:
    """The bytes that a process holds, compressed ones included. 0 if it has ended."""
    usage = _Usage()
    _libc().proc_pid_rusage(process_id, _RUSAGE_INFO_V0, ctypes.pointer(usage))
    return int(usage.ri_phys_footprint)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
