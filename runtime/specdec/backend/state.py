"""The buffers of a hybrid's recurrent layers. Each has a place for every slot, then for every snapshot."""

import math
from typing import Any, Protocol

import numpy as np

from specdec.backend.cache import reserve_pages
from specdec.backend.cuda.runtime import ON_DEVICE, Stream
from specdec.backend.device import ONNX_TYPES, STORAGE
from specdec.backend.graph import state_tensors
from specdec.bundle import StateShape


class States(Protocol):
    def bind(self, binding: Any, span: range) -> None:
        """Bind these slots' buffers as both past and present."""

    def copy(self, source: int, destination: int) -> None: ...

    def clear(self, place: int) -> None: ...


class HostStates:
    """A place takes memory only once it is used."""

    def __init__(self, shape: StateShape, places: int) -> None:
        self._tensors, self._arrays = state_tensors(shape), []
        for _, _, sizes, dtype in self._tensors:
            storage = np.dtype(STORAGE[dtype])
            pages = reserve_pages(places * math.prod(sizes) * storage.itemsize)
            self._arrays.append(np.frombuffer(pages, storage).reshape(places, *sizes))

    def bind(self, binding: Any, span: range) -> None:
        for (past, present, sizes, dtype), array in zip(self._tensors, self._arrays, strict=True):
            buffer = ("cpu", 0, ONNX_TYPES[dtype], (len(span), *sizes), array[span.start].ctypes.data)
            binding.bind_input(past, *buffer)
            binding.bind_output(present, *buffer)

    def copy(self, source: int, destination: int) -> None:
        for array in self._arrays:
            array[destination] = array[source]

    def clear(self, place: int) -> None:
        for array in self._arrays:
            array[place] = 0


class CudaStates:
    """Nothing in them ever crosses the bus."""

    def __init__(self, shape: StateShape, places: int, stream: Stream) -> None:
        self._tensors, self._stream = state_tensors(shape), stream
        units = [math.prod(t.shape) * np.dtype(STORAGE[t.dtype]).itemsize for t in self._tensors]
        sizes = [places * unit + -(places * unit) % 256 for unit in units]  # each starts aligned
        start = stream.allocate(sum(sizes))
        self._buffers = [(start + sum(sizes[:index]), unit) for index, unit in enumerate(units)]

    def bind(self, binding: Any, span: range) -> None:
        for (past, present, sizes, dtype), (address, unit) in zip(self._tensors, self._buffers, strict=True):
            kind = ("cuda", self._stream.device_id, ONNX_TYPES[dtype], (len(span), *sizes))
            binding.bind_input(past, *kind, address + span.start * unit)
            binding.bind_output(present, *kind, address + span.start * unit)

    def copy(self, source: int, destination: int) -> None:
        self._stream.select()
        for address, unit in self._buffers:
            self._stream.copy(address + destination * unit, address + source * unit, unit, ON_DEVICE)

    def clear(self, place: int) -> None:
        self._stream.select()
        for address, unit in self._buffers:
            self._stream.clear(address + place * unit, unit)
