"""The schedules that a sweep tries."""

import itertools
from collections.abc import Iterator

from specdec.backend.kernels.cuda import attention
from specdec.backend.kernels.cuda.call import Card
from specdec.backend.kernels.cuda.tile import Tile
from specdec.backend.kernels.cuda.tiles import Schedule

# Each is (row tiles, token tiles, row warps, token warps), by the tokens that it takes.
_SPLIT = {
    8: [(1, 1, 1, 1), (1, 1, 2, 1), (2, 1, 1, 1), (2, 1, 2, 1), (1, 1, 4, 1), (4, 1, 2, 1)],
    16: [(1, 2, 1, 1), (1, 2, 2, 1), (2, 2, 1, 1), (2, 2, 2, 1), (1, 2, 4, 1), (4, 2, 2, 1)],
    32: [(1, 4, 1, 1), (1, 4, 2, 1), (2, 2, 1, 2), (2, 4, 2, 1), (4, 4, 2, 1)],
    64: [(2, 4, 1, 2), (1, 8, 2, 1), (2, 8, 2, 1), (4, 4, 1, 2)],
}
_UNSPLIT = {
    32: [(1, 4, 4, 1), (1, 4, 8, 1), (2, 4, 4, 1)],
    64: [(1, 8, 4, 1), (1, 8, 8, 1), (2, 8, 4, 1), (2, 4, 2, 2), (2, 4, 4, 2), (1, 4, 4, 2), (2, 8, 8, 1)],
    128: [(4, 4, 2, 4), (2, 8, 4, 2), (2, 8, 2, 2), (2, 4, 2, 4), (1, 8, 4, 2), (2, 4, 4, 4)],
}
_MOST_STAGES = 8
_WIDEST_SCALING = 32  # tokens, for a kernel that applies the norm itself


def linear_schedules(tokens: int, bits: int, has_norm: bool, card: Card) -> Iterator[Schedule]:
    widest = max(8, 1 << (tokens - 1).bit_length())
    narrowest = max(widest // 4, min(widest, 16))
    for split, shapes in ((True, _SPLIT), (False, _UNSPLIT)):
        widths = [width for width in shapes if narrowest <= width <= widest]
        depths = (1, 2, 4) if bits == 4 and tokens <= 16 else (1, 2)
        for shape, depth in itertools.product([s for width in widths for s in shapes[width]], depths):
            for tile in _with_stages(Tile(*shape, split, depth, 2), bits, card):
                yield Schedule(tile)
                if has_norm and split and tokens <= _WIDEST_SCALING:
                    yield Schedule(tile, scales_input=True)


def attention_schedules(tokens: int, head_size: int, card: Card) -> Iterator[attention.Schedule]:
    splits = (True, False) if tokens <= attention.WIDEST_SPLIT else (False,)
    most_warps = min(tokens, 256 // head_size)  # More would spill registers.
    for choice in itertools.product((1, 2, 4), (2, 3, 4), splits, (1, 2)):
        schedule = attention.Schedule(*choice)
        if schedule.query_warps <= most_warps and schedule.shared_bytes(head_size) <= card.shared_bytes:
            yield schedule


def _with_stages(tile: Tile, bits: int, card: Card) -> Iterator[Tile]:
    """With as many stages as leave room for one, two and three blocks on a multiprocessor."""
    deeper = [tile._replace(stages=stages) for stages in range(3, _MOST_STAGES + 1)]
    chosen = set()
    for blocks in (1, 2, 3):
        fitting = [each for each in deeper if blocks * (each.shared_bytes(bits) + 1024) <= card.shared_bytes]
        chosen.update(fitting[-1:])
    yield from sorted(chosen)
