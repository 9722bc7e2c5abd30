"""Random tensors on the card, and the time of captured launches."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.devices.cuda_stream import ON_DEVICE, TO_DEVICE, TO_HOST, Stream, call, driver_api
from specdec.backend.kernels.cuda.call import Launch, Tensor
from specdec.backend.kernels.cuda.launcher import Launcher

_POOL = 1 << 22
"""Random numbers are made for so many elements, and then repeated on the card."""


class Rig:
    def __init__(self, cache_folder: Path) -> None:
        self._stream = Stream(0)
        self.launcher = Launcher(0, cache_folder)
        self._cuda = driver_api()
        self._events = [call(self._cuda.cuEventCreate, 0)[0] for _ in range(2)]
        self._generator = np.random.default_rng(0)
        self._pools: dict[tuple[str, float], Tensor] = {}

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return Tensor(self._stream.allocate(_size(shape, dtype)), shape, dtype)

    def upload(self, array: NDArray[Any]) -> Tensor:
        tensor = self.empty(array.shape, array.dtype.name)
        self._stream.copy(tensor.address, array.ctypes.data, array.nbytes, TO_DEVICE)
        self._stream.synchronize()
        return tensor

    def download(self, tensor: Tensor) -> NDArray[Any]:
        array = np.empty(tensor.shape, tensor.dtype)
        self._stream.copy(array.ctypes.data, tensor.address, array.nbytes, TO_HOST)
        self._stream.synchronize()
        return array

    def random(self, shape: tuple[int, ...], dtype: str, spread: float = 1) -> Tensor:
        """Normal floats or uniform bytes. A card multiplies zeros faster than real data."""
        if (dtype, spread) not in self._pools:
            if dtype == "uint8":
                numbers = self._generator.integers(256, size=_POOL, dtype=np.uint8)
            else:
                numbers = (spread * self._generator.standard_normal(_POOL, np.float32)).astype(dtype)
            self._pools[dtype, spread] = self.upload(numbers)
        pool, tensor, size = self._pools[dtype, spread], self.empty(shape, dtype), _size(shape, dtype)
        filled = min(size, _size(pool.shape, dtype))
        self._stream.copy(tensor.address, pool.address, filled, ON_DEVICE)
        while filled < size:
            self._stream.copy(tensor.address + filled, tensor.address, min(filled, size - filled), ON_DEVICE)
            filled *= 2
        return tensor

    def microseconds(self, launches: Sequence[Launch], repeats: int = 3) -> float:
        """The median time of a replay of these launches."""
        self._stream.synchronize()
        stream = Stream(0)  # whose `close` frees the graph

        def enqueue() -> None:
            for launch in launches:
                self.launcher.launch(launch, stream.handle)

        try:
            replay = stream.capture(enqueue)
            while len(self._events) <= repeats:
                self._events += call(self._cuda.cuEventCreate, 0)
            events = self._events[: repeats + 1]
            for event in events:  # The first replay only warms up.
                replay()
                call(self._cuda.cuEventRecord, event, self._cuda.CUstream(stream.handle))
            stream.synchronize()
        finally:
            stream.close()
        times = [call(self._cuda.cuEventElapsedTime, *events[i : i + 2])[0] for i in range(repeats)]
        return 1000 * float(np.median(times))

    def close(self) -> None:
        self._stream.close()


def _size(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize
