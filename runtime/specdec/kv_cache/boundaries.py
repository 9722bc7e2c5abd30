"""Reuse for anonymous callers, who share one cache although they may be strangers.

If a prefix were reused token by token, its length would tell whether each token of a guess equals that of
another's text. So an anonymous text is reused only up to one of its *boundaries*: the end of a message, of
the prompt or of the answer. A guess then has to be right about a whole message before it shows anything.

A boundary is recorded on the block in which it lies, and is evicted with it. One that outlived its own text
would let a caller plant boundaries, wait, and then match them against what others have cached.
"""

from specdec.kv_cache.block_pool import Block, BlockPool, Owner
from specdec.kv_cache.block_table import BlockTable


def record_boundaries(table: BlockTable, length: int, block_size: int) -> None:
    """Note on the table's published blocks where its boundaries lie, within its first `length` tokens."""
    for boundary in table.boundaries:
        if boundary > length:
            break
        index, last = divmod(boundary - 1, block_size)
        block = table.blocks[index]
        if block.owner == table.owner and last < len(block.tokens):
            block.boundaries.add(last + 1)


def last_boundary(
    pool: BlockPool, owner: Owner, parent: bytes, tokens: list[int]
) -> tuple[Block, int] | None:
    """Of the blocks that follow `parent`, the one that has the most of `tokens` before a boundary.

    Returns the block and that number of tokens.
    """
    found = [
        (block, count)
        for block in pool.children(owner, parent)
        for count in block.boundaries
        if block.tokens[:count] == tokens[:count]
    ]
    return max(found, key=lambda pair: (pair[1], bool(pair[0].snapshots)), default=None)
