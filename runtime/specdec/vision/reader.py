"""Reads the images of one chat, and finds their places among its token ids."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from specdec.bundle.vision import ImageProcessor
from specdec.chat.images import TooManyImages
from specdec.errors import InvalidRequest
from specdec.vision.layout import Layout, Tile, lay_out, tile_grid

if TYPE_CHECKING:
    from specdec.vision.decoding import Picture

MAX_IMAGES = 100
MAX_TOTAL_PIXELS = 400_000_000
"""Of all the images of a request, as their files state them."""
LOW_DETAIL = 512
"""The limit on the side of an image whose `detail` is "low"."""


@dataclass(frozen=True, eq=False)
class LaidOut:
    picture: "Picture"
    layout: Layout


class PlacedTile(NamedTuple):
    image: LaidOut
    tile: Tile
    key: int
    """Stands for its pixels in the prefix cache."""
    runs: tuple[range, ...]
    """The positions of its vectors in the prompt. Mistral has a run for each row, and the others one."""


class ImageReader:
    """Implements `ImageSink` of chat/images.py, for one request."""

    def __init__(self, processor: ImageProcessor, max_size: int | None) -> None:
        self.placeholder = self.markup = processor.placeholder
        if processor.kind == "qwen":
            self.markup = processor.opening + processor.placeholder + processor.closing
        self.token = processor.token
        self._processor = processor
        self._max_size = max_size
        self._images: list[LaidOut] = []
        self._num_read = 0
        self._num_pixels = 0

    def read(self, source: Any, low_detail: bool) -> str:
        from specdec.vision.decoding import Picture  # only an extra has Pillow

        self._num_read += 1
        if self._num_read > MAX_IMAGES:
            raise TooManyImages(f"The chat has over {MAX_IMAGES} images. Leave the earlier ones out.")
        picture = Picture(source)
        self._num_pixels += picture.pixels
        if self._num_pixels > MAX_TOTAL_PIXELS:
            raise TooManyImages(
                f"The chat's images have over {MAX_TOTAL_PIXELS:,} pixels in all. Scale them down."
            )
        limit = min(self._max_size or LOW_DETAIL, LOW_DETAIL) if low_detail else self._max_size
        self._images.append(LaidOut(picture, lay_out(self._processor, picture.check(), limit)))
        return self._images[-1].layout.text

    def place(
        self, order: Sequence[int], ids: Sequence[int], image_token: int | None
    ) -> tuple[PlacedTile, ...]:
        """`order` numbers the images as the prompt has them, in the order in which they were read."""
        positions = iter([position for position, id_ in enumerate(ids) if id_ == image_token])
        placed = []
        missing = 0
        for image in (self._images[index] for index in order):
            for tile in image.layout.tiles:
                count = math.prod(tile_grid(self._processor, tile))
                own = list(islice(positions, count))
                missing += count - len(own)
                digest = hashlib.sha256(image.picture.digest + repr((image.layout.sizes, tile)).encode())
                placed.append(PlacedTile(image, tile, int.from_bytes(digest.digest()), tuple(_runs(own))))
        if missing or next(positions, None) is not None:
            raise InvalidRequest(
                f"The prompt does not have the token {self.token!r} once for each vector of its "
                "images. Take that token out of the messages, the chat template and template_args."
            )
        return tuple(placed)


def _runs(positions: list[int]) -> Iterator[range]:
    for _, group in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in group]
        yield range(run[0], run[-1] + 1)
