"""A request's bytes to a JSON object, within the limits on size and nesting."""

import asyncio
import string
from typing import Any

import pydantic_core
from starlette.requests import Request

from specdec.server.errors import ApiError, invalid
from specdec.server.settings import BODY_SECONDS, MAX_IMAGE_DATA, MAX_NESTING, MAX_UPLOAD_BYTES

_BASE64 = (string.ascii_letters + string.digits + "+/").encode()


class Uploads:
    """Reads the bodies of one server, within a bound on those that are still arriving."""

    def __init__(self, max_body_bytes: int) -> None:
        self._limit = max_body_bytes
        self._room = MAX_UPLOAD_BYTES + max_body_bytes
        self._arriving: dict[asyncio.Timeout, bytearray] = {}
        """Each unfinished body under its deadline, the oldest first."""

    async def read(self, request: Request, with_images: bool = False) -> bytes:
        limit = self._limit + MAX_IMAGE_DATA * with_images
        # A page of another site can post text or a form to this port unasked, but never JSON.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "The body must be JSON. Send the header Content-Type: application/json.")
        self._check_size(int(request.headers.get("content-length", 0)), limit)
        deadline = asyncio.timeout(BODY_SECONDS)
        body = self._arriving[deadline] = bytearray()
        try:
            async with deadline:
                async for part in request.stream():
                    if deadline not in self._arriving:
                        break
                    self._check_size(len(body) + len(part), limit)  # a chunked body states no length
                    body += part
                    self._room -= len(part)
                    self._make_room()
        except TimeoutError:
            if deadline in self._arriving:
                message = f"The body did not arrive within {BODY_SECONDS:g} s. Send it again."
                raise ApiError(408, message) from None
        finally:
            kept = self._arriving.pop(deadline, None) is not None
            self._room += len(body) if kept else 0
        if not kept:
            message = "Too many bodies are arriving at once, and this was the oldest. Send it again."
            raise ApiError(429, message, code="rate_limit_exceeded")
        if len(body) > self._limit:  # base64 is cheap to parse, and JSON's own syntax is not
            self._check_size(len(body.translate(None, _BASE64)), self._limit)
        return bytes(body)

    def check_conversation(self, size: int, with_images: bool) -> None:
        """`size` counts a body and the stored items that it refers to."""
        limit = self._limit + MAX_IMAGE_DATA * with_images
        if size > limit:
            message = (
                f"With its stored items, the conversation is over {limit} bytes. Send a shorter one in "
                "input, or raise the server's --max-body-bytes."
            )
            raise ApiError(413, message, code="request_too_large")

    def _check_size(self, size: int, limit: int) -> None:
        if size > limit:
            message = f"The body is over {limit} bytes. Send less, or raise the server's --max-body-bytes."
            raise ApiError(413, message, code="request_too_large")

    def _make_room(self) -> None:
        """End the oldest uploads. Refusing the newest would let a few stalled clients lock out all others."""
        while self._room < 0:
            oldest = next(iter(self._arriving))
            self._room += len(self._arriving.pop(oldest))
            if not oldest.expired():
                oldest.reschedule(0)


def parse_object(body: bytes) -> dict[str, Any]:
    try:
        tree = parse_json(body)
    except ValueError as error:
        raise invalid(None, f"The body is not JSON that this server reads: {error}.") from error
    if not isinstance(tree, dict):
        raise invalid(None, "The body must be a JSON object.")
    return tree


def parse_json(text: bytes | str) -> Any:
    """Stricter than `json.loads`: NaN, half a surrogate pair and deep nesting raise ValueError."""
    too_deep = ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    try:
        tree = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise (too_deep if "recursion limit" in str(error) else error) from None
    level = [tree]
    for _ in range(MAX_NESTING):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
        if not level:
            return tree
    raise too_deep
