"""The KV cache in device memory that we allocate ourselves, and so can slice, copy and clear."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from specdec.backend.cache import CacheTensor, cache_tensors
from specdec.backend.cuda.runtime import ON_DEVICE, Stream
from specdec.backend.device import ONNX_TYPES, STORAGE
from specdec.bundle import BLOCK_SIZE, CacheShape


class _Buffer(NamedTuple):
    tensor: CacheTensor
    address: int
    unit: int
    """The bytes of one slot, or of one block."""


class CudaCache:
    """A `Cache`: for each layer, keys and values of [sides, slots, heads, capacity, head size]."""

    def __init__(self, shape: CacheShape, slots: int, capacity: int, sides: int, stream: Stream) -> None:
        self._stream, self._type, self._sides = stream, ONNX_TYPES[shape.dtype], sides
        self._slots, self._capacity = slots, capacity
        self._buffers = _allocate(stream, cache_tensors(shape), shape.dtype, sides * slots, capacity)

    def span(self, first: int, last: int) -> range:
        return range(first, last + 1)

    def bind(self, binding: Any, span: range, side: int) -> None:
        read, written = (self._index(span.start, (side + turn) % self._sides) for turn in (0, 1))
        for (names, heads, head_size), address, unit in self._buffers:
            shape = (len(span), heads, self._capacity, head_size)
            place = ("cuda", self._stream.device_id, self._type, shape)
            for past, present in names:
                binding.bind_input(past, *place, address + read * unit)
                binding.bind_output(present, *place, address + written * unit)

    def copy(self, source: tuple[int, int], destination: tuple[int, int], length: int) -> bool:
        for tensor, address, unit in self._buffers:
            to, start = (address + self._index(*place) * unit for place in (destination, source))
            stride = unit // tensor.heads
            self._stream.copy_strided(to, start, stride // self._capacity * length, stride, tensor.heads)
        return True

    def release(self, slot: int) -> None:
        """The memory stays: captured graphs hold its addresses."""

    def clear(self, slot: int) -> None:
        for _, address, unit in self._buffers:
            for side in range(self._sides):
                self._stream.clear(address + self._index(slot, side) * unit, unit)

    def _index(self, slot: int, side: int) -> int:
        return side * self._slots + slot


class CudaBlockPool:
    """A `BlockPool`: for each layer, keys and values of [blocks, BLOCK_SIZE, heads, head size]."""

    def __init__(self, shape: CacheShape, blocks: int, stream: Stream) -> None:
        self.blocks = blocks
        self._stream, self._type = stream, ONNX_TYPES[shape.dtype]
        self._buffers = _allocate(stream, cache_tensors(shape, paged=True), shape.dtype, blocks, BLOCK_SIZE)

    def bind(self, binding: Any) -> None:
        for (names, heads, head_size), address, _ in self._buffers:
            place = ("cuda", self._stream.device_id, self._type, (self.blocks, BLOCK_SIZE, heads, head_size))
            for past, present in names:
                binding.bind_input(past, *place, address)
                binding.bind_output(present, *place, address)

    def copy(self, source: int, destination: int) -> None:
        for _, address, unit in self._buffers:
            self._stream.copy(address + destination * unit, address + source * unit, unit, ON_DEVICE)

    def clear(self, block: int) -> None:
        for _, address, unit in self._buffers:
            self._stream.clear(address + block * unit, unit)


def _allocate(
    stream: Stream, tensors: list[CacheTensor], dtype: str, count: int, positions: int
) -> list[_Buffer]:
    """`count` units of so many positions for each tensor, in one allocation: the driver rounds up to 2 MB."""
    item = np.dtype(STORAGE[dtype]).itemsize
    units = [tensor.heads * positions * tensor.head_size * item for tensor in tensors]
    start = stream.allocate(count * sum(units))
    addresses = itertools.accumulate((count * unit for unit in units), initial=start)
    return list(map(_Buffer, tensors, addresses, units))
