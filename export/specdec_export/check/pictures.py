"""Made-up pictures, on which a vision encoder is calibrated and checked.

Each has what photos and screenshots have: smooth and rough textures, flat areas, sharp edges and writing.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_WORDS = ("Harbour 42", "Total: 1,875.60", "open until six", "def main():", "Figure 3", "north gate")


def made_up_picture(seed: int, width: int, height: int) -> Image.Image:
    random = np.random.default_rng(seed)
    picture = _clouds(random, width, height)
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 2 * height // 3, width // 2, height), fill="white")
    for index in range(12):
        left, top, across, down = (random.random(4) * [width, height, width / 4, height / 4]).tolist()
        colour = tuple(random.integers(256, size=3).tolist())
        shape = draw.ellipse if index % 2 else draw.rectangle
        shape((left, top, left + across, top + down), fill=colour, outline="black")
    font = ImageFont.load_default(max(8, height // 24))
    for line, words in enumerate(random.permutation(_WORDS)):
        draw.text((width / 50, height * (2 / 3 + line / 19)), str(words), fill="black", font=font)
    return picture


def _clouds(random: np.random.Generator, width: int, height: int) -> Image.Image:
    """Noise whose strength falls with its frequency, as that of natural scenes does."""
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / max(width, height)
    planes = np.fft.irfft2(
        np.fft.rfft2(random.normal(size=(4, height, width))) / frequencies**1.3, (height, width)
    )
    colours = planes[0] + planes[1:] / 2  # brightness varies more than hue
    levels = 128 + 55 * (colours - colours.mean()) / colours.std()
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))
