"""The checks' own use of the GPU. Like a host program, they call CUDA without going through the runtime."""

import ctypes
import threading
import time
from ctypes import byref, c_size_t, c_void_p

from specdec.backend.providers import nvidia

_TO_HOST, _ON_DEVICE = 2, 3  # values of cudaMemcpyKind
_MOST_ALLOCATIONS = 2000


def _call(name: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL(nvidia.CUDA_LIBRARIES[0]), name)(*arguments):
        raise RuntimeError(f"{name} failed with error {status}")


def _allocate(size: int) -> c_void_p:
    address = c_void_p()
    _call("cudaMalloc", byref(address), c_size_t(size))
    return address


def free_memory() -> int:
    free, total = c_size_t(), c_size_t()
    _call("cudaMemGetInfo", byref(free), byref(total))
    return free.value


def copy_seconds(size: int) -> float:
    """The time for one copy of `size` bytes within the card."""
    source, destination, times = _allocate(size), _allocate(size), []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(4):
            _call("cudaMemcpyAsync", destination, source, c_size_t(size), _ON_DEVICE, None)
        _call("cudaStreamSynchronize", None)
        times.append((time.perf_counter() - start) / 4)
    _call("cudaFree", source)
    _call("cudaFree", destination)
    return min(times)


class HostProgram(threading.Thread):
    """Allocates and copies on the default stream: calls that a capture in global mode would forbid."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.error = ""
        self._stopping = threading.Event()

    def run(self) -> None:
        word = ctypes.c_int()
        try:
            address = _allocate(4)
            while not self._stopping.wait(0.001):
                _call("cudaMemcpyAsync", byref(word), address, c_size_t(4), _TO_HOST, None)
                _call("cudaStreamSynchronize", None)
                if self.calls < _MOST_ALLOCATIONS:
                    _allocate(4)
                self.calls += 1
        except RuntimeError as error:
            self.error = f"the host program's CUDA failed: {error}"

    def stop(self) -> None:
        self._stopping.set()
        if self.ident:
            self.join()
