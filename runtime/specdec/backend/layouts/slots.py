"""The memory of a contiguous cache: for each layer, keys and values of [slots, heads, capacity, head size].

Most graphs write it in place. A standard graph reads one copy and writes another, so it has two sides.
"""

from typing import Any

from specdec.backend.devices.base import ONNX_TYPES, Memory, item_size
from specdec.backend.devices.blocks import Blocks, Buffer
from specdec.backend.devices.opaque import OpaqueDevice
from specdec.backend.graph import cache_tensors
from specdec.bundle import CacheShape

BLOCK_SIZE = 64
"""Positions that move together between a slot and the adapter's store."""


class Slots:
    def __init__(self, shape: CacheShape, count: int, capacity: int, num_sides: int) -> None:
        self.count = count
        self.sides = [0] * count
        """The side that holds each slot's keys and values now."""
        self._num_sides = num_sides
        self._tensors = cache_tensors(shape)
        self._dtype = shape.dtype
        self._capacity = capacity

    def flip(self, slot: int) -> None:
        """A pass of this slot has written its other side."""
        self.sides[slot] = (self.sides[slot] + 1) % self._num_sides

    def span(self, first: int, last: int) -> range:
        """The slots that a pass must bind to reach those from `first` to `last`."""
        raise NotImplementedError

    def bind(self, binding: Any, span: range, side: int) -> None:
        """Bind one side as the past, and the next (the same, if there is only one) as the present."""
        raise NotImplementedError

    def clear(self, slot: int) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Let go of ONNX Runtime's buffers, if it holds any."""


class AddressedSlots(Slots):
    """On the host or on CUDA, where a part of a buffer can be bound and copied."""

    def __init__(self, memory: Memory, shape: CacheShape, count: int, capacity: int, num_sides: int) -> None:
        super().__init__(shape, count, capacity, num_sides)
        self.memory = memory
        self._position_bytes = [tensor.head_size * item_size(shape.dtype) for tensor in self._tensors]
        pairs = zip(self._tensors, self._position_bytes, strict=True)
        self._whole = Blocks.allocate(
            memory, num_sides * count, [(1, t.heads * capacity * n) for t, n in pairs]
        )

    def new_store(self, num_blocks: int) -> Blocks:
        """Memory for blocks outside the slots."""
        return Blocks.allocate(self.memory, num_blocks, [(b.rows, b.size) for b in self.blocks(0).buffers])

    def blocks(self, slot: int) -> Blocks:
        """A slot's current side, in blocks."""
        unit = self.sides[slot] * self.count + slot
        buffers = [
            Buffer(whole.address + unit * whole.size, BLOCK_SIZE * size, tensor.heads, self._capacity * size)
            for whole, tensor, size in zip(
                self._whole.buffers, self._tensors, self._position_bytes, strict=True
            )
        ]
        return Blocks(self.memory, buffers)

    def span(self, first: int, last: int) -> range:
        return range(first, last + 1)  # so a lone request pays for no idle slot

    def bind(self, binding: Any, span: range, side: int) -> None:
        read, written = ((side + turn) % self._num_sides * self.count + span.start for turn in (0, 1))
        for (names, heads, head_size), whole in zip(self._tensors, self._whole.buffers, strict=True):
            tensor = (
                *self.memory.place,
                ONNX_TYPES[self._dtype],
                (len(span), heads, self._capacity, head_size),
            )
            for past, present in names:
                binding.bind_input(past, *tensor, whole.address + read * whole.size)
                binding.bind_output(present, *tensor, whole.address + written * whole.size)

    def clear(self, slot: int) -> None:
        for side in range(self._num_sides):
            self._whole.clear(side * self.count + slot)


class OpaqueSlots(Slots):
    """In buffers that cannot be sliced, so that the slots which can share a pass are always bound as one."""

    def __init__(
        self, device: OpaqueDevice, shape: CacheShape, count: int, capacity: int, num_sides: int, group: int
    ) -> None:
        super().__init__(shape, count, capacity, num_sides)
        self._device = device
        self._group = group
        sizes = [(group, heads, capacity, head_size) for _, heads, head_size in self._tensors]
        self._values = [  # [group of slots][side][tensor]
            [[device.reserve(size, shape.dtype) for size in sizes] for _ in range(num_sides)]
            for _ in range(count // group)
        ]
        for slot in range(0, count, group):  # a masked position still counts as 0 * x, and x could be NaN
            self.clear(slot)

    def span(self, first: int, last: int) -> range:
        start = first - first % self._group
        return range(start, start + self._group)

    def bind(self, binding: Any, span: range, side: int) -> None:
        sides = self._values[span.start // self._group]
        for tensor, read, written in zip(
            self._tensors, sides[side], sides[(side + 1) % len(sides)], strict=True
        ):
            for past, present in tensor.names:
                binding.bind_ortvalue_input(past, read)
                binding.bind_ortvalue_output(present, written)

    def clear(self, slot: int) -> None:
        for side in self._values[slot // self._group]:
            for value in side:
                self._device.clear(value, self._dtype)

    def close(self) -> None:
        self._values.clear()
