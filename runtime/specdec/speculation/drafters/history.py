"""Earlier answers, indexed for the lookup drafter. Each `cache_key` has its own."""

import hashlib
from collections import OrderedDict

from specdec.speculation.drafters.suffixes import SuffixIndex

START = -1
"""Stands before each answer. It is no token, so no guess runs from one answer into the next."""
INDEX_TOKENS = 16_384
"""An index cannot forget. So a key has two, and when the newer is full, the older is dropped."""
MAX_TOKENS = 131_072
"""Of all keys together."""
MAX_KEYS = 1024
MAX_ANSWER_TOKENS = 4096
"""Only so much of an answer is kept, since other requests wait while it is indexed."""


def tenant_of(cache_key: str | None) -> bytes:
    """A short name for a key, which may be megabytes long. Requests with no key are one tenant."""
    return b"" if cache_key is None else hashlib.sha256(cache_key.encode(errors="surrogatepass")).digest()


class History:
    def __init__(self) -> None:
        self.size = 0
        """Tokens held, of all tenants."""
        self._indexes: OrderedDict[bytes, tuple[SuffixIndex, ...]] = OrderedDict()

    def indexes(self, tenant: bytes) -> tuple[SuffixIndex, ...]:
        """The newest first. Whenever they change, this gives another tuple, and matches in them are stale."""
        return self._indexes.get(tenant, ())

    def add(self, tenant: bytes, answer: list[int]) -> None:
        """Makes room by forgetting the tenants whose last answer is the oldest."""
        tokens, indexes = [START, *answer[:MAX_ANSWER_TOKENS]], self._remove(tenant)
        if not indexes or indexes[0].size + len(tokens) > INDEX_TOKENS:
            indexes = [SuffixIndex(), *indexes[:1]]
        for token in tokens:
            indexes[0].append(token)
        self._indexes[tenant] = tuple(indexes)
        self.size += sum(index.size for index in indexes)
        while self.size > MAX_TOKENS or len(self._indexes) > MAX_KEYS:
            self._remove(next(iter(self._indexes)))

    def _remove(self, tenant: bytes) -> list[SuffixIndex]:
        indexes = list(self._indexes.pop(tenant, ()))
        self.size -= sum(index.size for index in indexes)
        return indexes
