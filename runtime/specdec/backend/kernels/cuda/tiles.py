"""How a linear layer's work is cut into blocks. Every choice gives the same bits, so only speed decides."""

from bisect import bisect_left
from typing import NamedTuple

from specdec.backend.kernels.cuda.call import Card
from specdec.backend.kernels.cuda.tile import Tile
from specdec.backend.kernels.cuda.tile_tables import ROWS, TABLES


class Schedule(NamedTuple):
    tile: Tile
    scales_input: bool = False
    """Whether the kernel applies a norm itself. Otherwise a kernel before it does."""


def choose_schedule(tokens: int, rows: int, bits: int, has_norm: bool, card: Card) -> Schedule:
    """`rows` counts a gate's rows too."""
    table = TABLES[bits]
    line = table[min((width for width in table if width >= tokens), default=max(table))]
    column = bisect_left(ROWS, rows / card.multiprocessors)
    # Every block repeats the norm. That pays only for a few tokens, and in blocks that are not the smallest.
    scales_input = has_norm and tokens <= (16 if bits == 16 and column < len(ROWS) else 8)
    return Schedule(_fitted(line[max(column, 2) if scales_input else column], bits, card), scales_input)


def _fitted(tile: Tile, bits: int, card: Card) -> Tile:
    """With as much of its depth, its stages and then its tokens as the card's shared memory holds."""
    while tile.shared_bytes(bits) > card.shared_bytes and (tile.depth, tile.stages) != (1, 2):
        is_deep = tile.depth > 1 and tile.stages <= 4
        tile = tile._replace(depth=tile.depth // 2) if is_deep else tile._replace(stages=tile.stages - 1)
    while tile.shared_bytes(bits) > card.shared_bytes and tile.token_tiles > 1:
        tile = tile._replace(token_tiles=tile.token_tiles // 2)
    return tile
