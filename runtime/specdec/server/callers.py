"""Who sent a request, and so whose cached prefixes, earlier answers and stored responses it may use."""

import hashlib
import json
from typing import Any, NamedTuple

from specdec.options import RequestOptions

API_KEY = "specdec.api_key"
"""Where a request's ASGI scope holds the API key that it was admitted with."""


class Caller(NamedTuple):
    api_key: str | None
    cache_key: Any
    """A string, unless the request is malformed. The engine then refuses it."""
    is_anonymous: bool

    @classmethod
    def of(cls, body: dict[str, Any], api_key: str | None, single_user: bool) -> "Caller":
        """Requests share a `cache_key` only if their API key and all their names for the caller are equal.

        An API key alone names nobody: behind one there is often an application with many users. So a request
        with no name is anonymous, unless the operator has said that each key is one person's.
        """
        metadata = body.get("metadata")
        fields = {name: body.get(name) for name in ("prompt_cache_key", "user", "safety_identifier")}
        fields["metadata.user_id"] = metadata.get("user_id") if isinstance(metadata, dict) else None
        names = {field: name for field, name in fields.items() if name not in (None, "")}
        if api_key is None and names.keys() == {"prompt_cache_key"}:
            return cls(None, names["prompt_cache_key"], False)  # the same as in the library, and in its pins
        cache_key = hashlib.sha256(json.dumps([api_key, names]).encode()).hexdigest()
        return cls(api_key, cache_key, not (names or single_user))

    def options(self) -> RequestOptions:
        return {"cache_key": self.cache_key, "anonymous": self.is_anonymous}
