"""A request's bytes to a JSON object, within the limits on size and nesting."""

import asyncio
from typing import Any

import pydantic_core
from starlette.requests import Request

from specdec.server.errors import ApiError, invalid
from specdec.server.settings import BODY_SECONDS, MAX_NESTING


async def read_body(request: Request, limit: int) -> bytes:
    # A page of another site can post text or a form to this port unasked, but never JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The body must be JSON. Send the header Content-Type: application/json.")
    message = f"The body is over {limit} bytes. Send less, or raise the server's --max-body-bytes."
    too_large = ApiError(413, message, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():  # a chunked body states no length
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS:g} s. Send it again.") from None
    return bytes(body)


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
