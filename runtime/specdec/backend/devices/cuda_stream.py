"""A CUDA stream of our own, with its memory and its captured graphs, through NVIDIA's cuda-bindings.

ONNX Runtime's own graph capture is global, so it breaks CUDA calls on a host program's other threads, and
its graphs serve only the thread that captured them. It can neither slice a buffer nor tell the free memory.
So it gets a stream of ours to launch its kernels on, and we capture, replay and copy on that stream.

We call the driver API in the device's primary context. ONNX Runtime calls the runtime API, which works in
that same context, so streams and addresses are valid for both.
"""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.errors import ProviderError
from specdec.installing import extra_hint

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
"""The directions of a copy."""
MAX_PITCH = (1 << 31) - 1
"""The longest distance between rows that the driver takes in a copy, in bytes."""

_idle_streams: defaultdict[int, list[int]] = defaultdict(list)
"""By device. A stream is used again and never destroyed, since a traceback can keep its session alive."""


class CudaError(RuntimeError):
    """A call into CUDA failed."""


@functools.cache
def driver_api() -> Any:
    """The module `cuda.bindings.driver`. It is imported on first use, since a CPU install lacks it."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise ProviderError(f"cuda-bindings cannot be imported ({error}).\n{extra_hint('gpu')}") from error
    return driver


def call(function: Callable[..., Any], *arguments: object) -> list[Any]:
    """Call a function of `driver_api()`, and return its results without the status. Raises `CudaError`."""
    status, *results = function(*arguments)
    if status:
        raise _error(function, status)
    return list(results)


def _error(function: Callable[..., Any], status: Any) -> CudaError:
    _, description = driver_api().cuGetErrorString(status)
    return CudaError(f"{function.__name__}: {description.decode() if description else status.name}")


@functools.cache
def _primary_context(device_id: int) -> Any:
    """The context is retained once and never released, as the runtime API does."""
    cuda = driver_api()
    call(cuda.cuInit, 0)
    (device,) = call(cuda.cuDeviceGet, device_id)
    (context,) = call(cuda.cuDevicePrimaryCtxRetain, device)
    return context


def free_memory(device_id: int) -> int:
    cuda = driver_api()
    call(cuda.cuCtxSetCurrent, _primary_context(device_id))
    free, _ = call(cuda.cuMemGetInfo)
    return int(free)


class Stream:
    """A CUDA stream, with the memory and the graphs that were made for it. `close` frees them all.

    Every method selects the stream's GPU first, so any thread may call it, whatever GPU that used before.
    """

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id
        self._cuda = cuda = driver_api()
        self._context = _primary_context(device_id)
        self._owned: list[Callable[[], object]] = []  # each frees one thing
        self._copy_functions = {
            TO_DEVICE: cuda.cuMemcpyHtoDAsync,
            TO_HOST: cuda.cuMemcpyDtoHAsync,
            ON_DEVICE: cuda.cuMemcpyDtoDAsync,
        }
        self.select()
        try:
            self.handle = _idle_streams[device_id].pop()
        except IndexError:
            # A non-blocking stream does not wait for the default stream, which the host program may use.
            (created,) = call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.handle = int(created)
        self._stream = cuda.CUstream(self.handle)
        self._owned.append(functools.partial(_idle_streams[device_id].append, self.handle))

    def select(self) -> None:
        """Make the stream's GPU the current one of this thread, for ONNX Runtime and TensorRT too."""
        call(self._cuda.cuCtxSetCurrent, self._context)

    def allocate(self, size: int) -> int:
        """The address of `size` bytes of zeros on the device."""
        # The driver refuses to allocate no bytes.
        address = int(self._own(self._cuda.cuMemFree, self._cuda.cuMemAlloc, max(size, 1)))
        self.clear(address, size)
        return address

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory for copies that the host does not wait for. It is gone after `close`."""
        address = int(self._own(self._cuda.cuMemFreeHost, self._cuda.cuMemAllocHost, max(size, 1)))
        array = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
        array.fill(0)
        return array

    def clear(self, address: int, size: int) -> None:
        self._enqueue(self._cuda.cuMemsetD8Async, address, 0, size)

    def copy(self, destination: int, source: int, size: int, direction: int) -> None:
        self._enqueue(self._copy_functions[direction], destination, source, size)

    def copy_2d(
        self,
        destination: int,
        destination_pitch: int,
        source: int,
        source_pitch: int,
        width: int,
        height: int,
        direction: int,
    ) -> None:
        """Copy `height` rows of `width` bytes. A pitch is the distance in bytes from one row to the next."""
        if max(destination_pitch, source_pitch) > MAX_PITCH:
            for row in range(height):
                self.copy(
                    destination + row * destination_pitch, source + row * source_pitch, width, direction
                )
            return
        # Within a device, the driver's 2D copy may refuse a pitch that it did not choose. Its 3D copy has no
        # such limit, so this is a 3D copy of depth 1.
        kinds = self._cuda.CUmemorytype
        copy = self._cuda.CUDA_MEMCPY3D()
        if direction == TO_DEVICE:
            copy.srcMemoryType = kinds.CU_MEMORYTYPE_HOST
            copy.srcHost = source
        else:
            copy.srcMemoryType = kinds.CU_MEMORYTYPE_DEVICE
            copy.srcDevice = source
        if direction == TO_HOST:
            copy.dstMemoryType = kinds.CU_MEMORYTYPE_HOST
            copy.dstHost = destination
        else:
            copy.dstMemoryType = kinds.CU_MEMORYTYPE_DEVICE
            copy.dstDevice = destination
        copy.srcPitch = source_pitch
        copy.dstPitch = destination_pitch
        copy.WidthInBytes = width
        copy.Height = copy.srcHeight = copy.dstHeight = height
        copy.Depth = 1
        self._enqueue(self._cuda.cuMemcpy3DAsync, copy)

    def synchronize(self) -> None:
        self._enqueue(self._cuda.cuStreamSynchronize)

    def capture(self, enqueue: Callable[[], object]) -> Callable[[], object]:
        """Record what `enqueue` puts on the stream. Returns what puts it there again, from any thread."""
        cuda = self._cuda
        self.select()
        # A relaxed capture restricts no other thread, and lets ONNX Runtime's arena grow meanwhile.
        call(cuda.cuStreamBeginCapture, self._stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            enqueue()
        except BaseException:
            # The capture must end, but its status would only hide the error that spoiled it.
            status, graph = cuda.cuStreamEndCapture(self._stream)
            if not status:
                cuda.cuGraphDestroy(graph)
            raise
        (graph,) = call(cuda.cuStreamEndCapture, self._stream)
        try:
            executable = self._own(cuda.cuGraphExecDestroy, cuda.cuGraphInstantiate, graph, 0)
        finally:
            call(cuda.cuGraphDestroy, graph)
        return functools.partial(self._enqueue, cuda.cuGraphLaunch, executable)

    def close(self) -> None:
        self.select()
        # Unlike the runtime API's, the driver's calls that free memory do not promise to wait for its users.
        # The status is ignored, so that a stream on which a kernel failed can still be closed.
        if self._owned:
            self._cuda.cuStreamSynchronize(self._stream)
        while self._owned:
            self._owned.pop()()

    def _enqueue(self, function: Callable[..., Any], *arguments: object) -> None:
        """Call a function whose last argument is the stream. A round makes dozens, so this avoids `call`."""
        (status,) = self._cuda.cuCtxSetCurrent(self._context)
        if status:
            raise _error(self._cuda.cuCtxSetCurrent, status)
        (status,) = function(*arguments, self._stream)
        if status:
            raise _error(function, status)

    def _own(self, free: Callable[..., Any], create: Callable[..., Any], *arguments: object) -> Any:
        self.select()
        (handle,) = call(create, *arguments)
        self._owned.append(functools.partial(call, free, handle))
        return handle
