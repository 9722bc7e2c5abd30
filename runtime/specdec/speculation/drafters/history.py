"""Earlier answers, indexed for prompt lookup. Each `cache_key` has its own."""

import hashlib
from collections import OrderedDict

from specdec.speculation.drafters.suffixes import SuffixIndex

START = -1
"""A separator before each answer. It is not a token, so no draft runs from one answer into the next."""
INDEX_TOKENS = 16_384
"""An index cannot delete tokens. So a key has two, and drops the older when the newer reaches this size."""
MAX_TOKENS = 131_072
"""The most tokens that are kept for all keys together."""
MAX_KEYS = 1024
MAX_ANSWER_TOKENS = 4096
"""Only so much of an answer is kept, since other requests wait while it is indexed."""


def tenant_of(cache_key: str | None) -> bytes:
    """A short name for a key, which may be megabytes long. Requests with no key are one tenant."""
    return b"" if cache_key is None else hashlib.sha256(cache_key.encode(errors="surrogatepass")).digest()


class History:
    """The finished answers of each tenant, in suffix indexes of bounded size."""

    def __init__(self) -> None:
        self.size = 0
        """Tokens held, of all tenants."""
        self._indexes: OrderedDict[bytes, tuple[SuffixIndex, ...]] = OrderedDict()

    def indexes(self, tenant: bytes) -> tuple[SuffixIndex, ...]:
        """Return the tenant's indexes, the newest first.

        Any change gives a new tuple, which tells the caller that its matches are stale.
        """
        return self._indexes.get(tenant, ())

    def add(self, tenant: bytes, answer: list[int]) -> None:
        """Index an answer. To make room, forget the tenants whose last answer is the oldest."""
        tokens = [START, *answer[:MAX_ANSWER_TOKENS]]
        indexes = self._remove(tenant)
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
