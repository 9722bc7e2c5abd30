"""Prefix caching: a sequence takes over the blocks that are cached of its text, and publishes its own."""

import time
from itertools import islice

from specdec.kv_cache.block_pool import Block, BlockPool, Seal, block_hash
from specdec.kv_cache.block_table import BlockTable
from specdec.kv_cache.matching import DiskTier, Hit, PrefixMatcher
from specdec.kv_cache.snapshots import Snapshots
from specdec.model import BlockStorage, blocks_for

MIN_REUSED = 16
"""Copying a block, or keeping a hybrid's state, must save at least this many tokens."""

LOADED_AT_ONCE = 512
"""The tokens of one text that are loaded from the disk in one round, while other sequences wait."""

_MOST_SAVED_LATE = 16  # blocks for each request, since copying them holds up the others
_STATE_HEADER = 4  # bytes before a saved state: how many tokens it has taken in
_EARLIER_PER_BLOCK = 1000  # nanoseconds, so that the disk evicts a text from its end


class PrefixCache:
    def __init__(
        self,
        pool: BlockPool,
        storage: BlockStorage,
        matcher: PrefixMatcher,
        snapshots: Snapshots | None,
        disk: DiskTier | None,
    ) -> None:
        self._pool = pool
        self._storage = storage
        self._block_size = storage.block_size
        self._matcher = matcher
        self._snapshots = snapshots
        self._disk = disk
        self._saving_since: dict[int, int] = {}  # by slot: the time of last use that its files get

    def reuse(self, table: BlockTable, tokens: list[int], in_steps: bool) -> None:
        """Lengthen a table, which holds the start of `tokens`, by as much of them as is cached."""
        first = len(table.hashes) - 1
        before = len(table.tokens)
        # A hybrid cannot stop on the way, since it has no state there.
        most_loaded = (
            blocks_for(LOADED_AT_ONCE, self._block_size) if in_steps and not self._snapshots else None
        )
        found = self._matcher.match(
            table.owner, tokens, table.boundaries, first, table.hashes[-1], most_loaded
        )
        hits = self._reachable(table, first, found)
        matched = hits[-1].end if hits else 0
        length = self._resume_point(table, first, hits) if self._snapshots else matched
        is_worth_it = length >= len(table.tokens) + MIN_REUSED or (length > 0 and not table.tokens)
        if is_worth_it:
            self._install(table, tokens, first, hits[: blocks_for(length, self._block_size) - first], length)
        table.is_loading = len(table.tokens) > before and sum(not hit.block for hit in found) == most_loaded
        # Later texts are likely to part from this one where it parts from an earlier one.
        if matched >= len(table.tokens) + MIN_REUSED:
            self.expect_resume(table, matched)

    def expect_resume(self, table: BlockTable, length: int) -> None:
        """Other texts will go on from this length, so a hybrid is to keep its state there."""
        if not self._snapshots:
            return
        # The disk has only full blocks, so it needs a state at the end of one.
        on_disk = (length - 1) // self._block_size * self._block_size if self._disk else 0
        due = {*table.snapshots_due, length, on_disk}
        table.snapshots_due = sorted(point for point in due if point > len(table.tokens))

    def publish(self, table: BlockTable, length: int, partial: bool, save: bool = True) -> None:
        """The first `length` tokens are final. With `partial`, an unfilled last block is published too."""
        size = self._block_size
        for index in range(len(table.hashes) - 1, length // size):
            tokens = table.tokens[index * size : (index + 1) * size]
            hash = block_hash(table.hashes[-1], tokens)
            seal = table.boundaries.seal_of_block((index + 1) * size) if table.boundaries else None
            self._publish_full(table, index, tokens, hash, seal)
            table.hashes.append(hash)
            if self._disk and save:
                self._save(table, index)
        index = length // size
        if partial and length % size > len(table.blocks[index].tokens if length % size else ()):
            self._publish_partial(table, index, table.tokens[index * size : length])
        self._note_boundaries(table, length)

    def withdraw(self, table: BlockTable) -> None:
        """Nobody is to find the blocks that this table has computed."""
        for block in table.blocks[table.num_reused :]:
            if block.pins:
                continue
            if self._disk and block.hash:
                for kind in ("block", "state"):
                    self._disk.cache.remove(self._disk.name(table.owner, block.hash, block.seal, kind))
            self._pool.forget(block)

    def leave(self, table: BlockTable) -> None:
        """Note on disk that the table's blocks have just been used, and save those that it lacks.

        A block that stays in memory is not published again, and without its file all later ones are useless.
        """
        if not self._disk:
            return
        self._saving_since[table.slot] = self._touch(table)
        disk = self._disk.cache
        missing = (i for i in range(len(table.hashes) - 1) if disk.wants(self._name_at(table, i, "block")))
        for index in islice(missing, 0 if table.has_nan else _MOST_SAVED_LATE):
            self._save(table, index)
        del self._saving_since[table.slot]

    def copy_on_write(self, table: BlockTable, length: int) -> bool:
        """Make the block in which position `length` lies the table's own. False if no block is free."""
        index, kept = divmod(length, self._block_size)
        source = table.blocks[index]
        if source.users == 1 and len(source.tokens) <= kept:  # nothing that anyone could find is overwritten
            return True
        if not self._pool.num_free:
            if source.users == 1:
                self._pool.forget(source)
            return source.users == 1
        copy = self._pool.allocate()
        self._storage.copy(table.slot, index, source.id, copy.id)
        if self._snapshots:
            self._snapshots.inherit(source, copy, length)
        table.put(index, copy)
        return True

    def _reachable(self, table: BlockTable, first: int, hits: list[Hit]) -> list[Hit]:
        """The hits that the table can be given. A block that the storage has lost may still be on disk."""
        usable = []
        spare = self._pool.num_free + len(table.blocks) - first
        for index, hit in enumerate(hits, first):
            if hit.block and not self._storage.reachable(table.slot, index, hit.block.id):
                if not self._matcher.on_disk(table.owner, hit, "block"):
                    break
                hit = hit._replace(block=None)
            spare -= hit.block is None or not hit.block.users
            if spare < 0:
                break
            usable.append(hit)
        return usable

    def _resume_point(self, table: BlockTable, first: int, hits: list[Hit]) -> int:
        """How much of what matches a hybrid can use: it goes on only from where a state was kept."""
        assert self._snapshots
        blocks: list[Block | None] = [*[None] * first, *(hit.block for hit in hits)]
        in_memory = self._snapshots.resume_point(blocks, hits[-1].end if hits else 0)
        for hit in reversed(hits):
            if hit.end > in_memory and self._matcher.on_disk(table.owner, hit, "state"):
                return hit.end
        return in_memory

    def _install(
        self, table: BlockTable, tokens: list[int], first: int, hits: list[Hit], length: int
    ) -> None:
        size = self._block_size
        in_memory = {index: hit.block for index, hit in enumerate(hits, first) if hit.block}
        for block in in_memory.values():  # first, so that loading the others cannot evict them
            self._pool.acquire(block)
        table.cut(first)
        self._storage.attach(table.slot, {index: block.id for index, block in in_memory.items()})
        for index, hit in enumerate(hits, first):
            if index in in_memory:
                table.put(index, in_memory.pop(index))
            elif not self._load(table, index, hit, tokens[index * size : hit.end]):
                length = index * size
                break
            if hit.hash and hit.end <= length:
                table.hashes.append(hit.hash)
        for block in reversed(in_memory.values()):
            self._pool.release(block)
        if self._snapshots:
            length = self._restore_state(table, length)
        table.cut(blocks_for(length, size))
        if length % size and not self.copy_on_write(table, length):
            length = 0 if self._snapshots else length - length % size
            table.cut(length // size)
        del table.hashes[length // size + 1 :]
        table.tokens = tokens[:length]
        table.num_reused = length // size

    def _load(self, table: BlockTable, index: int, hit: Hit, tokens: list[int]) -> bool:
        assert self._disk and hit.hash
        data = self._disk.cache.read(self._disk.name(table.owner, hit.hash, hit.seal, "block"))
        if data is None:
            return False
        block = self._pool.allocate()
        table.put(index, block)
        self._storage.write(table.slot, index, block.id, data)
        # The pool may know the block already, if the storage had lost it.
        self._publish_full(table, index, tokens, hit.hash, hit.seal)
        return True

    def _restore_state(self, table: BlockTable, length: int) -> int:
        """Returns the length that the state serves, which is less than `length` if a file was damaged."""
        assert self._snapshots
        table.resumable = range(0)
        point = self._snapshots.resume_point(table.blocks, length)
        if self._disk and point < length and not length % self._block_size:
            count = length // self._block_size
            name = self._disk.name(table.owner, table.hashes[count], table.blocks[count - 1].seal, "state")
            if (data := self._disk.cache.read(name)) is not None:
                self._snapshots.states.write(table.slot, data[_STATE_HEADER:])
                table.resumable = range(int.from_bytes(data[:_STATE_HEADER]), length + 1)
                self._snapshots.take(table, length)
                return length
        self._snapshots.restore(table, point)
        return point

    def _save(self, table: BlockTable, index: int) -> None:
        assert self._disk
        disk = self._disk.cache
        block = table.blocks[index]
        if table.slot not in self._saving_since:  # its earlier blocks must not look older than this one
            self._saving_since[table.slot] = self._touch(table)
        used = self._saving_since[table.slot] - index * _EARLIER_PER_BLOCK
        name = self._name_at(table, index, "block")
        if disk.wants(name):
            disk.write(name, self._storage.read(table.slot, index, block.id), used)
        name = self._name_at(table, index, "state")
        for place, served in block.snapshots.items():
            if self._snapshots and (index + 1) * self._block_size in served and disk.wants(name):
                state = served.start.to_bytes(_STATE_HEADER) + self._snapshots.states.read(place)
                disk.write(name, memoryview(state), used)
                break

    def _touch(self, table: BlockTable) -> int:
        """Returns the time that it gave the first block."""
        assert self._disk
        now = time.time_ns()
        times = {
            self._name_at(table, index, kind): now - index * _EARLIER_PER_BLOCK
            for index in range(len(table.hashes) - 1)
            for kind in (("block", "state") if self._snapshots else ("block",))
        }
        self._disk.cache.touch(times)
        return now

    def _publish_full(
        self, table: BlockTable, index: int, tokens: list[int], hash: bytes, seal: Seal | None
    ) -> None:
        if original := self._pool.find(table.owner, hash, seal):
            self._merge(table, index, original)
        else:
            self._pool.publish(table.blocks[index], table.owner, table.hashes[index], tokens, hash, seal)

    def _merge(self, table: BlockTable, index: int, original: Block) -> None:
        """Another sequence has computed the same block, so it is stored once."""
        duplicate = table.blocks[index]
        if duplicate is original:
            return
        if original.owner == table.owner:
            original.boundaries |= duplicate.boundaries
            if self._snapshots:
                self._snapshots.inherit(duplicate, original, (index + 1) * self._block_size)
        self._pool.acquire(original)
        self._storage.merge(table.slot, index, original.id)
        self._pool.forget(duplicate)
        table.put(index, original)

    def _publish_partial(self, table: BlockTable, index: int, tokens: list[int]) -> None:
        """An idle block that holds only the start of these tokens is of no more use."""
        block, parent = table.blocks[index], table.hashes[index]
        start = index * self._block_size
        if table.boundaries:  # a stranger's block must stay as it is, unless it ends where a message does
            siblings = self._pool.children(table.owner, parent)
            others = [other for other in siblings if table.boundaries.takes(start + len(other.tokens))]
        else:
            others = self._pool.neighbours(table.owner, parent, tokens)
        for other in others:
            if not other.users and other.tokens == tokens[: len(other.tokens)]:
                if self._snapshots:
                    self._snapshots.inherit(other, block, start + len(other.tokens))
                block.boundaries |= other.boundaries
                self._pool.forget(other)
        self._pool.publish(block, table.owner, parent, tokens, None)

    def _note_boundaries(self, table: BlockTable, length: int) -> None:
        """On the table's published blocks, within its first `length` tokens."""
        for boundary in table.boundaries.lengths if table.boundaries else ():
            if boundary > length:
                break
            index, last = divmod(boundary - 1, self._block_size)
            block = table.blocks[index]
            if block.owner == table.owner and last < len(block.tokens):
                block.boundaries.add(last + 1)

    def _name_at(self, table: BlockTable, index: int, kind: str) -> str:
        """A public block has one file, which every caller's use keeps fresh."""
        assert self._disk
        block = table.blocks[index]
        return self._disk.name(block.owner, table.hashes[index + 1], block.seal, kind)
