"""The KV cache: for each layer, keys and values of [slots, heads, capacity, head size].

A fused graph writes it in place. A standard graph reads one copy and writes another, so it has two sides.
"""

import contextlib
import math
import mmap
from typing import Any, NamedTuple, Protocol

import numpy as np

from specdec.backend.device import ONNX_TYPES, STORAGE, Device
from specdec.backend.kernels import PANEL
from specdec.bundle import CacheShape


def cache_names(layers: int, paged: bool = False) -> list[tuple[str, str]]:
    """(input, output) for each tensor of the cache."""
    parts = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    past, present = ("past_blocks", "present_blocks") if paged else ("past_key_values", "present")
    return [(f"{past}.{part}", f"{present}.{part}") for part in parts]


class CacheTensor(NamedTuple):
    """The keys, or the values, of one layer."""

    names: list[tuple[str, str]]
    """(input, output) of that layer, and of each that shares its buffers."""
    heads: int
    head_size: int


def cache_tensors(shape: CacheShape, paged: bool = False) -> list[CacheTensor]:
    """The buffers that a cache needs."""
    tensors: dict[int, CacheTensor] = {}
    layers = shape.each_layer
    for index, pair in enumerate(cache_names(shape.layers, paged)):
        layer = layers[index // 2]
        owner = index if layer.shares is None else 2 * layer.shares + index % 2
        tensors.setdefault(owner, CacheTensor([], layer.heads, layer.head_size)).names.append(pair)
    return list(tensors.values())


class Cache(Protocol):
    def span(self, first: int, last: int) -> range:
        """The slots that a pass must bind to reach those from `first` to `last`."""

    def bind(self, binding: Any, span: range, side: int) -> None:
        """Bind one side as the past, and the next (the same, if there is only one) as the present."""

    def copy(self, source: tuple[int, int], destination: tuple[int, int], length: int) -> bool:
        """Copy the first tokens of one (slot, side) to another, if that can be done."""

    def release(self, slot: int) -> None:
        """Hand a slot's memory back, if that can be done."""

    def clear(self, slot: int) -> None:
        """Fill a slot of a two-sided cache with zeros."""


class HostCache:
    """A KV cache in anonymous mappings, whose pages take memory only once a token is written to them."""

    def __init__(self, shape: CacheShape, slots: int, capacity: int, sides: int) -> None:
        self._tensors = cache_tensors(shape)
        self._type = ONNX_TYPES[shape.dtype]
        sizes = [(sides, slots, heads, capacity, head_size) for _, heads, head_size in self._tensors]
        storage = np.dtype(STORAGE[shape.dtype])
        self._maps = [reserve_pages(math.prod(size) * storage.itemsize) for size in sizes]
        self._arrays = [
            np.frombuffer(pages, storage).reshape(size) for pages, size in zip(self._maps, sizes, strict=True)
        ]

    def span(self, first: int, last: int) -> range:
        return range(first, last + 1)  # slots are contiguous, so a lone request pays for no idle one

    def bind(self, binding: Any, span: range, side: int) -> None:
        for tensor, array in zip(self._tensors, self._arrays, strict=True):
            shape = (len(span), *array.shape[2:])
            base = array.ctypes.data + span.start * array.strides[1]
            written = (side + 1) % len(array)
            for past, present in tensor.names:
                binding.bind_input(past, "cpu", 0, self._type, shape, base + side * array.strides[0])
                binding.bind_output(present, "cpu", 0, self._type, shape, base + written * array.strides[0])

    def copy(self, source: tuple[int, int], destination: tuple[int, int], length: int) -> bool:
        length += -length % PANEL  # our CPU kernel interleaves the keys of that many positions
        for array in self._arrays:
            array[destination[1], destination[0], :, :length] = array[source[1], source[0], :, :length]
        return True

    def release(self, slot: int) -> None:
        if not hasattr(mmap, "MADV_DONTNEED"):
            return
        for pages, array in zip(self._maps, self._arrays, strict=True):
            for side in range(len(array)):
                begin = side * array.strides[0] + slot * array.strides[1]
                # Whole pages only: the first and the last may be shared with a neighbour.
                first, end = -(-begin // mmap.PAGESIZE), (begin + array.strides[1]) // mmap.PAGESIZE
                if end > first:
                    pages.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE)

    def clear(self, slot: int) -> None:
        for array in self._arrays:
            array[:, slot] = 0


class DeviceCache:
    """A KV cache in device buffers. These cannot be sliced, so slots that share a pass are bound as one."""

    def __init__(
        self, shape: CacheShape, slots: int, capacity: int, sides: int, device: Device, rows: int
    ) -> None:
        self._tensors = cache_tensors(shape)
        self._device, self._dtype, self._rows = device, shape.dtype, rows
        sizes = [(rows, heads, capacity, head_size) for _, heads, head_size in self._tensors]
        self._groups = [  # [group of `rows` slots][side][tensor]
            [[device.reserve(size, shape.dtype) for size in sizes] for _ in range(sides)]
            for _ in range(slots // rows)
        ]
        for slot in range(0, slots, rows):  # a masked position still counts as 0 * x, and x could be NaN
            self.clear(slot)

    def span(self, first: int, last: int) -> range:
        start = first - first % self._rows
        return range(start, start + self._rows)

    def bind(self, binding: Any, span: range, side: int) -> None:
        sides = self._groups[span.start // self._rows]
        buffers = zip(self._tensors, sides[side], sides[(side + 1) % len(sides)], strict=True)
        for tensor, read, written in buffers:
            for past, present in tensor.names:
                binding.bind_ortvalue_input(past, read)
                binding.bind_ortvalue_output(present, written)

    def copy(self, source: tuple[int, int], destination: tuple[int, int], length: int) -> bool:
        return False

    def release(self, slot: int) -> None:
        """Device memory stays: captured graphs hold its addresses."""

    def clear(self, slot: int) -> None:
        for side in self._groups[slot // self._rows]:
            for value in side:
                self._device.clear(value, self._dtype)


def reserve_pages(size: int) -> mmap.mmap:
    # Private: the default is shared memory, which MADV_DONTNEED does not free.
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    # Each head starts a run of its own, so huge pages would make one token cost 2 MB a head.
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):  # the system may have no huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return pages
