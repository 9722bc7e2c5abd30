"""Earlier answers, indexed for prompt lookup. Each `cache_key` has its own; a request with none has none."""

import hashlib
from collections import OrderedDict

from specdec.options import Options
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


def tenant_of(options: Options) -> bytes | None:
    """A short name for a request's key, which may be megabytes long. None if the request names no caller.

    A draft shows in the trace, the counts and the timing, so it must never come from a stranger's answer.
    """
    if not options.cache_key or options.anonymous:
        return None
    return hashlib.sha256(options.cache_key.encode(errors="surrogatepass")).digest()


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
