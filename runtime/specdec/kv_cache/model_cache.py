"""One model's cache. Every pass of the model goes through here, so the tables always say what it holds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from specdec.kv_cache.batch import SequenceInput, make_batch
from specdec.kv_cache.block_pool import PUBLIC, Anonymous, Block, BlockPool, Owner
from specdec.kv_cache.block_table import BlockTable
from specdec.kv_cache.boundaries import Boundaries
from specdec.kv_cache.matching import DiskTier, PrefixMatcher
from specdec.kv_cache.prefix_cache import PrefixCache
from specdec.kv_cache.snapshots import Snapshots
from specdec.model import (
    IMAGES,
    KEY_SHIFT,
    STATE_AFTER,
    STATE_BEFORE,
    Model,
    PendingScores,
    Scores,
    blocks_for,
)

Extras = Mapping[str, Sequence[Any]]


class ModelCache:
    """A sequence calls `open`, then `reuse`, `forward` and `commit` as often as it likes, then `close`."""

    def __init__(
        self,
        model: Model,
        prefix_cache: bool = True,
        disk: DiskTier | None = None,
        retained_tokens: int | None = None,
    ) -> None:
        """`retained_tokens` bounds the memory that idle prefixes keep, where it is less than the pool's."""
        self.model = model
        self.block_size = model.storage.block_size
        self.keeps_prefixes = prefix_cache
        self.tables: dict[int, BlockTable] = {}
        """By slot."""
        retained = None if retained_tokens is None else retained_tokens // self.block_size
        self.pool = BlockPool(model.storage.num_blocks, model.storage.discard, retained)
        states = model.recurrent_states
        self._snapshots = Snapshots(states, model.slots, self.block_size) if states else None
        self._matcher = PrefixMatcher(self.pool, self.block_size, disk)
        self._prefixes = PrefixCache(self.pool, model.storage, self._matcher, self._snapshots, disk)

    def cached_blocks(
        self, owner: Owner, tokens: list[int], boundaries: Boundaries | None = None
    ) -> list[Block]:
        """The blocks in memory that hold a start of these tokens. The last may hold other tokens too."""
        hits = self._matcher.match(owner, tokens, boundaries) if self.keeps_prefixes else []
        return [hit.block for hit in hits if hit.block]

    def open(
        self, owner: Owner, tokens: list[int], in_steps: bool = False, boundaries: Boundaries | None = None
    ) -> BlockTable:
        """Start a text in a free slot, with the longest prefix of it that is cached. Never its last token."""
        assert isinstance(owner, Anonymous) == (boundaries is not None)
        free = [slot for slot in range(self.model.slots) if slot not in self.tables]
        cached = self.cached_blocks(owner, tokens, boundaries)
        slot = self.model.storage.choose_slot(free, [block.id for block in cached])
        table = self.tables[slot] = BlockTable(self.pool, slot, owner, boundaries)
        try:
            self.reuse(table, tokens, in_steps)
        except BaseException:
            _abandon([table])
            self.close(table, 0)
            raise
        # The same prompt may come again, or a chat's next turn with the answer rewritten.
        self.expect_resume(table, len(tokens))
        return table

    def reuse(self, table: BlockTable, tokens: list[int], in_steps: bool = False) -> None:
        """Take over what others have cached by now of `tokens`, of which the table holds a start.

        With `in_steps`, only a part is loaded from the disk. Call it again while the table `is_loading`.
        """
        if self.keeps_prefixes and not table.has_nan:
            self._prefixes.reuse(table, tokens, in_steps)

    def expect_resume(self, table: BlockTable, length: int) -> None:
        if self.keeps_prefixes and length > self.model.max_rollback:
            self._prefixes.expect_resume(table, length)

    def reserve(self, table: BlockTable, length: int) -> bool:
        """Give the table blocks for so many tokens, if that many are free."""
        if blocks_for(length, self.block_size) - len(table.blocks) > self.pool.num_free:
            return False
        while len(table.blocks) * self.block_size < length:
            table.put(len(table.blocks), self.pool.allocate())
        return True

    def resume_point(self, table: BlockTable, length: int) -> int:
        """The last position, up to `length`, at which the table's next input can start."""
        if self._snapshots is None or length in table.resumable:
            return length
        own = table.resumable[-1] if table.resumable and table.resumable[-1] < length else 0
        return max(own, self._snapshots.resume_point(table.blocks, length))

    def chunk(self, table: BlockTable, start: int, size: int) -> int:
        """How many of the next `size` tokens one pass may read: a snapshot reaches only so far back."""
        due = next((point for point in table.snapshots_due if point > start), None)
        return due - start if due is not None and due < start + size - self.model.max_rollback else size

    def forward(
        self, inputs: Sequence[SequenceInput], extras: Extras | None = None, background: bool = False
    ) -> PendingScores:
        """Launch one pass over the inputs, whose slots are distinct."""
        return self._launch(inputs, extras or {}, background, chained=False)

    def forward_greedily(
        self, inputs: Sequence[SequenceInput], steps: int, extras: Extras | None = None
    ) -> list[Scores]:
        """Run the inputs, and then each sequence's top candidate, for `steps` passes in all.

        The device hands the tokens from pass to pass, and the host waits only after the last. Each input
        scores one position, and its table has been reserved for all the steps.
        """
        passes = [self._launch(inputs, extras or {}, False, chained=False)]
        for _ in range(1, steps):
            inputs = [SequenceInput(item.slot, item.start + len(item.tokens), [0], 1) for item in inputs]
            passes.append(self._launch(inputs, extras or {}, False, chained=True))
        scores = [pending.wait() for pending in passes]
        for index, item in enumerate(inputs if steps > 1 else ()):
            self.tables[item.slot].tokens[1 - steps :] = [step.top_ids.item(index, 0) for step in scores[:-1]]
        return scores

    def keep(self, item: SequenceInput, path: Sequence[int]) -> None:
        """Make the table hold this path through the last pass's input, in place of the input's trunk.

        `path` gives the indices of the tokens after the first. Only its branch tokens have to be copied.
        """
        table = self.tables[item.slot]
        trunk_length = len(table.tokens) - item.start
        branch = [index for index in path if index >= trunk_length]
        if not branch:
            return
        end = item.start + 1 + len(path)
        try:
            self._make_room(table, end - len(branch), [item.tokens[index] for index in branch])
            self.model.keep(item.slot, branch, table.ids)
        except BaseException:
            _abandon([table])
            raise

    def commit(self, table: BlockTable, length: int, partial: bool = False) -> None:
        """The table's first `length` tokens are final, so that other sequences may reuse their blocks."""
        length = _shareable(table, length)
        has_news = partial or length >= len(table.hashes) * self.block_size
        if has_news and self.keeps_prefixes and not table.has_nan:
            self._prefixes.publish(table, length, partial)

    def close(self, table: BlockTable, length: int, pin: bool = False) -> list[Block]:
        """End a text, whose first `length` tokens stay findable. Returns their blocks if they are pinned."""
        try:
            return self._keep(table, _shareable(table, min(length, len(table.tokens))), pin)
        finally:  # a device's error must not cost the slot
            del self.tables[table.slot]
            try:
                self.model.storage.release(table.slot, table.has_nan)
            finally:
                table.cut(0)

    def _keep(self, table: BlockTable, length: int, pin: bool) -> list[Block]:
        """Publish and pin what is to outlast a table, and withdraw what is not."""
        pinned = []
        if self.keeps_prefixes and not table.has_nan:
            if self._snapshots:
                self._snapshots.take(table, length)
            self._prefixes.publish(table, length, partial=True, save=False)  # `leave` saves a few at a time
            pinned = table.blocks[: blocks_for(length, self.block_size)] if pin else []
        for block in pinned:
            self.pool.acquire(block)
            block.pins.append(table.owner)
        if self._snapshots:
            self._snapshots.pin(pinned)
        self.model.storage.pin(table.slot, [block.id for block in pinned])
        if table.has_nan:
            self._prefixes.withdraw(table)
        self._prefixes.leave(table)
        self._withdraw_unpinned(table.blocks if table.owner is PUBLIC else [])
        return pinned

    def unpin(self, blocks: list[Block], owner: Owner) -> None:
        if self._snapshots:
            self._snapshots.unpin(blocks)
        self.model.storage.unpin([block.id for block in blocks])
        for block in blocks:
            block.pins.remove(owner)
        self._withdraw_unpinned(blocks)
        for block in reversed(blocks):
            self.pool.release(block)

    def _withdraw_unpinned(self, blocks: list[Block]) -> None:
        """A prefix is public only while it is pinned."""
        for block in blocks:
            if block.owner is PUBLIC and not block.pins:
                self.pool.forget(block)

    def _launch(
        self, inputs: Sequence[SequenceInput], extras: Extras, background: bool, chained: bool
    ) -> PendingScores:
        tables = [self.tables[item.slot] for item in inputs]
        for item, table in zip(inputs, tables, strict=True):
            if not 0 <= item.start <= len(table.tokens):
                raise ValueError(
                    f"position {item.start} lies past the end of a cache of the {self.model.name}"
                )
        try:
            for item, table in zip(inputs, tables, strict=True):
                trunk = item.tokens[: item.trunk_length] if item.parents else item.tokens
                self._make_room(table, item.start, trunk)
            if self._snapshots:
                extras = {**extras, **self._advance_states(inputs, tables)}
            if any([table.images for table in tables]):
                extras = {**extras, IMAGES: [table.images for table in tables]}
            batch = make_batch(self._embeddable(inputs), [table.ids for table in tables], extras, chained)
            return _Pass(self, tables, self.model.forward(batch, background))
        except BaseException:
            _abandon(tables)
            raise

    def _make_room(self, table: BlockTable, start: int, tokens: Sequence[int]) -> None:
        """Roll the table back to `start`, and give it blocks of its own for the tokens from there on."""
        index = start // self.block_size
        if self._snapshots:
            self._snapshots.restore(table, start)
        if index < len(table.blocks) and (table.blocks[index].tokens or table.blocks[index].users > 1):
            table.cut(blocks_for(start, self.block_size))
            del table.hashes[index + 1 :]
            table.num_reused = min(table.num_reused, index)
            if start % self.block_size and not self._prefixes.copy_on_write(table, start):
                raise MemoryError("every block of the KV cache is in use")
        if self._snapshots:
            self._snapshots.cut(table, start)
        end = start + len(tokens)
        if end > len(table.blocks) * self.block_size and not self.reserve(table, end):
            raise MemoryError("every block of the KV cache is in use")
        table.tokens[start:] = tokens

    def _advance_states(self, inputs: Sequence[SequenceInput], tables: list[BlockTable]) -> Extras:
        """A state takes in the tokens that are settled, and those too old for its history to replay."""
        before = [table.resumable.start for table in tables]
        for item, table in zip(inputs, tables, strict=True):
            end = len(table.tokens)
            due = table.snapshots_due
            # A snapshot serves more lengths if its state lags as far as it can.
            lags = bool(due) and (not item.num_logits or due[0] <= end)
            settled = 0 if lags else min(item.settled, end)
            table.resumable = range(
                max(table.resumable.start, end - self.model.max_rollback, settled), end + 1
            )
        return {STATE_BEFORE: before, STATE_AFTER: [table.resumable.start for table in tables]}

    def _embeddable(self, inputs: Sequence[SequenceInput]) -> Sequence[SequenceInput]:
        """An image's tokens lose their key.

        A target with a padded vocabulary can choose an id that the draft lacks, which then reads 0.
        """
        size = self.model.vocab_size
        if all([max(item.tokens, default=0) < size for item in inputs]):
            return inputs

        def embeddable(token: int) -> int:
            token &= (1 << KEY_SHIFT) - 1
            return token if token < size else 0

        return [item._replace(tokens=list(map(embeddable, item.tokens))) for item in inputs]

    def _finish(self, tables: list[BlockTable], scores: Scores) -> None:
        # Some kernels multiply unused positions by zero, so one NaN could outlive its request.
        has_nan = math.isnan(sum(scores.denominator.tolist()))
        for table in tables:
            table.has_nan |= has_nan
            if self._snapshots and table.snapshots_due and table.snapshots_due[0] <= len(table.tokens):
                self._snapshots.take(table, len(table.tokens))
                table.snapshots_due = [point for point in table.snapshots_due if point > len(table.tokens)]


class _Pass:
    """The model's `PendingScores`, with what the cache has to do once the pass has ended."""

    def __init__(self, cache: ModelCache, tables: list[BlockTable], pending: PendingScores) -> None:
        self.in_flight = pending.in_flight
        self._cache = cache
        self._tables = tables
        self._pending = pending

    def wait(self) -> Scores:
        try:
            scores = self._pending.wait()
        except BaseException:
            _abandon(self._tables)
            raise
        self._cache._finish(self._tables, scores)
        return scores


def _shareable(table: BlockTable, length: int) -> int:
    """An anonymous answer is shared only once it is whole."""
    return min(length, len(table.boundaries.tokens)) if table.boundaries else length


def _abandon(tables: list[BlockTable]) -> None:
    """A pass that fails may have written anything. The blocks that were published before it are sound."""
    for table in tables:
        table.cut(0)
        table.tokens = []
        table.resumable = range(1)
