"""The one owner of the KV caches: it allocates, shares, frees and counts, for the target and each drafter."""

from specdec.core.prefix_cache import PrefixCache
from specdec.core.sequence import Sequence
from specdec.model import Model
from specdec.options import MAX_DRAFT_TOKENS

BLOCK = 16
"""Memory is counted in blocks of this many tokens."""


class KVCacheManager:
    """A running sequence has one slot, with the same number in every model, and blocks as its tokens arrive.

    A slot that is freed keeps its text and its blocks for a later request with the same prefix, until they
    are needed.
    """

    def __init__(self, target: Model, token_budget: int, prefix_cache: bool = True) -> None:
        """`token_budget` bounds the tokens that all slots together hold. A lone sequence always fits."""
        self.target = PrefixCache(target, prefix_cache)
        self.num_blocks = self.available_blocks = token_budget // BLOCK
        """In all, and those that no running sequence holds."""
        self._caches = [self.target]
        self._slots: dict[Sequence, int] = {}
        self._free = list(range(target.slots))  # the longest unused first
        self._blocks = [0] * target.slots  # the most that each slot has held since it was last emptied

    def add_model(self, model: Model) -> PrefixCache:
        """The cache of a drafter's model, whose slots are emptied together with the target's."""
        self._caches.append(PrefixCache(model, self.target.enabled))
        return self._caches[-1]

    def slot(self, sequence: Sequence) -> int:
        return self._slots[sequence]

    def vacancies(self, queue: list[Sequence]) -> int:
        """How many of the first sequences in `queue` could be allocated now. Any thread may ask."""
        room, idle = self.available_blocks, not self._slots
        for count, sequence in enumerate(queue):
            room -= _blocks_needed(sequence)
            if count >= len(self._free) or (room < 0 and (count or not idle)):
                return count
        return len(queue)

    def allocate(self, sequence: Sequence) -> bool:
        """Give a sequence a slot, with the longest cached prefix of its tokens. False if there is no room."""
        if not self.vacancies([sequence]):
            return False
        slot = self._slots[sequence] = self._best_slot(sequence)
        self._free.remove(slot)
        if self._blocks[slot] > self.available_blocks:  # left over from a longer text
            self._empty(slot)
        self.available_blocks -= self._blocks[slot]
        self.extend(sequence)
        key = sequence.options.cache_key
        sequence.num_computed_tokens = self.target.adopt(slot, sequence.reusable_tokens, key)
        return True

    def extend(self, sequence: Sequence) -> bool:
        """Make room for the sequence's next round. False if only preempting a sequence would give that."""
        slot = self._slots[sequence]
        missing = _blocks_needed(sequence) - self._blocks[slot]
        if missing <= 0:
            return True
        if missing > self.available_blocks and len(self._slots) > 1:
            return False
        self._blocks[slot] += missing
        self.available_blocks -= missing
        for idle in self._free:
            if self._blocks[idle] and sum(self._blocks) > self.num_blocks:
                self._empty(idle)
        return True

    def free(self, sequence: Sequence, *, reusable: bool = True) -> None:
        slot = self._slots.pop(sequence)
        self.available_blocks += self._blocks[slot]
        self._free.append(slot)
        sequence.num_computed_tokens = 0
        if not reusable:
            self._empty(slot)

    def _best_slot(self, sequence: Sequence) -> int:
        """A slot whose text this sequence goes on with; or else the one whose loss costs least."""
        held, key = self.target.tokens, sequence.options.cache_key
        reusable = {slot: self.target.reusable(slot, sequence.reusable_tokens, key) for slot in self._free}
        closest = max(reusable, key=reusable.__getitem__)
        if 2 * reusable[closest] > len(held[closest]):
            return closest
        if not self.target.enabled:
            return min(self._free)
        return min((slot for slot in self._free if not held[slot]), default=self._free[0])

    def _empty(self, slot: int) -> None:
        self._blocks[slot] = 0
        for cache in self._caches:
            cache.release(slot)


def _blocks_needed(sequence: Sequence) -> int:
    """For its tokens and the longest draft."""
    return -(-min(len(sequence.tokens) + MAX_DRAFT_TOKENS, sequence.max_length) // BLOCK)
