"""From an image and its layout to the vision encoder's inputs."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from specdec.bundle.vision import ImageProcessor
from specdec.model import Patches
from specdec.vision.layout import Layout, Tile

if TYPE_CHECKING:
    from PIL.Image import Image


def resized(processor: ImageProcessor, image: "Image", layout: Layout) -> "Image":
    for height, width in layout.sizes:
        image = image.resize((width, height), processor.resample)
    return image


def tile_pixels(processor: ImageProcessor, image: "Image", tile: Tile) -> NDArray[np.float32]:
    """[height, width, 3], normalised. `image` has been `resized`."""
    if tile.is_overview:
        region = image.resize((tile.width, tile.height), processor.resample)
    else:
        region = image.crop((tile.left, tile.top, tile.left + tile.width, tile.top + tile.height))
    mean, std = np.array([processor.mean, processor.std], np.float32)
    return np.asarray((np.asarray(region, np.float32) / np.float32(255) - mean) / std)


def to_patches(processor: ImageProcessor, pixels: NDArray[np.float32]) -> Patches:
    """The patches of one token follow each other, so that the encoder merges them with a reshape."""
    size, merge = processor.patch_size, processor.merge_size
    rows, columns = len(pixels) // size, pixels.shape[1] // size

    def by_token(grid: NDArray[Any]) -> NDArray[Any]:
        squares = grid.reshape(rows // merge, merge, columns // merge, merge, -1).swapaxes(1, 2)
        return squares.reshape(rows * columns, -1)

    patches = pixels.reshape(rows, size, columns, size * 3).swapaxes(1, 2)
    coordinates = np.indices((rows, columns), np.int32).transpose(1, 2, 0)
    return Patches(by_token(patches), np.ascontiguousarray(by_token(coordinates)))
