"""Which tokens each slot of one model's KV cache holds, so that a prefix is computed only once."""

from collections.abc import Sequence

from specdec.model import Model, Row, Scores

MIN_COPIED = 16
"""A copy from another slot must save this many tokens."""


class PrefixCache:
    """Every pass of the model goes through here. A `KVCacheManager` decides who has which slot."""

    def __init__(self, model: Model, enabled: bool = True) -> None:
        self.model = model
        self.tokens: list[list[int]] = [[] for _ in range(model.slots)]
        self._keys: list[str | None] = [None] * model.slots
        self.enabled = enabled

    def forward(self, rows: Sequence[Row]) -> Scores:
        try:
            scores = self.model.forward([self._embeddable(row) for row in rows])
        except BaseException:
            for row in rows:  # the pass may have written any part of them
                self.release(row.slot)
            raise
        for row in rows:
            self.tokens[row.slot][row.start :] = row.tokens
        return scores

    def reusable(self, slot: int, tokens: Sequence[int], key: str | None) -> int:
        """How many of `tokens` the slot holds for this tenant. Never the last, whose scores are needed."""
        if not self.enabled or self._keys[slot] != key:
            return 0
        return min(common_prefix(self.tokens[slot], tokens), len(tokens) - 1)

    def adopt(self, slot: int, tokens: Sequence[int], key: str | None) -> int:
        """Start a text in a slot, from the longest prefix that any slot has of it. Returns that length."""
        lengths = [self.reusable(other, tokens, key) for other in range(len(self.tokens))]
        length, longest = lengths[slot], max(lengths)
        if longest >= length + MIN_COPIED and self.model.copy_prefix(lengths.index(longest), slot, longest):
            length = longest
        self.tokens[slot], self._keys[slot] = list(tokens[:length]), key
        return length

    def _embeddable(self, row: Row) -> Row:
        """A target with a padded vocabulary can choose an id that the draft lacks, which then reads 0."""
        size = self.model.vocab_size
        return (
            row if max(row.tokens) < size else row._replace(tokens=[t if t < size else 0 for t in row.tokens])
        )

    def release(self, slot: int) -> None:
        self.tokens[slot] = []
        self.model.release(slot)


def common_prefix(first: Sequence[int], second: Sequence[int], start: int = 0) -> int:
    """The length of the prefix that both have, given that they agree before `start`."""
    end = min(len(first), len(second))
    while start < end and first[start] == second[start]:
        start += 1
    return start
