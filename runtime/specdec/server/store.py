"""Responses that are kept, to be fetched and continued. They are in memory alone, for a bounded time."""

import re
import threading
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from specdec.server.callers import Caller
from specdec.server.request import ID_LENGTH

_ENTRY_BYTES = 1024
_ITEM_BYTES = 64
"""What Python's objects take for a response and for an item, beside their JSON."""
_ID = re.compile(f"[a-z]+_([0-9a-f]{{{ID_LENGTH}}})([0-9]{{0,6}})")
"""A response's id, or that of an item of its output, which ends in the item's index."""


@dataclass(frozen=True)
class Stored:
    """One response, as JSON."""

    caller: Caller
    reply: list[bytes]
    """In pieces."""
    input: tuple[bytes, ...]
    """The items of the whole conversation before it, so that it outlives the response that it continued."""
    output: tuple[bytes, ...]

    @property
    def size(self) -> int:
        items = (*self.input, *self.output)
        own = sum(map(len, (*self.reply, *items))) + len(str(self.caller.cache_key))
        return own + _ENTRY_BYTES + _ITEM_BYTES * len(items)


@dataclass(frozen=True)
class Recalled:
    """What a request takes from the store."""

    history: tuple[bytes, ...] = ()
    """The items up to the end of the response that it continues."""
    items: dict[int, bytes] = field(default_factory=dict)
    """The items that it refers to, by their places in its input."""

    @property
    def data(self) -> list[bytes]:
        return [*self.history, *self.items.values()]


def response_key(id_: object) -> str | None:
    """The part of a response's or an item's id that names the response."""
    found = _ID.fullmatch(id_) if isinstance(id_, str) else None
    return found[1] if found else None


class ResponseStore:
    """Safe to share between threads. When it is full, the API key that holds the most loses its oldest."""

    def __init__(self, max_bytes: int, seconds: float) -> None:
        self._max_bytes, self._seconds = max_bytes, seconds
        self._by_key: dict[str | None, OrderedDict[str, tuple[float, Stored]]] = {}
        self._sizes: Counter[str | None] = Counter()
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._sizes.total()

    @property
    def is_on(self) -> bool:
        return bool(self._max_bytes and self._seconds)

    def put(self, key: str, stored: Stored) -> bool:
        """False if it is too large to keep."""
        api_key, size = stored.caller.api_key, stored.size
        if size > self._max_bytes:
            return False
        with self._lock:
            self._by_key.setdefault(api_key, OrderedDict())[key] = time.monotonic() + self._seconds, stored
            self._sizes[api_key] += size
            while self.size > self._max_bytes:
                [(largest, _)] = self._sizes.most_common(1)
                self._remove(largest, next(iter(self._by_key[largest])))
        return True

    def get(self, id_: object, api_key: str | None) -> Stored | None:
        """The response with this id, or that has an item with this id."""
        with self._lock:
            expiry, stored = self._by_key.get(api_key, OrderedDict()).get(response_key(id_) or "", (0, None))
        return stored if time.monotonic() < expiry else None

    def item(self, id_: object, caller: Caller) -> bytes | None:
        stored = self.get(id_, caller.api_key)
        found = _ID.fullmatch(str(id_))
        if not (stored and stored.caller == caller and found and found[2]):
            return None
        return stored.output[int(found[2])] if int(found[2]) < len(stored.output) else None

    def delete(self, id_: str, api_key: str | None) -> None:
        with self._lock:
            if (key := response_key(id_) or "") in self._by_key.get(api_key, ()):
                self._remove(api_key, key)

    def drop_expired(self) -> None:
        now = time.monotonic()
        with self._lock:
            for api_key, entries in self._by_key.items():
                while entries and next(iter(entries.values()))[0] <= now:
                    self._remove(api_key, next(iter(entries)))

    def _remove(self, api_key: str | None, key: str) -> None:
        self._sizes[api_key] -= self._by_key[api_key].pop(key)[1].size
