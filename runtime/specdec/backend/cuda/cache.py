"""The KV cache in device memory that we allocate ourselves, and so can slice, copy and clear."""

import math
from typing import Any

import numpy as np

from specdec.backend.cache import cache_names
from specdec.backend.cuda.runtime import ON_DEVICE, Stream
from specdec.backend.device import ONNX_TYPES, STORAGE
from specdec.bundle import BLOCK_SIZE, CacheShape


class CudaCache:
    """A `Cache`: for each layer, keys and values of [sides, slots, heads, capacity, head size]."""

    def __init__(self, shape: CacheShape, slots: int, capacity: int, sides: int, stream: Stream) -> None:
        self._stream, self._type, self._sides = stream, ONNX_TYPES[shape.dtype], sides
        self._slot_shape = (shape.heads, capacity, shape.head_size)
        self._position_bytes = shape.head_size * np.dtype(STORAGE[shape.dtype]).itemsize
        self._slots, self._slot_bytes = slots, shape.heads * capacity * self._position_bytes
        self._tensors = _allocate(stream, cache_names(shape.layers), sides * slots * self._slot_bytes)

    def span(self, first: int, last: int) -> range:
        return range(first, last + 1)

    def bind(self, binding: Any, span: range, side: int) -> None:
        read, written = (self._offset(span.start, (side + turn) % self._sides) for turn in (0, 1))
        place = ("cuda", self._stream.device_id, self._type, (len(span), *self._slot_shape))
        for (past, present), address in self._tensors.items():
            binding.bind_input(past, *place, address + read)
            binding.bind_output(present, *place, address + written)

    def copy(self, source: tuple[int, int], destination: tuple[int, int], length: int) -> bool:
        heads, capacity, _ = self._slot_shape
        size, stride = length * self._position_bytes, capacity * self._position_bytes
        for address in self._tensors.values():
            to, start = address + self._offset(*destination), address + self._offset(*source)
            self._stream.copy_strided(to, start, size, stride, heads)
        return True

    def release(self, slot: int) -> None:
        """The memory stays: captured graphs hold its addresses."""

    def clear(self, slot: int) -> None:
        for address in self._tensors.values():
            for side in range(self._sides):
                self._stream.clear(address + self._offset(slot, side), self._slot_bytes)

    def _offset(self, slot: int, side: int) -> int:
        return (side * self._slots + slot) * self._slot_bytes


class CudaBlockPool:
    """A `BlockPool`: for each layer, keys and values of [blocks, BLOCK_SIZE, heads, head size]."""

    def __init__(self, shape: CacheShape, blocks: int, stream: Stream) -> None:
        self.blocks = blocks
        self._stream, self._type = stream, ONNX_TYPES[shape.dtype]
        self._shape = (blocks, BLOCK_SIZE, shape.heads, shape.head_size)
        self._block_bytes = math.prod(self._shape[1:]) * np.dtype(STORAGE[shape.dtype]).itemsize
        self._tensors = _allocate(stream, cache_names(shape.layers, paged=True), blocks * self._block_bytes)

    def bind(self, binding: Any) -> None:
        place = ("cuda", self._stream.device_id, self._type, self._shape)
        for (past, present), address in self._tensors.items():
            binding.bind_input(past, *place, address)
            binding.bind_output(present, *place, address)

    def copy(self, source: int, destination: int) -> None:
        size = self._block_bytes
        for address in self._tensors.values():
            self._stream.copy(address + destination * size, address + source * size, size, ON_DEVICE)

    def clear(self, block: int) -> None:
        for address in self._tensors.values():
            self._stream.clear(address + block * self._block_bytes, self._block_bytes)


def _allocate(stream: Stream, names: list[tuple[str, str]], size: int) -> dict[tuple[str, str], int]:
    """The address of each tensor. They are one allocation, since the driver rounds each up to 2 MB."""
    start = stream.allocate(len(names) * size)
    return {pair: start + index * size for index, pair in enumerate(names)}
