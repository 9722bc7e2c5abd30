"""The fastest tile for each kind of linear layer, as tools/cuda_kernels found them on an H200.

A table has an entry for passes of up to each number of tokens. An entry has a tile for up to each of `ROWS`,
and one for more. With few rows, one block must keep its multiprocessor reading, and needs deep stages. With
many, small blocks hide one another's waits.
"""

from specdec.backend.kernels.cuda.tile import Tile

ROWS = (16, 32, 100)
"""Of the weights, for each multiprocessor."""
SPLIT, WHOLE = True, False

_FLOATS = {
    8: (
        Tile(1, 1, 1, 1, SPLIT, 2, 4),
        Tile(1, 1, 2, 1, SPLIT, 2, 5),
        Tile(2, 1, 1, 1, SPLIT, 1, 3),
        Tile(2, 1, 1, 1, SPLIT, 1, 3),
    ),
    16: (
        Tile(1, 2, 1, 1, SPLIT, 2, 3),
        Tile(1, 2, 2, 1, SPLIT, 2, 4),
        Tile(1, 2, 2, 1, SPLIT, 1, 3),
        Tile(1, 2, 2, 1, SPLIT, 1, 3),
    ),
    32: (
        Tile(1, 4, 1, 1, SPLIT, 1, 4),
        Tile(1, 4, 2, 1, SPLIT, 1, 7),
        Tile(1, 4, 2, 1, SPLIT, 1, 3),
        Tile(1, 4, 2, 1, SPLIT, 1, 3),
    ),
    64: (
        Tile(1, 4, 2, 1, SPLIT, 1, 3),
        Tile(2, 4, 2, 1, SPLIT, 1, 4),
        Tile(1, 4, 2, 1, SPLIT, 1, 3),
        Tile(1, 4, 4, 2, WHOLE, 2, 3),
    ),
    128: (
        Tile(2, 4, 2, 1, SPLIT, 1, 4),
        Tile(2, 8, 2, 1, SPLIT, 1, 3),
        Tile(1, 4, 4, 1, WHOLE, 2, 3),
        Tile(2, 4, 2, 2, WHOLE, 1, 6),
    ),
    256: (
        Tile(2, 8, 2, 1, SPLIT, 1, 3),
        Tile(2, 4, 4, 2, WHOLE, 2, 4),
        Tile(2, 4, 2, 2, WHOLE, 1, 4),
        Tile(2, 4, 2, 2, WHOLE, 1, 4),
    ),
}
_BYTES = {
    8: (
        Tile(1, 1, 1, 1, SPLIT, 2, 6),
        Tile(1, 1, 1, 1, SPLIT, 2, 6),
        Tile(1, 1, 2, 1, SPLIT, 2, 4),
        Tile(2, 1, 2, 1, SPLIT, 1, 3),
    ),
    16: (
        Tile(1, 2, 1, 1, SPLIT, 2, 4),
        Tile(1, 2, 2, 1, SPLIT, 2, 6),
        Tile(1, 2, 2, 1, SPLIT, 2, 3),
        Tile(2, 2, 2, 1, SPLIT, 1, 4),
    ),
    32: (
        Tile(1, 4, 1, 1, SPLIT, 1, 5),
        Tile(1, 4, 2, 1, SPLIT, 2, 4),
        Tile(1, 4, 2, 1, SPLIT, 1, 4),
        Tile(2, 4, 2, 1, SPLIT, 1, 3),
    ),
    64: (
        Tile(1, 4, 2, 1, SPLIT, 1, 4),
        Tile(2, 4, 2, 1, SPLIT, 2, 3),
        Tile(2, 4, 2, 1, SPLIT, 1, 3),
        Tile(2, 8, 2, 1, SPLIT, 1, 4),
    ),
    256: (
        Tile(1, 8, 2, 1, SPLIT, 1, 5),
        Tile(2, 8, 2, 1, SPLIT, 1, 4),
        Tile(2, 8, 2, 1, SPLIT, 1, 4),
        Tile(2, 8, 4, 1, WHOLE, 2, 3),
    ),
}
_NIBBLES = _BYTES | {
    8: (
        Tile(1, 1, 1, 1, SPLIT, 4, 4),
        Tile(1, 1, 1, 1, SPLIT, 4, 4),
        Tile(1, 1, 2, 1, SPLIT, 2, 4),
        Tile(2, 1, 1, 1, SPLIT, 2, 4),
    ),
    16: (
        Tile(1, 2, 1, 1, SPLIT, 2, 4),
        Tile(1, 2, 2, 1, SPLIT, 4, 4),
        Tile(2, 2, 2, 1, SPLIT, 2, 3),
        Tile(2, 2, 2, 1, SPLIT, 1, 3),
    ),
}
TABLES = {16: _FLOATS, 8: _BYTES, 4: _NIBBLES}
"""By the bits of a weight."""
