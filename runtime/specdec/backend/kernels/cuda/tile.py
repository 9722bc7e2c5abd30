"""The work of one block of a linear layer: the host's side of `Tile` in kernels/cuda/linear.cuh."""

from typing import NamedTuple

from specdec.backend.kernels.cuda.call import divide_up

UNIT = 64
SLICES = 4
"""Inputs are summed in units of 64, which are dealt out to this many slices. See kernels/cuda/linear.cuh."""


class Tile(NamedTuple):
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
        units = self._slice_warps * self.depth
        weights_and_x = units * UNIT * (self.rows * bits // 8 + 2 * self.tokens)
        scales = 4 * (4 if bits == 16 else self.rows) * (units | 1)
        stage = weights_and_x + divide_up(scales, 128) * 128
        results = 4 * self.tokens * (self._slice_warps * (self.rows + 4) + 1)
        return max(self.stages * stage, results)

    @property
    def _slice_warps(self) -> int:
        return SLICES if self.split else 1
