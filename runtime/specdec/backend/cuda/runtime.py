"""The few calls of the CUDA runtime that we make ourselves.

ONNX Runtime's own graph capture is global, so it breaks CUDA calls on a host program's other threads, and
its graphs serve only the thread that captured them. It can neither slice a buffer nor tell the free memory.
So it gets a stream of ours to launch its kernels on, and we capture, replay and copy on that stream.
"""

import ctypes
import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.providers.nvidia import CUDA_LIBRARIES

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3  # values of cudaMemcpyKind
_NON_BLOCKING = 1  # the stream does not wait for the default stream, which the host program may use
_RELAXED = 2  # a capture restricts no other thread, and lets the arena grow meanwhile

_HANDLE = POINTER(c_void_p)
_SIGNATURES = {
    "cudaSetDevice": (c_int,),
    "cudaMemGetInfo": (POINTER(c_size_t), POINTER(c_size_t)),
    "cudaMalloc": (_HANDLE, c_size_t),
    "cudaMallocHost": (_HANDLE, c_size_t),
    "cudaFree": (c_void_p,),
    "cudaFreeHost": (c_void_p,),
    "cudaMemsetAsync": (c_void_p, c_int, c_size_t, c_void_p),
    "cudaMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "cudaMemcpy2DAsync": (c_void_p, c_size_t, c_void_p, c_size_t, c_size_t, c_size_t, c_int, c_void_p),
    "cudaStreamCreateWithFlags": (_HANDLE, c_uint),
    "cudaStreamSynchronize": (c_void_p,),
    "cudaStreamBeginCapture": (c_void_p, c_int),
    "cudaStreamEndCapture": (c_void_p, _HANDLE),
    "cudaGraphInstantiate": (_HANDLE, c_void_p, c_ulonglong),
    "cudaGraphDestroy": (c_void_p,),
    "cudaGraphLaunch": (c_void_p, c_void_p),
    "cudaGraphExecDestroy": (c_void_p,),
}


_idle_streams: defaultdict[int, list[int]] = defaultdict(list)
"""By device. A stream is used again and never destroyed, since a traceback can keep its session alive."""


class CudaError(RuntimeError):
    """A call of the CUDA runtime failed."""


@functools.cache
def cudart() -> Any:
    """The library that ONNX Runtime uses too. Each call raises `CudaError` if it fails."""
    library = ctypes.CDLL(CUDA_LIBRARIES[0])
    library.cudaGetErrorString.restype = c_char_p

    def check(status: Any, function: Any, _: object) -> Any:
        if status:
            library.cudaGetLastError()  # or the next kernel launch would report it again
            raise CudaError(f"{function.__name__}: {library.cudaGetErrorString(status).decode()}")
        return status

    for name, arguments in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.errcheck = arguments, check
    return library


def free_memory(device_id: int) -> int:
    free, total = c_size_t(), c_size_t()
    cudart().cudaSetDevice(device_id)
    cudart().cudaMemGetInfo(byref(free), byref(total))
    return free.value


class Stream:
    """A CUDA stream, with the memory and the graphs that were made for it. `close` frees them all."""

    def __init__(self, device_id: int) -> None:
        self._cuda, self.device_id = cudart(), device_id
        self._owned: list[tuple[Callable[[int], object], int]] = []
        self._thread: threading.Thread | None = None
        self.select()
        try:
            self.handle = _idle_streams[device_id].pop()
        except IndexError:
            self._cuda.cudaStreamCreateWithFlags(byref(handle := c_void_p()), _NON_BLOCKING)
            self.handle = handle.value or 0
        self._owned.append((_idle_streams[device_id].append, self.handle))

    def select(self) -> None:
        """Make the stream's GPU the current one of this thread."""
        if (thread := threading.current_thread()) is not self._thread:
            self._cuda.cudaSetDevice(self.device_id)
            self._thread = thread

    def allocate(self, size: int) -> int:
        """The address of `size` bytes of zeros on the device."""
        self.select()
        address = self._own(self._cuda.cudaFree, self._cuda.cudaMalloc, size)
        self.clear(address, size)
        return address

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that a captured graph can copy from and to. It is gone after `close`."""
        address = self._own(self._cuda.cudaFreeHost, self._cuda.cudaMallocHost, size)
        array = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
        array.fill(0)
        return array

    def clear(self, address: int, size: int) -> None:
        self._cuda.cudaMemsetAsync(address, 0, size, self.handle)

    def copy(self, destination: int, source: int, size: int, direction: int) -> None:
        self._cuda.cudaMemcpyAsync(destination, source, size, direction, self.handle)

    def copy_strided(self, destination: int, source: int, size: int, stride: int, count: int) -> None:
        """Copy `count` runs of `size` bytes on the device, whose starts lie `stride` bytes apart."""
        self._cuda.cudaMemcpy2DAsync(destination, stride, source, stride, size, count, ON_DEVICE, self.handle)

    def synchronize(self) -> None:
        self._cuda.cudaStreamSynchronize(self.handle)

    def capture(self, enqueue: Callable[[], object]) -> Callable[[], object]:
        """Record what `enqueue` puts on the stream. Returns what puts it there again, from any thread."""
        cuda, graph = self._cuda, c_void_p()
        cuda.cudaStreamBeginCapture(self.handle, _RELAXED)
        try:
            enqueue()
        finally:
            cuda.cudaStreamEndCapture(self.handle, byref(graph))
        try:
            executable = self._own(cuda.cudaGraphExecDestroy, cuda.cudaGraphInstantiate, graph, 0)
        finally:
            cuda.cudaGraphDestroy(graph)
        return functools.partial(cuda.cudaGraphLaunch, c_void_p(executable), c_void_p(self.handle))

    def close(self) -> None:
        while self._owned:
            free, handle = self._owned.pop()
            free(handle)

    def _own(self, free: Callable[[int], object], create: Callable[..., object], *arguments: object) -> int:
        handle = c_void_p()
        create(byref(handle), *arguments)
        self._owned.append((free, handle.value or 0))
        return handle.value or 0
