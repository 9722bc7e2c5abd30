"""Finds the cached blocks of a text by their hashes, in memory or on disk."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from specdec.kv_cache.block_pool import (
    PUBLIC,
    ROOT,
    Anonymous,
    Block,
    BlockPool,
    Owner,
    block_hash,
    common_prefix,
)
from specdec.kv_cache.boundaries import last_boundary
from specdec.kv_cache.disk import DiskCache


class Hit(NamedTuple):
    """A cached block that holds the next tokens of a text."""

    block: Block | None
    """None if it is only on disk."""
    end: int
    """The length of the text that is known with it."""
    hash: bytes | None
    """None if only the first tokens of the block match."""


class DiskTier(NamedTuple):
    cache: DiskCache
    model_key: str
    """Stands for all that a block's bytes depend on beside the text: weights, type, layout and rounding."""

    def name(self, owner: Owner, hash: bytes, kind: str) -> str:
        return DiskCache.name(self.model_key, owner, hash, kind)


class PrefixMatcher:
    def __init__(self, pool: BlockPool, block_size: int, disk: DiskTier | None) -> None:
        self._pool = pool
        self._block_size = block_size
        self._disk = disk

    def match(
        self,
        owner: Owner,
        tokens: list[int],
        first: int = 0,
        parent: bytes = ROOT,
        most_loaded: int | None = None,
        boundaries: Sequence[int] = (),
    ) -> list[Hit]:
        """The cached blocks of a text, from index `first` on. Its last token is left out, to be scored.

        The match ends early once `most_loaded` of its blocks are only on disk. `boundaries` are the text's
        own, by which the disk is asked where an anonymous caller may stop.
        """
        found: Iterable[Hit] = self._hits(owner, tokens, first, parent)
        if isinstance(owner, Anonymous):
            hits = list(found)
            public = list(takewhile(lambda hit: hit.block and hit.block.owner is PUBLIC, hits))
            whole = self._up_to_boundary(owner, tokens, first, parent, hits, boundaries)
            found = max(whole, public, key=lambda hits: hits[-1].end if hits else 0)
        hits = []
        on_disk = 0
        for hit in found:
            hits.append(hit)
            on_disk += hit.block is None
            if on_disk == most_loaded:
                break
        return hits

    def on_disk(self, owner: Owner, hash: bytes, kind: str) -> bool:
        return self._disk is not None and self._disk.cache.has(self._disk.name(owner, hash, kind))

    def _hits(self, owner: Owner, tokens: list[int], first: int, parent: bytes) -> Iterator[Hit]:
        """Full blocks, and lastly one of which only the first tokens match."""
        size = self._block_size
        for start in range(first * size, len(tokens) - 1, size):
            wanted = tokens[start : min(start + size, len(tokens) - 1)]
            if len(wanted) == size:
                hash = block_hash(parent, wanted)
                block = self._pool.find(owner, hash)
                if block or self.on_disk(owner, hash, "block"):
                    yield Hit(block, start + size, hash)
                    parent = hash
                    continue
            # A stranger's block must not even hide a public one, which would show that it matches better.
            candidates = [] if isinstance(owner, Anonymous) else self._pool.neighbours(owner, parent, wanted)
            candidates += [b for b in self._pool.neighbours(PUBLIC, parent, wanted) if b.serves(owner)]
            shared = {block: common_prefix(block.tokens, wanted) for block in candidates}
            best = max(shared, key=lambda block: (shared[block], bool(block.snapshots)), default=None)
            if best and shared[best]:
                yield Hit(best, start + shared[best], None)
            return

    def _up_to_boundary(
        self,
        owner: Anonymous,
        tokens: list[int],
        first: int,
        parent: bytes,
        hits: list[Hit],
        boundaries: Sequence[int],
    ) -> list[Hit]:
        """The hits up to the last place at which an earlier text, equal so far, had a boundary."""
        size = self._block_size
        parents = [parent, *(hit.hash for hit in hits if hit.hash)]
        full = hits[: len(parents) - 1]
        unasked = list(boundaries) if self._disk else []
        for count, parent in reversed(list(enumerate(parents))):
            start = (first + count) * size
            wanted = tokens[start : start + size]
            if found := last_boundary(self._pool, owner, parent, wanted):
                block, length = found
                end = min(start + length, len(tokens) - 1)
                if end == start + size:
                    return full[: count + 1]
                return [*full[:count], Hit(block, end, None)] if end > start else full[:count]
            while unasked and unasked[-1] > start:
                length = unasked.pop() - start
                if length <= len(wanted) and self.on_disk(
                    owner, block_hash(parent, wanted[:length]), "boundary"
                ):
                    return full[: (start + length) // size - first]  # the disk has only full blocks
        return []
