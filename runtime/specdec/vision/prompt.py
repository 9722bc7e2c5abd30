"""A request's images while it runs: their keys in the prefix cache, and their encoding.

A tile is encoded only once the cache has turned out to lack its tokens. That happens on the encoder's own
thread, so other requests go on decoding meanwhile.
"""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from specdec.bundle.vision import VisionEntry
from specdec.model import KEY_SHIFT, Floats, Ids, ImageEncoder
from specdec.vision.layout import tile_grid
from specdec.vision.patches import resized, tile_pixels, to_patches
from specdec.vision.reader import LaidOut, PlacedTile

if TYPE_CHECKING:
    from PIL.Image import Image


class PromptImages:
    """For one model: the target and a draft have an encoder each. It belongs to the engine's thread."""

    def __init__(self, vision: VisionEntry, encoder: ImageEncoder, tiles: Sequence[PlacedTile]) -> None:
        self.tiles = tiles
        self.whole_images = vision.whole_images
        self.vectors: list[tuple[range, Floats]] = []
        """For each run of positions that has been encoded."""
        self.seconds = 0.0
        """What the encoder has spent on them."""
        self._processor = vision.processor
        self._encoder = encoder
        self._unencoded = list(tiles)
        self._job: tuple[PlacedTile, Future[Floats]] | None = None
        self._resized: tuple[LaidOut, Image] | None = None

    def keyed(self, tokens: Sequence[int]) -> list[int]:
        """The prompt as the cache knows it: an image's tokens carry its key, so no other image matches."""
        keyed = list(tokens)
        for tile in self.tiles:
            for run in tile.runs:
                keyed[run.start : run.stop] = [tile.key << KEY_SHIFT | self._processor.embedded_token] * len(
                    run
                )
        return keyed

    @cached_property
    def extents(self) -> list[range]:
        """For each image, the positions from its first vector to its last."""
        images = (list(tiles) for _, tiles in groupby(self.tiles, lambda tile: tile.image))
        return [range(tiles[0].runs[0].start, tiles[-1].runs[-1].stop) for tiles in images]

    def left_out(self, tokens: Sequence[int]) -> list[int]:
        """The text for a model that does not see the images."""
        text = list(tokens)
        for extent in reversed(self.extents):
            del text[extent.start : extent.stop]
        return text

    @cached_property
    def rotary_positions(self) -> Ids:
        """For M-RoPE: the time, row and column of each token, up to the first after the last image.

        An image counts as many positions as its longer side has tokens.
        """
        pieces = []
        end = following = 0
        for placed in self.tiles:
            text = following + np.arange(placed.runs[0].start - end)
            grid = tile_grid(self._processor, placed.tile)
            following += len(text)
            pieces += [np.tile(text, (3, 1)), following + np.indices((1, *grid)).reshape(3, -1)]
            following += max(grid)
            end = placed.runs[-1].stop
        return np.hstack([*pieces, np.full((3, 1), following)]).T

    def chunk_end(self, start: int, end: int) -> int:
        """Where a pass that starts at `start` may end, if `end` would cut an image that must stay whole."""
        for extent in self.extents if self.whole_images else ():
            if extent.start < end < extent.stop:
                return extent.start if start < extent.start else extent.stop
        return end

    def seconds_to_encode(self, start: int) -> float:
        """An estimate for the tiles that a model needs if its cache ends at `start`."""
        grids = (tile_grid(self._processor, placed.tile) for placed in self._needed(start))
        return sum(self._encoder.seconds_per_vector * math.prod(grid) for grid in grids)

    def is_ready(self, start: int) -> bool:
        """Whether all vectors from `start` on are there. If not, ask again. Raises if the encoder failed.

        A request has one tile at a time in the encoder's queue, so requests with images take turns.
        """
        if self._job:
            placed, job = self._job
            if not job.done():
                return False
            self._job = None
            self._file(placed, job.result())
        if needed := self._needed(start):
            self._job = needed[0], self._encoder.submit(partial(self._encode, needed[0]))
            return False
        self._resized = None
        return True

    def close(self) -> None:
        if self._job:
            self._encoder.cancel(self._job[1])
        self.vectors = []

    def _needed(self, start: int) -> list[PlacedTile]:
        return [placed for placed in self._unencoded if placed.runs[-1].stop > start]

    def _encode(self, placed: PlacedTile) -> Floats:
        """This alone runs on the encoder's thread."""
        began, image = time.perf_counter(), placed.image
        if self._resized is None or self._resized[0] is not image:
            self._resized = image, resized(self._processor, image.picture.decode(), image.layout)
        pixels = tile_pixels(self._processor, self._resized[1], placed.tile)
        vectors = self._encoder.encode(to_patches(self._processor, pixels))
        self.seconds += time.perf_counter() - began
        return vectors

    def _file(self, placed: PlacedTile, vectors: Floats) -> None:
        self._unencoded.remove(placed)
        cuts = np.cumsum([len(run) for run in placed.runs])[:-1]
        self.vectors += zip(placed.runs, np.split(vectors, cuts), strict=True)
