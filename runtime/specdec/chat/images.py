"""A chat's images on their way through the template.

A message's content is one string, so an image stands in it as a short label. Whatever rearranges the chat
then moves the image with its text. Just before rendering, the labels become parts that the template knows.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any, Protocol

from specdec.errors import InvalidRequest

LABEL = re.compile("(\ufdd0[0-9]{20}\ufdd1)")
"""Between two of Unicode's noncharacters: a secret, and the image's number."""

NO_IMAGES = "A tokenizer alone cannot read an image. Give the chat to the engine."

_CURE = 'Give it as {"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}.'
_DETAILS = (None, "auto", "high", "original", "low")


class TooManyImages(InvalidRequest):
    """A limit on all the images of a request, which no single one is to blame for."""


class ImageSink(Protocol):
    """Reads the images of one request for a model that sees them."""

    placeholder: str
    """What the template writes where an image's tokens go."""
    markup: str
    """All that it writes for an image."""

    def read(self, source: Any, low_detail: bool) -> str:
        """Check an image, and return the text that takes its placeholder's place."""


class ChatImages:
    def __init__(self, sink: ImageSink) -> None:
        self.placeholder = sink.placeholder
        self._sink = sink
        self._secret = f"{secrets.randbelow(10**16):016}"  # so that no text can spell a label
        self._label = re.compile(f"\ufdd0{self._secret}([0-9]{{4}})\ufdd1")
        self._texts: list[str] = []

    def add(self, part: Mapping[str, Any]) -> str:
        """Read a part in transformers' form or in OpenAI's, and return its label."""
        given = part.get(part["type"])
        fields = given if isinstance(given, Mapping) else {**part, "url": given}
        source = next(
            (x for x in (fields.get("url"), part.get("url"), part.get("path")) if x is not None), None
        )
        if source is None:
            raise InvalidRequest(f"The part has no image. {_CURE}")
        if (detail := fields.get("detail")) not in _DETAILS:
            raise InvalidRequest(f'The image\'s detail is {detail!r:.40}. Give "auto", "high" or "low".')
        self._texts.append(self._sink.read(source, detail == "low"))
        return f"\ufdd0{self._secret}{len(self._texts) - 1:04}\ufdd1"

    def order(self, messages: list[dict[str, Any]]) -> list[int]:
        """The numbers of the images in these messages."""
        return [int(number) for message in messages for number in self._label.findall(message["content"])]

    def for_template(self, message: dict[str, Any], takes_parts: bool) -> dict[str, Any]:
        """Templates print images in a user's parts. Elsewhere, as in a tool's result, we write the markup."""
        texts = self._label.split(message["content"])[::2]
        if len(texts) == 1:
            return message
        if not takes_parts or message["role"] != "user":
            return message | {"content": self._sink.markup.join(texts)}
        parts: list[dict[str, str]] = []
        for text in texts:
            parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
        return message | {"content": parts[:-1]}

    def expanded(self, rendering: str, order: list[int]) -> str | None:
        """With each image's tokens in its placeholder's place. None if the template lost or added one."""
        *before, rest = rendering.split(self.placeholder)
        if len(before) != len(order):
            return None
        return "".join(text + self._texts[number] for text, number in zip(before, order, strict=True)) + rest


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def has_images(prompt: Any) -> bool:
    """For a prompt that has not been checked yet."""
    messages = prompt if isinstance(prompt, list | tuple) else ()
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    return any(any(map(is_image, parts)) for parts in contents if isinstance(parts, list | tuple))
