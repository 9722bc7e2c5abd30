"""Numbered pieces of equal size in some buffers: the blocks of a KV cache, or a hybrid's states."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specdec.backend.devices.base import Memory


class Buffer(NamedTuple):
    """One tensor. Block n takes `size` bytes from `n * size` on, in each of its rows."""

    address: int
    size: int
    rows: int = 1
    """More than one where each attention head has its own run of positions."""
    pitch: int = 0


class Blocks:
    def __init__(self, memory: Memory, buffers: Sequence[Buffer]) -> None:
        self.memory = memory
        self.buffers = buffers
        self.block_bytes = sum(buffer.size * buffer.rows for buffer in buffers)

    @classmethod
    def allocate(cls, memory: Memory, count: int, shapes: Sequence[tuple[int, int]]) -> "Blocks":
        """`shapes` gives each tensor's rows, and the bytes that a block takes of one row."""
        addresses = memory.allocate([rows * count * size for rows, size in shapes])
        pairs = zip(addresses, shapes, strict=True)
        return cls(memory, [Buffer(address, size, rows, count * size) for address, (rows, size) in pairs])

    def copy(self, source: int, destination: int, into: "Blocks | None" = None) -> None:
        """From one block to another, here or in buffers of the same shapes."""
        for (address, size, rows, pitch), to in zip(self.buffers, (into or self).buffers, strict=True):
            self.memory.copy_strided(
                to.address + destination * size, to.pitch, address + source * size, pitch, size, rows
            )

    def clear(self, block: int) -> None:
        for address, size, rows, pitch in self.buffers:
            for row in range(rows):
                self.memory.clear(address + row * pitch + block * size, size)

    def release(self, blocks: range) -> None:
        for address, size, rows, pitch in self.buffers:
            for row in range(rows):
                self.memory.release(address + row * pitch + blocks.start * size, len(blocks) * size)


def stacked(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Join buffers of one row that are alike and evenly spaced, so that one strided copy serves them all."""
    stacks: list[Buffer] = []
    for buffer in buffers:
        if stacks and stacks[-1].size == buffer.size:
            address, size, rows, pitch = stacks[-1]
            distance = buffer.address - address
            if distance > 0 and (rows == 1 or distance == rows * pitch):
                stacks[-1] = Buffer(address, size, rows + 1, distance // rows)
                continue
        stacks.append(buffer)
    return stacks


def read_blocks(pieces: Sequence[tuple[Blocks, int]]) -> memoryview:
    """The bytes of these blocks, end to end."""
    data = np.empty(sum(blocks.block_bytes for blocks, _ in pieces), np.uint8)
    to = data.ctypes.data
    for blocks, block in pieces:
        for address, size, rows, pitch in blocks.buffers:
            blocks.memory.download(to, address + block * size, pitch, size, rows)
            to += size * rows
        blocks.memory.synchronize()
    return data.data


def write_blocks(pieces: Sequence[tuple[Blocks, int]], data: memoryview) -> None:
    """The reverse of `read_blocks`."""
    if len(data) != sum(blocks.block_bytes for blocks, _ in pieces):
        raise ValueError("these bytes are not those of a block of this cache")
    source = np.frombuffer(data, np.uint8).ctypes.data
    for blocks, block in pieces:
        for address, size, rows, pitch in blocks.buffers:
            blocks.memory.upload(address + block * size, pitch, source, size, rows)
            source += size * rows
        blocks.memory.synchronize()
