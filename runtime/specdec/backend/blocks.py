"""The block tables of a paged cache (Kwon et al., 2023): which blocks hold each slot's tokens."""

from typing import Any, Protocol

import numpy as np

from specdec.bundle import BLOCK_SIZE

SCRATCH = 0
"""The block that padding is written to, and that the unused end of a table points at."""


class BlockPool(Protocol):
    """The memory behind the tables."""

    blocks: int

    def bind(self, binding: Any) -> None: ...

    def copy(self, source: int, destination: int) -> None: ...

    def clear(self, block: int) -> None: ...


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def pool_size(slots: int, context: int, tokens: int | None) -> int:
    """The blocks that serve so many tokens in all, or with None, a full context in every slot."""
    full = slots * blocks_for(context)
    # A slot's last block is part empty, and rejected guesses may have begun another.
    return 1 + (full if tokens is None else min(full, blocks_for(tokens) + 2 * slots))


class BlockTables:
    """Blocks are taken as tokens arrive. Slots share those of a common prefix, until one writes to them."""

    def __init__(self, pool: BlockPool, slots: int, context: int) -> None:
        self.array = np.full((slots, blocks_for(context)), SCRATCH, np.int32)
        """The tables as the operator reads them."""
        self.changes = 0
        """Rises whenever a table may have changed."""
        self._pool = pool
        self._tables: list[list[int]] = [[] for _ in range(slots)]
        self._users = [0] * pool.blocks
        self._free = list(range(pool.blocks - 1, SCRATCH, -1))

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def reserve(self, slot: int, start: int, end: int) -> None:
        """Make the positions from `start` to `end` the slot's own to write. It forgets any later ones."""
        table, first, count = self._tables[slot], start // BLOCK_SIZE, blocks_for(end)
        if len(table) == count == first + 1 and self._users[table[first]] == 1:
            return  # as in nearly every step
        self._cut(slot, blocks_for(start))
        if len(table) > first and self._users[shared := table[first]] > 1:
            own = self._take()
            self._pool.copy(shared, own)
            self._users[shared] -= 1
            table[first] = self.array[slot, first] = own
        for index in range(len(table), count):
            table.append(self._take())
            self.array[slot, index] = table[index]

    def share(self, source: int, destination: int, length: int) -> None:
        """Give one slot the first `length` tokens of another, without a copy."""
        blocks = self._tables[source][: blocks_for(length)]
        for block in blocks:
            self._users[block] += 1
        self._cut(destination, 0)
        self._tables[destination] = blocks
        self.array[destination, : len(blocks)] = blocks

    def release(self, slot: int, *, clear: bool = False) -> None:
        """With `clear`, the blocks that nobody else uses are filled with zeros."""
        for block in self._tables[slot] if clear else ():
            if self._users[block] == 1:
                self._pool.clear(block)
        self._cut(slot, 0)

    def _take(self) -> int:
        if not self._free:
            raise MemoryError("every block of the cache is in use")
        block = self._free.pop()
        self._users[block] = 1
        return block

    def _cut(self, slot: int, count: int) -> None:
        table = self._tables[slot]
        self.changes += 1
        while len(table) > count:
            block = table.pop()
            self.array[slot, len(table)] = SCRATCH
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)
