"""A hybrid's recurrent state cannot be cut back, so copies of it are kept at points that texts resume from.

A state serves a range of lengths: from the tokens that it has taken in, to the end of its short history.
A snapshot hangs on the blocks in which that range lies, and is found and evicted with them.
"""

from collections.abc import Sequence

from specdec.kv_cache.block_pool import Block
from specdec.kv_cache.block_table import BlockTable
from specdec.model import StateStorage, blocks_for


class Snapshots:
    def __init__(self, states: StateStorage, slots: int, block_size: int) -> None:
        self.states = states
        self._block_size = block_size
        self._unused = list(reversed(range(slots, slots + states.num_snapshots)))
        self._holders: dict[int, list[Block]] = {}  # by place, the least recently used first
        self._pinned: list[Block] = []  # the last blocks of each pin

    def resume_point(self, blocks: Sequence[Block | None], length: int) -> int:
        """The greatest length, up to `length`, that a snapshot on these first blocks of a text serves."""
        for block in reversed(blocks[: blocks_for(length, self._block_size)]):
            ranges = block.snapshots.values() if block else ()
            if points := [min(served[-1], length) for served in ranges if served[0] <= length]:
                return max(points)
        return 0

    def restore(self, table: BlockTable, length: int) -> None:
        """Make the slot's own state serve `length`, which must be a resume point."""
        if not length:
            self.states.clear(table.slot)
            table.resumable = range(1)
        elif length not in table.resumable:
            snapshots = table.blocks[(length - 1) // self._block_size].snapshots
            place = next((place for place, served in snapshots.items() if length in served), None)
            if place is None:
                raise ValueError(f"no recurrent state is kept for position {length}")
            self.states.copy(place, table.slot)
            table.resumable = snapshots[place]
            self._holders[place] = self._holders.pop(place)
        table.resumable = range(table.resumable.start, length + 1)

    def take(self, table: BlockTable, length: int) -> None:
        """Keep the slot's state, for the lengths up to `length` that it serves."""
        served = range(table.resumable.start, min(table.resumable.stop, length + 1))
        if not served or not served[-1]:
            return
        # A prompt that comes again resumes before its last token, from the snapshot that it left.
        if served[-1] > 1 and self.resume_point(table.blocks, served[-1]) >= served[-1] - 1:
            return
        if (place := self._free_place()) is None:
            return
        self.states.copy(table.slot, place)
        self._holders[place] = []
        size = self._block_size
        for index in range(max(served[0] - 1, 0) // size, blocks_for(served[-1], size)):
            block = table.blocks[index]
            if not block.tokens or block.owner == table.owner:  # a public block shows nothing of a caller
                self._hang(block, place, range(served.start, min(served.stop, (index + 1) * size + 1)))

    def inherit(self, source: Block, destination: Block, length: int) -> None:
        """`destination` has the tokens of `source` up to `length` of the text, and so its snapshots too."""
        for place, served in source.snapshots.items():
            clipped = range(served.start, min(served.stop, length + 1))
            known = destination.snapshots.values()
            if clipped and not any(clipped[0] in other and clipped[-1] in other for other in known):
                self._hang(destination, place, clipped)

    def cut(self, table: BlockTable, length: int) -> None:
        """The tokens from `length` on are about to be overwritten."""
        for block in table.blocks[length // self._block_size :]:
            block.snapshots = {
                place: range(served.start, min(served.stop, length + 1))
                for place, served in block.snapshots.items()
                if served.start <= length and length % self._block_size
            }

    def pin(self, blocks: list[Block]) -> None:
        """Only the snapshots at the end of a pin stay. Requests may leave any number of others inside it."""
        self._pinned += blocks[-2:]

    def unpin(self, blocks: list[Block]) -> None:
        for block in blocks[-2:]:
            self._pinned.remove(block)

    def _hang(self, block: Block, place: int, served: range) -> None:
        block.snapshots[place] = served
        self._holders[place] = [*(held for held in self._holders[place] if place in held.snapshots), block]

    def _free_place(self) -> int | None:
        """One whose blocks are gone, or one that was never used, or the least recently used unpinned one."""
        holders = self._holders
        place = next((p for p in holders if not any(p in block.snapshots for block in holders[p])), None)
        if place is None and self._unused:
            return self._unused.pop()
        if place is None:
            place = next(
                (p for p in holders if not any(p in block.snapshots for block in self._pinned)), None
            )
        if place is not None:
            for block in holders.pop(place):
                block.snapshots.pop(place, None)
        return place
