"""One sequence's part of one model's cache."""

from array import array

from specdec.kv_cache.block_pool import ROOT, Block, BlockPool, Owner
from specdec.kv_cache.boundaries import Boundaries
from specdec.model import Images


class BlockTable:
    """Position p of the sequence lies in `blocks[p // block_size]`."""

    def __init__(
        self, pool: BlockPool, slot: int, owner: Owner, boundaries: Boundaries | None = None
    ) -> None:
        self.slot = slot
        self.owner = owner
        self.boundaries = boundaries
        """Only an anonymous owner's text has them."""
        self.tokens: list[int] = []
        """What the blocks hold, draft tokens included. This is the only record of the cached length."""
        self.images: Images | None = None
        """Those of its text, if the model sees them."""
        self.blocks: list[Block] = []
        self.ids = array("i")
        """The blocks' ids, as a pass reads them."""
        self.hashes = [ROOT]
        """The hash that comes before each block, as far as the blocks are full and published."""
        self.num_reused = 0
        """How many of the first blocks came from the prefix cache."""
        self.is_loading = False
        """The disk may hold more of its text, which the next `reuse` will load."""
        self.has_nan = False
        """A pass gave NaN, so nothing that this sequence has computed may be used again."""
        self.resumable = range(1)
        """For a hybrid: the lengths from which the state in this slot can go on."""
        self.snapshots_due: list[int] = []
        """For a hybrid: the lengths, in rising order, at which its state is to be kept."""
        self._pool = pool

    def put(self, index: int, block: Block) -> None:
        """List a block that has been acquired or allocated, at the end or in place of another."""
        replaced = self.blocks[index : index + 1]
        self.blocks[index : index + 1] = [block]
        self.ids[index : index + 1] = array("i", [block.id])
        for old in replaced:
            self._pool.release(old)

    def cut(self, num_blocks: int) -> None:
        """Give up the later blocks, the last first: a text's end is then evicted before its start."""
        while len(self.blocks) > num_blocks:
            self.ids.pop()
            self._pool.release(self.blocks.pop())
        del self.hashes[num_blocks + 1 :]
        self.num_reused = min(self.num_reused, num_blocks)
