"""How each family sizes an image, cuts it into tiles and writes it as tokens.

The arithmetic rounds where transformers' does, since a pixel more or less can change the number of tokens.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from specdec.bundle.vision import ImageProcessor, ProcessorKind
from specdec.errors import InvalidRequest

Size = tuple[int, int]
"""Height and width, in pixels."""

_LARGEST_TILED = 4096
_GEMMA_BUDGETS = (70, 140, 280, 560, 1120)
_QWEN_RATIO = 200


class Tile(NamedTuple):
    """What the encoder reads in one run: a region of the resized image."""

    top: int
    left: int
    height: int
    width: int
    is_overview: bool = False
    """It is the whole image, scaled to this size."""


class Layout(NamedTuple):
    sizes: tuple[Size, ...]
    """The image is resized to each of these in turn."""
    tiles: tuple[Tile, ...]
    text: str
    """Takes the placeholder's place in the prompt. It has the image token once for each vector."""


def lay_out(processor: ImageProcessor, size: Size, limit: int | None) -> Layout:
    """With a `limit`, the encoder gets about that many pixels along a side at most."""
    return _LAYOUTS[processor.kind](processor, *size, limit or 1 << 28)


def tile_grid(processor: ImageProcessor, tile: Tile) -> Size:
    """The rows and columns of its tokens."""
    return tile.height // processor.token_size, tile.width // processor.token_size


def _uncut(processor: ImageProcessor, size: Size, before: str = "", after: str = "") -> Layout:
    tile = Tile(0, 0, *size)
    return Layout((size,), (tile,), before + processor.token * math.prod(tile_grid(processor, tile)) + after)


def _idefics3(processor: ImageProcessor, height: int, width: int, limit: int) -> Layout:
    """SmolVLM reads square tiles in rows, and then an overview."""
    side, around = processor.size, processor.opening
    longest = min(processor.tiled_size or side, max(limit, side), _LARGEST_TILED)
    scaled = _with_longer_side(height, width, longest, multiple=2)
    rounded = _with_longer_side(*scaled, _round_up(longest, side), multiple=side)
    vectors = processor.token * (side // processor.token_size) ** 2
    overview = f"{around}<global-img>{vectors}{around}"
    if rounded == (side, side):
        return Layout((scaled, rounded), (Tile(0, 0, side, side),), overview)
    rows, columns = (range(length // side) for length in rounded)
    tiles = [Tile(row * side, column * side, side, side) for row in rows for column in columns]
    lines = ("".join(f"{around}<row_{row + 1}_col_{col + 1}>{vectors}" for col in columns) for row in rows)
    return Layout(
        (scaled, rounded), (*tiles, Tile(0, 0, side, side, True)), "\n".join([*lines, "", overview])
    )


def _with_longer_side(height: int, width: int, longer: int, multiple: int) -> Size:
    ratio = width / height
    shorter = int(longer / ratio) if width >= height else int(longer * ratio)
    shorter = _round_up(shorter, multiple) or (1 if multiple == 2 else multiple)
    return (shorter, longer) if width >= height else (longer, shorter)


def _gemma3(processor: ImageProcessor, height: int, width: int, limit: int) -> Layout:
    """One square, whatever the image's shape."""
    square = processor.size, processor.size
    return _uncut(processor, square, f"\n\n{processor.opening}", f"{processor.closing}\n\n")


def _gemma4(processor: ImageProcessor, height: int, width: int, limit: int) -> Layout:
    """The image is scaled, up or down, to fill a budget of tokens."""
    step = processor.token_size
    fitting = [budget for budget in _GEMMA_BUDGETS if budget * step**2 <= limit**2]
    budget = min(processor.size, max(fitting, default=_GEMMA_BUDGETS[0]))
    factor = math.sqrt(budget * step**2 / (height * width))
    rows, columns = (math.floor(factor * length / step) for length in (height, width))
    if not rows:
        rows, columns = 1, min(max(width // height, 1), budget)
    elif not columns:
        rows, columns = min(max(height // width, 1), budget), 1
    return _uncut(processor, (rows * step, columns * step), processor.opening, processor.closing)


def _pixtral(processor: ImageProcessor, height: int, width: int, limit: int) -> Layout:
    """Mistral's tokens come in rows, with a token at the end of each."""
    step, longest = processor.token_size, min(processor.size, limit)
    ratio = max(height / longest, width / longest, 1)
    rows, columns = (max(1, math.ceil(math.floor(length / ratio) / step)) for length in (height, width))
    text = processor.row_end.join([processor.token * columns] * rows) + processor.closing
    return _uncut(processor, (rows * step, columns * step))._replace(text=text)


def _qwen(processor: ImageProcessor, height: int, width: int, limit: int) -> Layout:
    """The image keeps its own size, between a least and a most number of pixels."""
    if max(height, width) > _QWEN_RATIO * min(height, width):
        raise InvalidRequest(
            f"The image has {width} x {height} pixels, and this model takes none whose sides differ more "
            f"than {_QWEN_RATIO} times. Cut it into parts."
        )
    step, most = processor.token_size, min(processor.size, limit**2)
    least = min(processor.min_pixels, most)
    rows, columns = round(height / step), round(width / step)
    if rows * columns * step**2 > most:
        shrink = math.sqrt(height * width / most)
        rows, columns = (math.floor(length / shrink / step) for length in (height, width))
    elif rows * columns * step**2 < least:
        grow = math.sqrt(least / (height * width))
        rows, columns = (math.ceil(length * grow / step) for length in (height, width))
    return _uncut(processor, (max(rows, 1) * step, max(columns, 1) * step))


def _round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


_LAYOUTS: dict[ProcessorKind, Callable[[ImageProcessor, int, int, int], Layout]] = {
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "pixtral": _pixtral,
    "qwen": _qwen,
}
