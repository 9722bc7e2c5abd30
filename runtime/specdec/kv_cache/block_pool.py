"""The blocks of one model's cache: who uses each, what it holds, and which free one is reused next."""

import bisect
import enum
import hashlib
import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Final, NamedTuple

from specdec.model import SCRATCH_BLOCK


class _Everyone(enum.Enum):
    PUBLIC = enum.auto()


class Anonymous(NamedTuple):
    """The callers of one `cache_key` who cannot be told apart. boundaries.py says what they share."""

    cache_key: str | None


class Seal(NamedTuple):
    """Stands for the first tokens of an anonymous text, up to a boundary."""

    length: int
    digest: bytes


PUBLIC: Final = _Everyone.PUBLIC
"""The owner of a prefix that the operator has given to all callers. No `cache_key` can equal it."""
Owner = str | None | Anonymous | _Everyone
"""Whose text a block holds: a request's `cache_key`. A block is found only by its owner."""
ROOT = b""
"""The hash that comes before a text's first block."""

_TOKENS = attrgetter("tokens")


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A full block's hash. It covers the hash before it, and so stands for the whole text up to here."""
    written = b"%x," * len(tokens) % tuple(tokens)  # an image's tokens fit no machine word
    return hashlib.sha256(parent + written).digest()


def sealed(hash: bytes, seal: Seal | None) -> bytes:
    """What a full block is found by."""
    return hash + seal.digest if seal else hash


@dataclass(slots=True, eq=False)
class Block:
    id: int
    users: int = 0
    """The block tables and pins that hold it."""
    pins: list[Owner] = field(default_factory=list)
    """The owner of each pin that holds it."""
    tokens: list[int] = field(default_factory=list)
    """The tokens by which it can be found. Empty until it is published."""
    owner: Owner = None
    parent: bytes = ROOT
    hash: bytes | None = None
    """Only a full block has one."""
    seal: Seal | None = None
    """Only an anonymous owner's full block has one."""
    snapshots: dict[int, range] = field(default_factory=dict)
    """For a hybrid: the place of each state that hangs on it, and the lengths that this can resume at."""
    boundaries: set[int] = field(default_factory=set)
    """For an anonymous owner: the numbers of its tokens after which a message, prompt or answer ended."""

    def serves(self, owner: Owner) -> bool:
        """A public block that only callers' own pins still hold serves those callers alone."""
        return not self.pins or owner is PUBLIC or PUBLIC in self.pins or owner in self.pins


class BlockPool:
    """A published block stays findable after its last user has left, until its memory is needed."""

    def __init__(
        self, num_blocks: int, on_discard: Callable[[int], None], retained_blocks: int | None = None
    ) -> None:
        """Past `retained_blocks`, an idle block is evicted before one is taken that was never used."""
        self.num_blocks = num_blocks
        self._on_discard = on_discard
        self._retained_blocks = num_blocks if retained_blocks is None else min(retained_blocks, num_blocks)
        self._last_id = SCRATCH_BLOCK
        self._empty: list[int] = []  # a heap, so that a text's blocks tend to be in a row
        self._idle: dict[Block, None] = {}  # published and unused, the least recently used first
        self._by_hash: dict[tuple[Owner, bytes], Block] = {}
        self._by_parent: dict[tuple[Owner, bytes], list[Block]] = {}  # each list is sorted by tokens

    @property
    def num_free(self) -> int:
        """How many blocks `allocate` could give."""
        return self.num_blocks - self._last_id + len(self._empty) + len(self._idle)

    @property
    def num_idle(self) -> int:
        """How many of the free ones hold a prefix."""
        return len(self._idle)

    def allocate(self) -> Block:
        if not self.num_free:
            raise MemoryError("every block of the KV cache is in use")
        if not self._empty and self._idle and self._last_id >= self._retained_blocks:
            self.forget(next(iter(self._idle)))
        if self._empty:
            return Block(heapq.heappop(self._empty), users=1)
        self._last_id += 1
        return Block(self._last_id, users=1)

    def acquire(self, block: Block) -> None:
        block.users += 1
        self._idle.pop(block, None)

    def release(self, block: Block) -> None:
        block.users -= 1
        if block.users:
            return
        if block.tokens:
            self._idle[block] = None
        else:
            self._discard(block)

    def publish(
        self,
        block: Block,
        owner: Owner,
        parent: bytes,
        tokens: list[int],
        hash: bytes | None,
        seal: Seal | None = None,
    ) -> None:
        """Make a block findable by its tokens. A partly filled one may be published again with more."""
        self._unlist(block)
        block.owner = owner
        block.parent = parent
        block.tokens = tokens
        block.hash = hash
        block.seal = seal
        bisect.insort(self._by_parent.setdefault((owner, parent), []), block, key=_TOKENS)
        if hash is not None:
            self._by_hash[owner, sealed(hash, seal)] = block

    def forget(self, block: Block) -> None:
        """Nobody can find the block from now on. Its users keep it."""
        self._unlist(block)
        block.boundaries.clear()
        if block in self._idle:
            del self._idle[block]
            self._discard(block)

    def find(self, owner: Owner, hash: bytes, seal: Seal | None = None) -> Block | None:
        public = self._by_hash.get((PUBLIC, hash))
        return public if public and public.serves(owner) else self._by_hash.get((owner, sealed(hash, seal)))

    def children(self, owner: Owner, parent: bytes) -> list[Block]:
        """The owner's blocks that follow `parent`, in the order of their tokens."""
        return self._by_parent.get((owner, parent), [])

    def neighbours(self, owner: Owner, parent: bytes, tokens: list[int]) -> list[Block]:
        """Of the owner's blocks that follow `parent`, those that could share the most with `tokens`."""
        siblings = self.children(owner, parent)
        index = bisect.bisect_left(siblings, tokens, key=_TOKENS)
        return siblings[max(0, index - 1) : index + 2]

    def _unlist(self, block: Block) -> None:
        if not block.tokens:
            return
        key = block.owner, block.parent
        siblings = self._by_parent[key]
        del siblings[siblings.index(block, bisect.bisect_left(siblings, block.tokens, key=_TOKENS))]
        if not siblings:
            del self._by_parent[key]
        if block.hash is not None:
            del self._by_hash[block.owner, sealed(block.hash, block.seal)]
        block.tokens = []
        block.hash = None

    def _discard(self, block: Block) -> None:
        block.snapshots.clear()
        heapq.heappush(self._empty, block.id)
        self._on_discard(block.id)


def common_prefix(first: list[int], second: list[int], start: int = 0) -> int:
    """The length of the prefix that both have, given that they agree before `start`."""
    end = min(len(first), len(second))
    while start + 64 <= end and first[start : start + 64] == second[start : start + 64]:
        start += 64
    while start < end and first[start] == second[start]:
        start += 1
    return start
