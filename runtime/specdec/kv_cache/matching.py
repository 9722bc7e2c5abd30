"""Finds the cached blocks of a text by their hashes, in memory or on disk."""

from collections.abc import Iterator
from typing import NamedTuple

from specdec.kv_cache.block_pool import (
    PUBLIC,
    ROOT,
    Block,
    BlockPool,
    Owner,
    Seal,
    block_hash,
    common_prefix,
    sealed,
)
from specdec.kv_cache.boundaries import Boundaries
from specdec.kv_cache.disk import DiskCache


class Hit(NamedTuple):
    """A cached block that holds the next tokens of a text."""

    block: Block | None
    """None if it is only on disk."""
    end: int
    """The length of the text that is known with it."""
    hash: bytes | None
    """None if only the first tokens of the block match."""
    seal: Seal | None = None


class DiskTier(NamedTuple):
    cache: DiskCache
    model_key: str
    """Stands for all that a block's bytes depend on beside the text: weights, type, layout and rounding."""

    def name(self, owner: Owner, hash: bytes, seal: Seal | None, kind: str) -> str:
        return DiskCache.name(self.model_key, owner, sealed(hash, seal), kind)


class PrefixMatcher:
    def __init__(self, pool: BlockPool, block_size: int, disk: DiskTier | None) -> None:
        self._pool = pool
        self._block_size = block_size
        self._disk = disk

    def match(
        self,
        owner: Owner,
        tokens: list[int],
        boundaries: Boundaries | None,
        first: int = 0,
        parent: bytes = ROOT,
        most_loaded: int | None = None,
    ) -> list[Hit]:
        """The cached blocks of a text, from index `first` on. Its last token is left out, to be scored.

        The match ends early once `most_loaded` of its blocks are only on disk. An anonymous owner's text has
        `boundaries`.
        """
        size = self._block_size
        hits: list[Hit] = []
        on_disk = 0
        for start in range(first * size, len(tokens) - 1, size):
            wanted = tokens[start : min(start + size, len(tokens) - 1)]
            hit = self._full(owner, parent, wanted, start + size, boundaries) if len(wanted) == size else None
            if not (hit and hit.hash):
                return hits + self._partial(owner, parent, wanted, start, boundaries)
            hits.append(hit)
            parent = hit.hash
            on_disk += hit.block is None
            if on_disk == most_loaded:
                break
        return hits

    def on_disk(self, owner: Owner, hit: Hit, kind: str) -> bool:
        disk = self._disk
        return bool(disk and hit.hash and disk.cache.has(disk.name(owner, hit.hash, hit.seal, kind)))

    def _full(
        self, owner: Owner, parent: bytes, wanted: list[int], end: int, boundaries: Boundaries | None
    ) -> Hit | None:
        hash = block_hash(parent, wanted)
        if block := self._pool.find(owner, hash):
            return Hit(block, end, hash)
        if boundaries:
            for block in self._pool.children(owner, parent):
                if block.seal and block.tokens == wanted and boundaries.opens(block.seal):
                    return Hit(block, end, hash, block.seal)
        if not self._disk:
            return None
        files = (
            Hit(None, end, hash, seal) for seal in (boundaries.likely_seals(end) if boundaries else [None])
        )
        return next((hit for hit in files if self.on_disk(owner, hit, "block")), None)

    def _partial(
        self, owner: Owner, parent: bytes, wanted: list[int], start: int, boundaries: Boundaries | None
    ) -> list[Hit]:
        """The block whose first tokens match best, if there is one."""
        blocks = [block for block in self._pool.neighbours(PUBLIC, parent, wanted) if block.serves(owner)]
        blocks += [] if boundaries else self._pool.neighbours(owner, parent, wanted)
        hits = [Hit(block, start + common_prefix(block.tokens, wanted), None) for block in blocks]
        if boundaries:
            limit = start + min(len(wanted), self._block_size - 1)
            hits += (
                Hit(block, min(end, limit), None)
                for block, end in self._whole_messages(owner, parent, start, boundaries)
            )
        best = max(hits, key=_worth, default=None)
        return [best] if best and best.end > start else []

    def _whole_messages(
        self, owner: Owner, parent: bytes, start: int, boundaries: Boundaries
    ) -> Iterator[tuple[Block, int]]:
        """The blocks after `parent` that equal the text up to a boundary of theirs, with that length."""
        for block in self._pool.children(owner, parent):
            for count in block.boundaries:
                end = start + count
                if boundaries.takes(end) and block.tokens[:count] == boundaries.tokens[start:end]:
                    yield block, end


def _worth(hit: Hit) -> tuple[int, bool, int]:
    """Lastly the id decides, since the order of the blocks would show how a stranger's text goes on."""
    assert hit.block
    return hit.end, any(served.start <= hit.end for served in hit.block.snapshots.values()), hit.block.id
