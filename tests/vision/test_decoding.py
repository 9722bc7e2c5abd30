"""An image as phones and programs save it is read as a person sees it, or refused with the cause."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from specdec.errors import InvalidRequest
from specdec.vision import decoding
from specdec.vision.decoding import Picture
from vision.models import as_file, picture

UPRIGHT = picture(3, 64, 40)
T = Image.Transpose
STORED_AS = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE}
STORED_AS |= {6: T.ROTATE_90, 7: T.TRANSVERSE, 8: T.ROTATE_270}


def seen(source):
    read = Picture(source)
    size, image = read.check(), read.decode()
    assert (image.mode, image.size[::-1]) == ("RGB", size)
    return np.asarray(image).astype(int)


def png_header(width, height):
    fields = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + fields + struct.pack(">I", zlib.crc32(fields)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_a_photo_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = as_file(UPRIGHT.transpose(STORED_AS[orientation]), format, exif=exif, quality=95)
    assert np.abs(seen(file) - np.asarray(UPRIGHT)).mean() < 6


@pytest.mark.parametrize(
    ("image", "format", "options", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "WEBP", {"lossless": True}, (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("P", (4, 4), 0), "GIF", {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGB", (4, 4), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (Image.new("L", (4, 4), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("I;16", (4, 4), 90 << 8), "PNG", {}, (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "BMP", {}, (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG", {}, (0, 255, 255)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG", {"icc_profile": b"damaged"}, (0, 255, 255)),
    ],
)
def test_transparency_grey_and_inks_become_rgb(image, format, options, colour):
    assert np.abs(seen(as_file(image, format, **options)) - colour).max() <= 2


def test_every_way_to_give_a_file_is_the_same_image(tmp_path):
    file = as_file(UPRIGHT)
    (tmp_path / "é.png").write_bytes(file)
    encoded = (base64.b64encode(file), base64.encodebytes(file), base64.urlsafe_b64encode(file).rstrip(b"="))
    urls = [f"data:image/png;base64,{text.decode()}" for text in encoded]
    assert len({Picture(source).digest for source in (file, tmp_path / "é.png", *urls)}) == 1
    assert (seen(UPRIGHT) == seen(file)).all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("http://127.0.0.1:9/a.png", "fetches and opens neither"),
        (__file__, "fetches and opens neither"),
        ("data:image/png,abc", "not base64"),
        ("data:image/png;base64,???", "not base64"),
        (b"", "none of JPEG"),
        (as_file(UPRIGHT, "TIFF"), "HEIC, TIFF"),
        (as_file(UPRIGHT)[:-400], "damaged or cut short"),
        (as_file(UPRIGHT, "JPEG")[:-200], "damaged or cut short"),
        (7, "the type int"),
    ],
    ids=range(9),
)
def test_what_is_no_image_is_refused(source, cause):
    with pytest.raises(InvalidRequest, match=cause):
        seen(source)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_limits_are_checked_before_decoding(monkeypatch):
    file = as_file(UPRIGHT)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    for side in (9_000, 12_000, 100_000):
        with pytest.raises(InvalidRequest, match="80,000,000"):
            Picture(png_header(side, side))
    monkeypatch.setattr(decoding, "MAX_BYTES", len(file) - 1)
    with pytest.raises(InvalidRequest, match="file is over"):
        Picture(file)
