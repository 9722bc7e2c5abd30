"""How a linear layer's work is cut into blocks. Every choice gives the same bits, so only speed decides."""

from typing import NamedTuple

from specdec.backend.kernels.cuda.call import Card, divide_up

UNIT = 64
SLICES = 4
"""Inputs are summed in units of 64, which are dealt out to this many slices. See kernels/cuda/linear.cuh."""


class Tile(NamedTuple):
    """The work of one block."""

    row_tiles: int
    """A warp takes so many times 16 rows of the weights."""
    token_tiles: int
    """And so many times 8 tokens."""
    row_warps: int
    token_warps: int
    split: bool
    """Whether each slice has warps of its own."""
    depth: int
    """The units that a warp multiplies between two barriers."""
    stages: int
    """The steps that shared memory holds."""

    @property
    def name(self) -> str:
        return f"Tile<{', '.join(str(int(field)) for field in self)}>"

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def tokens(self) -> int:
        return 8 * self.token_tiles * self.token_warps

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.token_warps * self._slice_warps

    def shared_bytes(self, bits: int) -> int:
        """The larger of the kernel's `Stage`s and its `Results`."""
        units, unit_bytes = self._slice_warps * self.depth, UNIT * bits // 8
        padding = 16 if bits == 16 else 0 if units % 2 else unit_bytes
        weights = self.rows * (units * unit_bytes + padding)
        x = self.tokens * (2 * UNIT * units + 16)
        scales = 4 * (4 if bits == 16 else self.rows) * (units | 1)
        results = 4 * self.tokens * (self._slice_warps * (self.rows + 4) + 1)
        return max(self.stages * (weights + x + scales), results)

    @property
    def _slice_warps(self) -> int:
        return SLICES if self.split else 1


class Schedule(NamedTuple):
    tile: Tile
    scales_input: bool = False
    """Whether the kernel applies a norm itself. Otherwise a kernel before it does."""
    prefetch_bytes: int = 0
    """What a block asks into the L2 cache while the kernel before it still runs."""
    lead_steps: int = 2
    """The next kernel may start so many steps before this one's last."""


def choose_schedule(tokens: int, rows: int, inputs: int, bits: int, card: Card) -> Schedule:
    """`rows` counts a gate's rows too."""
    if tokens <= 32:
        token_tiles = divide_up(tokens, 8)
        row_warps = 2 if rows >= 24 * card.multiprocessors else 1
        depth = 1 if bits == 16 or tokens > 16 else 2
        schedule = Schedule(Tile(1, token_tiles, row_warps, 1, True, depth, 4), tokens <= 16, 1 << 16)
    elif divide_up(tokens, 128) * divide_up(rows, 128) >= card.multiprocessors and tokens > 64:
        schedule = Schedule(Tile(4, 4, 2, 4, False, 1, 4))
    else:
        schedule = Schedule(Tile(2, 4, 4 if tokens > 128 else 2, 2, False, 1, 4))
    return schedule._replace(tile=_fitted(schedule.tile, bits, card))


def _fitted(tile: Tile, bits: int, card: Card) -> Tile:
    """With as many of its stages as the card's shared memory holds."""
    while tile.shared_bytes(bits) > card.shared_bytes and tile.stages > 2:
        tile = tile._replace(stages=tile.stages - 1)
    return tile
