"""What this machine, or the container around this process, has to offer.

linux, macos and windows each ask their own system the same questions. Other Unix systems go to linux, which
does without the files that it cannot read.
"""

import ctypes
import functools
import logging
import math
import sys

if sys.platform == "win32":
    from specdec.backend.machine import windows as _system
elif sys.platform == "darwin":
    from specdec.backend.machine import macos as _system
else:
    from specdec.backend.machine import linux as _system

log = logging.getLogger(__name__)


def default_threads() -> int:
    """One thread for each fast physical core that this process may use, within its CPU quota.

    Each matrix product is split evenly and waits for its slowest thread. That would be one on an efficiency
    core, one that shares a core's vector units, or one that the quota throttles.
    """
    cpus = _system.cpus()
    return max(math.floor(min(cpus.fast_cores, cpus.quota)), 1)


def max_threads() -> int:
    """How many threads of this process can run at once."""
    cpus = _system.cpus()
    return max(math.ceil(min(cpus.logical, cpus.quota)), 1)


def thread_count(asked: int | None) -> int:
    """The size of a session's thread pool, for the `threads` option.

    ONNX Runtime's threads spin between operators. If there are more than can run at once, the idle ones use
    up the time slices, or the quota, that those with work are waiting for.
    """
    if asked is None:
        return default_threads()
    limit = max_threads()
    if asked > limit:
        _warn_once(asked, limit)
    return min(asked, limit)


def available_memory() -> int:
    """Bytes of RAM, or the container's limit or that on the address space, where one is lower."""
    return _system.available_memory()


def peak_memory() -> int | None:
    """This process's largest resident size so far in bytes, or None if the system does not tell."""
    return _system.peak_memory()


def processor() -> dict[str, str]:
    """The processor's "name", "features" and "cache", which decide the kernels that ONNX Runtime picks."""
    return _system.processor()


def return_freed_memory() -> None:
    """glibc keeps the holes in its heap resident until it is asked to give them back."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


@functools.cache
def _warn_once(asked: int, limit: int) -> None:
    log.warning(
        "Using %d of the %d threads asked for: this process's processors and CPU quota run no more at once.",
        limit,
        asked,
    )
