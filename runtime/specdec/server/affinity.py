"""Which replica a request belongs to: the one that has its cached prefix, or its stored response."""

import hashlib
import json
from typing import Any, NamedTuple

from specdec.server.callers import Caller
from specdec.server.protocols.responses import references
from specdec.server.request import TAG_LENGTH
from specdec.server.store import response_key

_OPENING_CHARACTERS = 256
"""Of a raw prompt, which has no first message."""


class Affinity(NamedTuple):
    tag: str
    """Requests with the same tag go to the same replica."""
    is_binding: bool = False
    """No other replica could answer it."""


def of_id(id_: object) -> Affinity | None:
    """For the id of a response or an item, which begins with the tag that its request had."""
    key = response_key(id_)
    return Affinity(key[:TAG_LENGTH], is_binding=True) if key else None


def of_body(fields: dict[str, Any], caller: Caller) -> Affinity:
    """Every turn of a chat has the same caller and first message, and different chats spread out."""
    ids = [fields.get("previous_response_id"), *(id_ for _, id_ in references(fields))]
    if stored := next(filter(None, map(of_id, ids)), None):
        return stored
    text = json.dumps([caller.cache_key, _opening(fields)])
    return Affinity(hashlib.sha256(text.encode()).hexdigest()[:TAG_LENGTH])


def _opening(fields: dict[str, Any]) -> Any:
    if "input_suffix" in fields or fields.get("suffix"):  # an editor's window moves with the cursor
        return None
    given = fields.get("messages") or fields.get("input") or fields.get("prompt")
    if not isinstance(given, list):
        return given[:_OPENING_CHARACTERS] if isinstance(given, str) else None
    first = next((item for item in given if not isinstance(item, dict) or item.get("role") == "user"), None)
    if not isinstance(first, dict):
        return given[:_OPENING_CHARACTERS] if isinstance(first, int) else first
    # Clients move their marks for caching from turn to turn, and rewrite a string as a list of parts.
    parts = first["content"] if isinstance(first.get("content"), list) else [{"text": first.get("content")}]
    return "".join(str(part.get("text")) for part in parts if isinstance(part, dict))[:4096]
