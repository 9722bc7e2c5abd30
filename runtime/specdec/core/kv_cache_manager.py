"""The one owner of the KV caches: it shares out the target's blocks, and gives each drafter a cache."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

from specdec.core.sequence import Sequence, State
from specdec.kv_cache import BlockTable, ModelCache, common_prefix
from specdec.kv_cache.block_pool import PUBLIC, Block
from specdec.kv_cache.matching import DiskTier
from specdec.kv_cache.prefix_cache import MIN_REUSED
from specdec.model import Model, blocks_for, not_a_number
from specdec.options import MAX_DRAFT_TOKENS


@dataclass(frozen=True)
class CachePolicy:
    """What is kept from one request for another."""

    prefix_cache: bool = True
    retained_tokens: int | None = None
    """The most that idle prefixes keep in memory, where that is less than the whole cache."""
    disk: Mapping[Model, DiskTier] | None = None


class KVCacheManager:
    """A running sequence has a block table, and a promise of the blocks that its next round may need.

    It takes those only as its tokens arrive, so an idle prefix is evicted no sooner than it must be. A block
    that several sequences share is counted once.
    """

    def __init__(self, target: Model, policy: CachePolicy | None = None) -> None:
        self._policy = policy or CachePolicy()
        self.target = self.add_model(target)
        self._tables: dict[Sequence, BlockTable] = {}
        self._leaders: dict[Sequence, tuple[Sequence, int]] = {}
        self._pins: dict[Sequence, list[Block]] = {}
        self._ended_pins: collections.deque[Sequence] = collections.deque()

    def add_model(self, model: Model) -> ModelCache:
        """A drafter's model has blocks of its own. Where they run out, it drafts nothing."""
        policy = self._policy
        return ModelCache(model, policy.prefix_cache, (policy.disk or {}).get(model), policy.retained_tokens)

    def table(self, sequence: Sequence) -> BlockTable:
        return self._tables[sequence]

    @property
    def available_blocks(self) -> int:
        """Those that no running sequence holds or has been promised. Below 0, one must be preempted."""
        return min(self._room())

    def vacancies(self, queue: list[Sequence]) -> int:
        """How many of the first sequences in `queue` could start now, sharing nothing. Any thread may ask."""
        room = self.available_blocks
        free_slots = self.target.model.slots - len(self._tables)
        for count, sequence in enumerate(queue):
            room -= self._blocks_needed(sequence)
            if count >= free_slots or (room < 0 and (count or self._tables)):
                return count
        return len(queue)

    def allocate(self, sequence: Sequence) -> bool:
        """Start a sequence from the longest cached prefix of its tokens. False if there is no room for it."""
        if len(self._tables) == self.target.model.slots or (self._tables and not self._fits(sequence)):
            return False
        table = self.target.open(
            sequence.owner, sequence.reusable_tokens, in_steps=True, boundaries=sequence.boundaries
        )
        self._tables[sequence] = table
        if len(self._tables) > 1 and self.available_blocks < 0:  # it could use less of a shared prefix
            self.target.close(self._tables.pop(sequence), len(table.tokens))
            return False
        table.images = sequence.images
        for extent in sequence.images.extents[-1:] if sequence.images else ():
            self.target.expect_resume(table, extent.stop)  # for another question about the same images
        self._follow_leader(sequence, len(table.tokens))
        sequence.state = State.PREFILLING
        self._count_reused(sequence)
        return True

    def is_following(self, sequence: Sequence) -> bool:
        """Whether it waits for an earlier sequence, which is reading the same tokens."""
        return sequence in self._leaders

    def is_loading(self, sequence: Sequence) -> bool:
        """Whether more of its tokens may come from the disk in the next round."""
        return self._tables[sequence].is_loading

    def catch_up(self, sequence: Sequence) -> None:
        """A prefilling sequence takes over the blocks that others have computed of its tokens by now."""
        if sequence in self._leaders:
            leader, shared = self._leaders[sequence]
            if leader.state is State.PREFILLING and leader.num_computed_tokens < shared:
                return
            del self._leaders[sequence]
        self.target.reuse(self._tables[sequence], sequence.reusable_tokens, in_steps=True)
        self._count_reused(sequence)

    def commit(self, sequence: Sequence, prefilled: bool) -> None:
        """Offer the computed tokens to other sequences: full blocks, and after a prefill the rest too."""
        self.target.commit(self._tables[sequence], sequence.num_computed_tokens, partial=prefilled)

    def free(self, sequence: Sequence) -> None:
        """The sequence's blocks stay findable until their memory is needed, or for good if it pins them."""
        pins = sequence.pins_prompt and sequence.finish_reason == "length"
        length = sequence.num_computed_tokens
        self._leaders = {
            follower: link for follower, link in self._leaders.items() if sequence not in (follower, link[0])
        }
        sequence.num_computed_tokens = 0
        sequence.state = State.WAITING
        table = self._tables.pop(sequence)
        # A preempted or cancelled answer ends anywhere, so a boundary there would show a piece of it.
        if (
            table.boundaries
            and sequence.finish_reason in ("stop", "length")
            and length > sequence.prompt_length
        ):
            table.boundaries = table.boundaries.extended(sequence.cache_tokens[:length])
        blocks = self.target.close(table, length, pins)
        if blocks:
            self._pins[sequence] = blocks
        elif pins:
            sequence.fail(not_a_number(self.target.model))

    def pinnable_tokens(self) -> int:
        """How long a prefix could be pinned, so that a request of the longest context still fits."""
        model, size = self.target.model, self.target.block_size
        states = model.recurrent_states
        # Each pin may hold two snapshots, and one is left for other texts.
        if states and 2 * len(self._pins) + 2 >= states.num_snapshots:
            return 0
        spare = model.storage.num_blocks - blocks_for(model.context_length, size) - 1
        pinned = {block for pin, blocks in dict(self._pins).items() if pin.pins_prompt for block in blocks}
        return max(0, min(spare, model.storage.max_pinned_blocks) - len(pinned)) * size

    def unpin(self, sequence: Sequence) -> None:
        """Any thread may call this. It takes effect before the next sequence is admitted.

        If a new pin is being read on top of its blocks, it takes effect once that has been read.
        """
        sequence.pins_prompt = False
        self._ended_pins.append(sequence)

    def drop_ended_pins(self) -> None:
        for _ in range(len(self._ended_pins)):
            pin = self._ended_pins.popleft()
            first_block = self._pins.get(pin, [])[:1]
            # Its public blocks would be forgotten, and a new pin that began from them would serve nobody.
            if first_block and any(
                s.pins_prompt and t.blocks[:1] == first_block for s, t in self._tables.items()
            ):
                self._ended_pins.append(pin)
            else:
                self.target.unpin(self._pins.pop(pin, []), pin.owner)

    def _room(self) -> tuple[int, int]:
        """The blocks that are left in the pool, and the entries that are left for block tables."""
        in_pool = self.target.pool.num_free
        in_tables = self.target.model.storage.max_table_blocks
        for sequence, table in self._tables.items():
            needed = self._blocks_needed(sequence)
            in_pool -= max(0, needed - len(table.blocks))
            in_tables -= needed
        return in_pool, in_tables

    def _fits(self, sequence: Sequence) -> bool:
        in_pool, in_tables = self._room()
        needed = self._blocks_needed(sequence)
        if needed <= in_pool or needed > in_tables:
            return needed <= in_tables
        # The last match may be only a part of its block, which is then copied.
        cached = self.target.cached_blocks(sequence.owner, sequence.reusable_tokens, sequence.boundaries)[:-1]
        return needed - sum(1 for block in cached if block.users) <= in_pool

    def _blocks_needed(self, sequence: Sequence) -> int:
        """For its tokens and the longest draft."""
        length = min(len(sequence.tokens) + MAX_DRAFT_TOKENS, sequence.max_length)
        return blocks_for(length, self.target.block_size)

    def _follow_leader(self, sequence: Sequence, cached: int) -> None:
        """Find the running prefill that will compute the most of this sequence's tokens."""
        if not self.target.keeps_prefixes:
            return
        wanted = sequence.reusable_tokens
        shared = {
            other: min(_reusable_length(other, sequence), len(wanted) - 1)
            for other in self._tables
            if other.state is State.PREFILLING and other.owner in (sequence.owner, PUBLIC)
        }
        leader = max(shared, key=shared.__getitem__, default=None)
        if leader and shared[leader] >= max(cached, leader.num_computed_tokens) + MIN_REUSED:
            self._leaders[sequence] = leader, shared[leader]
            if leader.owner == sequence.owner:  # a public prefix must not show where a caller left it
                self.target.expect_resume(self._tables[leader], shared[leader])

    def _count_reused(self, sequence: Sequence) -> None:
        length = len(self._tables[sequence].tokens)
        if not sequence.stats.preemptions:
            gained = length - sequence.num_computed_tokens
            sequence.stats.cached_tokens = max(0, sequence.stats.cached_tokens + gained)
        sequence.num_computed_tokens = length


def _reusable_length(leader: Sequence, follower: Sequence) -> int:
    """How many of the leader's tokens the follower could reuse. A wait for more would show what it reads."""
    length = common_prefix(leader.cache_tokens, follower.reusable_tokens)
    if not (leader.boundaries and follower.boundaries):
        return length
    ends = filter(follower.boundaries.takes, leader.boundaries.lengths)
    return max((end for end in ends if end <= length), default=0)
