"""Lets a graph with a contiguous cache follow block tables. Nothing above the backend knows of it.

A running sequence's blocks lie in its slot, in order, and stay there after it has left. A block that is about
to be overwritten moves to a store, if it is still wanted. A sequence that reuses it gets a copy in its own
slot. Where the store is full, or the device cannot copy, a block is lost and is no longer reachable.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from specdec.backend.devices.blocks import Blocks
from specdec.backend.layouts.base import PagedStorage
from specdec.backend.layouts.slots import BLOCK_SIZE, AddressedSlots, Slots
from specdec.model import SCRATCH_BLOCK, blocks_for

_NOTHING = SCRATCH_BLOCK


class SlotAdapter(PagedStorage):
    def __init__(self, slots: Slots, slot_blocks: int, store_blocks: int, keeps_nan: bool) -> None:
        """`slot_blocks` is what all slots together may hold. `keeps_nan`: the graph masks by multiplying."""
        self._slots = slots
        self._addressed = slots if isinstance(slots, AddressedSlots) else None
        self.movable = self._addressed is not None
        store_blocks *= self.movable
        super().__init__(BLOCK_SIZE, slot_blocks + store_blocks + 1)
        self.max_table_blocks = slot_blocks
        self.max_pinned_blocks = store_blocks
        self.copies = 0
        """Rises whenever something other than a pass writes to a slot."""
        self._keeps_nan = keeps_nan
        self._held: list[list[int]] = [[] for _ in range(slots.count)]  # each slot's blocks, in order
        self._holders: defaultdict[int, set[int]] = defaultdict(set)  # by block: the slots that hold it
        self._idle = dict.fromkeys(range(slots.count))  # slots with no sequence, the longest unused first
        self._store = self._addressed.new_store(store_blocks) if self._addressed and store_blocks else None
        self._stored: dict[int, int] = {}  # by block, the least recently used first: its place in the store
        self._free_places = list(reversed(range(store_blocks)))
        self._pins: Counter[int] = Counter()

    def extent(self, slot: int) -> int:
        """A position from which on the slot holds nothing."""
        return len(self._held[slot]) * BLOCK_SIZE

    def before_write(self, slot: int, table: Sequence[int], start: int, end: int) -> None:
        """A pass is about to write the slot from `start` to `end`, and may spoil whatever lies after."""
        held = self._held[slot]
        first = start // BLOCK_SIZE
        own = first
        while own < min(len(held), len(table)) and held[own] == table[own]:
            own += 1
        self._cut(slot, own)
        self._idle.pop(slot, None)
        for index in range(first, blocks_for(end, BLOCK_SIZE)):
            block = table[index]
            if index == len(held):
                self._hold(slot, index, block)
                self._trim()
            if len(self._holders.get(block, ())) > 1 or block in self._stored:  # those copies go stale
                self.discard(block)
                self._hold(slot, index, block)

    def choose_slot(self, free: Sequence[int], blocks: Sequence[int]) -> int:
        """A slot whose text this sequence goes on with; or else the one whose loss costs least."""
        shared = {slot: sum(a == b for a, b in zip(self._held[slot], blocks, strict=False)) for slot in free}
        slot = max(shared, key=shared.__getitem__)
        if 2 * shared[slot] <= len(self._held[slot]) and (self.movable or not shared[slot]):
            oldest = next(slot for slot in self._idle if slot in shared)
            slot = next((slot for slot in free if not any(self._held[slot])), oldest)
        del self._idle[slot]
        return slot

    def reachable(self, slot: int, index: int, block: int) -> bool:
        holders = self._holders.get(block, ())
        return slot in holders or (self.movable and (bool(holders) or block in self._stored))

    def attach(self, slot: int, blocks: Mapping[int, int]) -> None:
        wanted = set(blocks.values())
        for index, block in blocks.items():
            if slot in self._holders.get(block, ()):
                continue
            self._vacate(slot, index, wanted)
            if block in self._stored:
                assert self._store
                self._stored[block] = self._stored.pop(block)
                self._store.copy(self._stored[block], index, into=self._blocks(slot))
            else:
                self._blocks(min(self._holders[block])).copy(index, index, into=self._blocks(slot))
            self._hold(slot, index, block)
            self.copies += 1

    def copy(self, slot: int, index: int, source: int, destination: int) -> None:
        super().copy(slot, index, source, destination)
        self._vacate(slot, index)
        self._hold(slot, index, destination)

    def merge(self, slot: int, index: int, original: int) -> None:
        self.discard(self._held[slot][index])
        self._hold(slot, index, original)

    def discard(self, block: int) -> None:
        for slot in self._holders.pop(block, ()):
            self._held[slot][self._held[slot].index(block)] = _NOTHING
        if block in self._stored:
            self._free_places.append(self._stored.pop(block))

    def release(self, slot: int, has_nan: bool) -> None:
        self._idle[slot] = None
        if has_nan and self._keeps_nan:
            self._cut(slot, 0)
            self._slots.clear(slot)
            self.copies += 1

    def pin(self, slot: int, blocks: Sequence[int]) -> None:
        self._pins.update(blocks)
        for index, block in enumerate(blocks):
            self._spill(slot, index, block, ())

    def unpin(self, blocks: Sequence[int]) -> None:
        self._pins -= Counter(blocks)

    def write(self, slot: int, index: int, block: int, data: memoryview) -> None:
        self._vacate(slot, index)
        super().write(slot, index, block, data)
        self._hold(slot, index, block)
        self.copies += 1

    def _pieces(self, slot: int, index: int, block: int) -> list[tuple[Blocks, int]]:
        return [(self._blocks(slot), index), *super()._pieces(slot, index, block)]

    def _blocks(self, slot: int) -> Blocks:
        assert self._addressed
        return self._addressed.blocks(slot)

    def _hold(self, slot: int, index: int, block: int) -> None:
        held = self._held[slot]
        held += [_NOTHING] * (index + 1 - len(held))
        held[index] = block
        if block != _NOTHING:
            self._holders[block].add(slot)

    def _vacate(self, slot: int, index: int, wanted: Collection[int] = ()) -> None:
        """The block at this index leaves the slot. It moves to the store if no other slot holds it."""
        held = self._held[slot]
        if index >= len(held) or held[index] == _NOTHING:
            return
        block = held[index]
        held[index] = _NOTHING
        self._holders[block].remove(slot)
        if not self._holders[block]:
            del self._holders[block]
            self._spill(slot, index, block, wanted)

    def _spill(self, slot: int, index: int, block: int, wanted: Collection[int]) -> None:
        if self._store is None or block in self._stored:
            return
        if not self._free_places:
            oldest = next((b for b in self._stored if b not in self._pins and b not in wanted), None)
            if oldest is None:
                return
            self._free_places.append(self._stored.pop(oldest))
        self._stored[block] = self._free_places.pop()
        self._blocks(slot).copy(index, self._stored[block], into=self._store)

    def _cut(self, slot: int, count: int) -> None:
        held = self._held[slot]
        if len(held) <= count:
            return
        for index in reversed(range(count, len(held))):  # a text's end is then lost before its start
            self._vacate(slot, index)
        if self._addressed and len(held) > count + 1:
            self._blocks(slot).release(range(count + 1, len(held)))
        del held[count:]

    def _trim(self) -> None:
        """On the host a slot takes memory only for what it holds, and idle slots must make way."""
        for slot in self._idle:
            if sum(map(len, self._held)) <= self.max_table_blocks:
                return
            self._cut(slot, 0)
