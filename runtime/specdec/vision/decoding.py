"""Reads an image as a person sees it: upright, on white, in RGB. The limits are checked before decoding."""

import base64
import contextlib
import hashlib
import io
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from specdec.errors import InvalidRequest

MAX_BYTES = 24 << 20
"""Of one image's file."""
MAX_PIXELS = 80_000_000
"""Of one image."""
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")

_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


class Picture:
    """An image whose header has been read. It keeps the file's bytes, which are far fewer than its pixels."""

    def __init__(self, source: Any) -> None:
        """`source` is a file's bytes, a data URL, a path that is no string, or an image of Pillow's."""
        self._decoded: Image.Image | None = None
        if isinstance(source, Image.Image):
            _check_pixels(source)
            with _reading():
                self._decoded = _as_seen(source)
            self.pixels = source.width * source.height
            self._data = self._decoded.tobytes()
        else:
            self._data = _file_bytes(source)
            with _reading(), self._open() as image:
                _check_pixels(image)
                self.pixels = image.width * image.height
        self.digest = hashlib.sha256(self._data).digest()
        if self._decoded:
            self.digest += repr(self._decoded.size).encode()
            self._data = b""

    def check(self) -> tuple[int, int]:
        """Refuse a damaged file. Returns the height and the width of the upright image."""
        if self._decoded:
            return self._decoded.height, self._decoded.width
        with _reading(), self._open() as image:
            size = image.height, image.width
            is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
            image.draft(None, (1, 1))  # a JPEG is then read whole, but at an eighth of its size
            image.load()
        return size[::-1] if is_sideways else size

    def decode(self) -> Image.Image:
        if self._decoded:
            return self._decoded
        with _reading(), self._open() as image:
            return _as_seen(image)

    def _open(self) -> Image.Image:
        return Image.open(io.BytesIO(self._data), formats=FORMATS)


def _file_bytes(source: Any) -> bytes:
    if isinstance(source, os.PathLike):
        try:
            with open(source, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"The image cannot be read: {error}. Check its path.") from error
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif isinstance(source, str) and source[:5].lower() == "data:":
        data = _from_data_url(source)
    elif isinstance(source, str):  # it may come from a stranger, who must not reach our network or our files
        raise InvalidRequest(
            "The image is given by an address or a name, and specdec fetches and opens neither. Send "
            "the image itself, as a data URL (data:image/png;base64,...). In Python, give a file as a Path."
        )
    else:
        raise InvalidRequest(
            f"The image has the type {type(source).__name__}. Give bytes, a data URL, a Path or a PIL image."
        )
    if len(data) > MAX_BYTES:
        raise InvalidRequest(f"The image's file is over {MAX_BYTES >> 20} MiB. Save it smaller, or as JPEG.")
    return data


def _from_data_url(url: str) -> bytes:
    header, _, text = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError('its header does not end in ";base64"')
        text = "".join(unquote(text).split())  # `base64` and mail programs break their lines
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise InvalidRequest(
            f"The image's data is not base64: {error}. Give it as data:image/png;base64,..."
        ) from error


def _check_pixels(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InvalidRequest(
            f"The image has {image.width} x {image.height} pixels. Scale it to between 1 and {MAX_PIXELS:,}."
        )


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except InvalidRequest:
        raise
    except UnidentifiedImageError as error:
        raise InvalidRequest(
            f"The image is none of {', '.join(FORMATS)}, or its start is damaged. "
            "Convert other kinds, such as HEIC, TIFF, SVG or PDF, to JPEG or PNG."
        ) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InvalidRequest(f"The image has over {MAX_PIXELS:,} pixels. Scale it down.") from error
    except Exception as error:  # Pillow's decoders fail in many ways
        raise InvalidRequest(f"The image is damaged or cut short: {error!r:.120}. Save it again.") from error


def _as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)  # a copy, also where nothing is turned
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms  # only inks need their profile, since no formula gives their colours

        screen = ImageCms.createProfile("sRGB")
        with contextlib.suppress(ImageCms.PyCMSError):  # viewers pass over a damaged profile too
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
