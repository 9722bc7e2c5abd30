"""Starts the processes of worker.py, and calls the matcher in them."""

import os
import socket
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol

from specdec.errors import InvalidRequest, Overloaded
from specdec.grammar import worker as worker_program

_PATIENCE = 10.0
"""Seconds on the clock that a call may take beyond its processor time, on a busy machine."""


class WorkerLost(Exception):
    """The process ended: it passed its time, its memory or its stack, or someone killed it."""


class Worker(Protocol):
    """Holds one `Matcher`, until the last reference to it goes."""

    def call(self, method: str, *arguments: Any, seconds: float) -> tuple[Any, float]:
        """The result, and the processor time that it took. After an error the worker is of no more use."""

    def fork(self) -> "Worker":
        """An independent worker in the same state. Any thread may ask for one."""

    def alive(self) -> bool: ...


def start_worker() -> Worker:
    return _Process.start() if hasattr(os, "fork") else _InProcess(worker_program.Matcher())


class _Process:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    @classmethod
    def start(cls) -> "_Process":
        try:
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", worker_program.__file__],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    start_new_session=True,  # out of the reach of Ctrl-C
                )
        except OSError as error:
            raise _no_room() from error
        worker = cls(ours)
        weakref.finalize(worker, _end, process)
        return worker

    def call(self, method: str, *arguments: Any, seconds: float) -> tuple[Any, float]:
        try:
            self._connection.send((method, arguments, seconds))
            if not self._connection.poll(seconds + _PATIENCE):
                raise TimeoutError
            result, used = self._connection.recv()
        except (EOFError, OSError) as error:
            self._connection.close()  # at once: a traceback may keep this object for long
            raise WorkerLost from error
        if isinstance(result, ValueError | InvalidRequest):
            self._connection.close()
            raise result
        return result, used

    def fork(self) -> "_Process":
        try:
            ours, theirs = Pipe()
            number = self._connection.fileno()
            with self._lock, theirs, socket.fromfd(number, socket.AF_UNIX, socket.SOCK_STREAM) as channel:
                channel.setblocking(True)  # socket.setdefaulttimeout would change the connection too
                self._connection.send(("fork", (), 0))
                socket.send_fds(channel, [b"\0"], [theirs.fileno()])
            if not ours.poll(_PATIENCE):
                raise WorkerLost
            ours.recv()
        except ConnectionError as error:
            raise WorkerLost from error
        except (EOFError, OSError) as error:
            raise _no_room() from error
        return _Process(ours)

    def alive(self) -> bool:
        return not self._connection.poll()  # between calls, only the end of the stream can arrive


class _InProcess:
    """For Windows, which cannot fork. Only llguidance's own limits hold."""

    def __init__(self, matcher: worker_program.Matcher) -> None:
        self._matcher = matcher

    def call(self, method: str, *arguments: Any, seconds: float) -> tuple[Any, float]:
        return getattr(self._matcher, method)(*arguments), 0.0

    def fork(self) -> "_InProcess":
        return _InProcess(self._matcher.copy())

    def alive(self) -> bool:
        return True


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


def _no_room() -> Overloaded:
    return Overloaded(
        "Structured output cannot start a process. Try again, or raise the limit on files or processes."
    )
