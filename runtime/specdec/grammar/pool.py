"""Workers for a system that cannot fork, which is Windows.

A fork copies a worker's state. Here a worker is the calls that made its state, and a "fork" is a copy of that
record. When it is first called, it takes a process for itself and makes those calls again. Each process reads
the vocabulary, which takes about a second, so a few idle ones are kept.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from specdec.grammar import limits
from specdec.grammar.cursor import STEP_SECONDS
from specdec.grammar.process import Process

_IDLE_PROCESSES = 4


class _Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    seconds: float


@dataclass(eq=False)
class _Host:
    process: Process
    compiled: _Call | None = None
    """Compared by identity, since a quick answer would show that another caller had sent the same grammar."""


class _Pool:
    """It has no lock, since the garbage collector gives processes back on any thread, at any time."""

    def __init__(self, start: Callable[[], Process], load: _Call) -> None:
        self._start, self._load = start, load
        self._idle: deque[_Host] = deque(maxlen=_IDLE_PROCESSES)

    def take(self, compiled: _Call | None = None) -> _Host:
        """An idle process, if possible one that has this grammar, or else a new one."""
        for host in sorted(self._idle.copy(), key=lambda host: host.compiled is not compiled):
            try:
                self._idle.remove(host)
            except ValueError:  # another thread came first
                continue
            if host.process.alive():
                return host
        process = self._start()
        _make(process, self._load)
        return _Host(process)

    def give_back(self, host: _Host) -> None:
        self._idle.append(host)


class PooledWorker:
    def __init__(self, start: Callable[[], Process]) -> None:
        self._start = start
        self._pool: _Pool | None = None
        self._compiled: _Call | None = None
        self._tokens: list[int] = []
        self._host: _Host | None = None

    def call(self, method: str, *arguments: Any, seconds: float) -> tuple[Any, float]:
        call = _Call(method, arguments, seconds)
        if self._pool is None:
            self._pool = _Pool(self._start, call)
            self._pool.give_back(self._pool.take())
            return None, 0.0
        if self._compiled is None:  # such a worker is only forked, so it keeps no process
            host = self._pool.take()
            outcome = _make(host.process, call)
            self._compiled = host.compiled = call._replace(seconds=2 * limits.SLOW_SECONDS)
            self._pool.give_back(host)
            return outcome
        if self._host is None:
            self._host = self._restored(self._pool, self._compiled)
            weakref.finalize(self, self._pool.give_back, self._host)
        outcome = _make(self._host.process, call)
        if method in ("move", "mask"):
            keep, tokens = arguments
            self._tokens[keep:] = tokens
        return outcome

    def fork(self) -> "PooledWorker":
        other = PooledWorker(self._start)
        other._pool, other._compiled, other._tokens = self._pool, self._compiled, list(self._tokens)
        return other

    def alive(self) -> bool:
        return True

    def _restored(self, pool: _Pool, compiled: _Call) -> _Host:
        """A process in this worker's state. The time that this takes is charged to no call."""
        host = pool.take(compiled)
        if host.compiled is not compiled:
            _make(host.process, compiled)
            host.compiled = compiled
        if compiled.method == "compile":
            seconds = limits.SLOW_SECONDS + STEP_SECONDS * len(self._tokens)
            host.process.call("restart", self._tokens, seconds=seconds)
        return host


def _make(process: Process, call: _Call) -> tuple[Any, float]:
    return process.call(call.method, *call.arguments, seconds=call.seconds)
