"""Starts the processes of worker.py, and calls the matcher in them."""

import contextlib
import socket
import subprocess
import threading
import weakref
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol, Self

from specdec.errors import InvalidRequest, Overloaded
from specdec.grammar.launch import command_and_environment

PATIENCE = 10.0
"""Seconds on the clock that a call may take beyond its processor time, on a busy machine."""
WATCH_SECONDS = 0.01
"""How often a parent looks at a process whose limits it keeps."""


class WorkerLost(Exception):
    """The process ended: it passed its time, its memory or its stack, or someone killed it."""


class Worker(Protocol):
    """Holds one `Matcher`, until the last reference to it goes."""

    def call(self, method: str, *arguments: Any, seconds: float) -> tuple[Any, float]:
        """The result, and the processor time that it took. After an error the worker is of no more use."""

    def fork(self) -> "Worker":
        """An independent worker in the same state. Any thread may ask for one."""

    def alive(self) -> bool: ...


class Process:
    """The connection to one process of worker.py."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def call(self, method: str, *arguments: Any, seconds: float) -> tuple[Any, float]:
        try:
            self._connection.send((method, arguments, seconds))
            if not self._wait(seconds):
                raise TimeoutError
            result, used = self._connection.recv()
        except (EOFError, OSError) as error:
            self._connection.close()  # at once: a traceback may keep this object for long
            raise WorkerLost from error
        if isinstance(result, ValueError | InvalidRequest):
            self._connection.close()
            raise result
        return result, used

    def alive(self) -> bool:
        # Between calls, only the end of the stream can arrive.
        with contextlib.suppress(OSError):  # the connection is closed, or Windows says so of a pipe
            return not self._connection.poll()
        return False

    def _wait(self, seconds: float) -> bool:
        """Whether the call ends within its limits."""
        return bool(self._connection.poll(seconds + PATIENCE))


class ForkingProcess(Process):
    """On Linux, where the process keeps its own limits. macos.py adds to it."""

    def __init__(self, connection: Connection, process_id: int) -> None:
        super().__init__(connection)
        self._id = process_id
        self._lock = threading.Lock()

    @classmethod
    def start(cls) -> Self:
        try:
            ours, theirs = Pipe()
            with theirs:
                command, environment = command_and_environment(theirs.fileno())
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # out of the reach of Ctrl-C
                )
        except OSError as error:
            raise no_room() from error
        worker = cls(ours, process.pid)
        weakref.finalize(worker, _end, process)
        return worker

    def fork(self) -> Self:
        try:
            ours, theirs = Pipe()
            number = self._connection.fileno()
            with self._lock, theirs, socket.fromfd(number, socket.AF_UNIX, socket.SOCK_STREAM) as channel:
                channel.setblocking(True)  # socket.setdefaulttimeout would change the connection too
                self._connection.send(("fork", (), 0))
                socket.send_fds(channel, [b"\0"], [theirs.fileno()])
            if not ours.poll(PATIENCE):
                raise WorkerLost
            process_id = ours.recv()
        except ConnectionError as error:
            raise WorkerLost from error
        except (EOFError, OSError) as error:
            raise no_room() from error
        return type(self)(ours, process_id)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


def no_room() -> Overloaded:
    return Overloaded(
        "Structured output cannot start a process. Try again, or raise the limit on files or processes."
    )
