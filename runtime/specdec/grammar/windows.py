"""A worker's process on Windows, which has no timer that ends a process. Its parent keeps the limits."""

import ctypes
import os
import subprocess
import sys
import time
import weakref
from ctypes import wintypes
from multiprocessing import Pipe
from typing import Any

from specdec.grammar.launch import command_and_environment
from specdec.grammar.process import PATIENCE, WATCH_SECONDS, Process, WorkerLost, no_room
from specdec.grammar.worker import MEMORY
from specdec.win32 import JOB_EXTENDED_LIMITS, JobLimits, MemoryCounters

assert sys.platform == "win32"

_TICK_SECONDS = 1 / 64
"""Windows charges processor time in ticks of this length."""
_START_SECONDS = 60.0

_PROCESS_RIGHTS = 0x1 | 0x10 | 0x100 | 0x400  # terminate, read its memory's counters, join a job, query
_THREAD_QUERY_INFORMATION = 0x40
_KILL_ON_JOB_CLOSE = 0x2000

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
for _function in (_kernel32.OpenProcess, _kernel32.OpenThread, _kernel32.CreateJobObjectW):
    _function.restype = wintypes.HANDLE


class WatchedProcess(Process):
    def __init__(self) -> None:
        try:
            ours, theirs = Pipe()
            with theirs:
                starter = _start(theirs.fileno())
            # In a virtual environment, python.exe only launches the real process. So that one names itself.
            if not ours.poll(_START_SECONDS):
                starter.kill()
                raise EOFError
            process_id, thread_id = ours.recv()
            self._process = _checked(_kernel32.OpenProcess(_PROCESS_RIGHTS, False, process_id))
            self._thread = _checked(_kernel32.OpenThread(_THREAD_QUERY_INFORMATION, False, thread_id))
            job = _job_that_ends_with_us(self._process)
        except (EOFError, BrokenPipeError) as error:
            raise WorkerLost from error
        except OSError as error:
            raise no_room() from error
        super().__init__(ours)
        self._most_memory = sys.maxsize
        self._end = weakref.finalize(self, _end, starter, self._process, self._thread, job)

    def call(self, method: str, *arguments: Any, seconds: float) -> tuple[Any, float]:
        try:
            outcome = super().call(method, *arguments, seconds=seconds)
        except BaseException:
            self._end()
            raise
        if method == "load":
            self._most_memory = self._memory() + MEMORY
        return outcome

    def alive(self) -> bool:
        """One whose heap stays swollen would leave too little to the next request, and counts as spent."""
        return super().alive() and self._memory() < self._most_memory - MEMORY // 2

    def _wait(self, seconds: float) -> bool:
        most_time = self._processor_time() + seconds + _TICK_SECONDS
        deadline = time.monotonic() + seconds + PATIENCE
        while True:
            has_answered = self._connection.poll(WATCH_SECONDS)
            if self._memory() > self._most_memory:
                return False
            if has_answered or self._processor_time() > most_time or time.monotonic() > deadline:
                return has_answered

    def _processor_time(self) -> float:
        times = [ctypes.c_uint64() for _ in range(4)]  # creation, exit, kernel and user, in 100 ns
        _kernel32.GetThreadTimes(self._thread, *map(ctypes.byref, times))
        return (times[2].value + times[3].value) / 1e7

    def _memory(self) -> int:
        counters = MemoryCounters(ctypes.sizeof(MemoryCounters))
        _kernel32.K32GetProcessMemoryInfo(self._process, ctypes.byref(counters), counters.cb)
        return int(counters.PagefileUsage)


def _start(handle: int) -> "subprocess.Popen[bytes]":
    command, environment = command_and_environment(handle)
    os.set_handle_inheritable(handle, True)
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=environment,
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
        creationflags=subprocess.CREATE_NO_WINDOW,  # a hidden console of its own, which no Ctrl-C reaches
    )


def _job_that_ends_with_us(process: wintypes.HANDLE) -> wintypes.HANDLE:
    """Otherwise a worker in an endless call would outlive a parent that is killed."""
    job = _checked(_kernel32.CreateJobObjectW(None, None))
    limits = JobLimits(LimitFlags=_KILL_ON_JOB_CLOSE)
    size = ctypes.sizeof(limits)
    _checked(_kernel32.SetInformationJobObject(job, JOB_EXTENDED_LIMITS, ctypes.byref(limits), size))
    _checked(_kernel32.AssignProcessToJobObject(job, process))
    return job


def _checked(result: int | None) -> wintypes.HANDLE:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return wintypes.HANDLE(result)


def _end(starter: "subprocess.Popen[bytes]", process: wintypes.HANDLE, *handles: wintypes.HANDLE) -> None:
    _kernel32.TerminateProcess(process, 1)
    for handle in (process, *handles):
        _kernel32.CloseHandle(handle)
    starter.wait()
