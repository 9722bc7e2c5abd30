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
        self._marks: list[list[int]] = [[] for _ in range(model.slots)]  # where a snapshot is still due
        self.enabled = enabled

    def forward(self, rows: Sequence[Row], settled: Sequence[int] = ()) -> Scores:
        """`settled` gives, for the first rows, how many of the slot's tokens will never be taken back."""
        for row, length in zip(rows, settled, strict=False):
            if not self._marks[row.slot] or (row.num_logits and not self._reaches_mark(row)):
                self.model.settle(row.slot, length)
        try:
            scores = self.model.forward([self._embeddable(row) for row in rows])
        except BaseException:
            for row in rows:  # the pass may have written any part of them
                self.release(row.slot)
            raise
        for row in rows:
            self.tokens[row.slot][row.start :] = row.tokens
            if self._marks[row.slot] and self._reaches_mark(row):
                self.model.snapshot(row.slot)
                self._marks[row.slot] = [m for m in self._marks[row.slot] if m > len(self.tokens[row.slot])]
        return scores

    def reusable(self, slot: int, tokens: Sequence[int], key: str | None) -> int:
        """How many of `tokens` the slot can go on from. Never the last, whose scores are needed."""
        return self.model.resume_point(slot, self._shared(slot, tokens, key))

    def adopt(self, slot: int, tokens: Sequence[int], key: str | None) -> int:
        """Start a text in a slot, from the longest prefix that any slot has of it. Returns that length."""
        shared = [self._shared(other, tokens, key) for other in range(len(self.tokens))]
        lengths = [self.model.resume_point(other, count) for other, count in enumerate(shared)]
        length, longest = lengths[slot], max(lengths)
        if longest >= length + MIN_COPIED and self.model.copy_prefix(lengths.index(longest), slot, longest):
            length = longest
        self.tokens[slot], self._keys[slot] = list(tokens[:length]), key

        # Later texts will part from this one where it parted from an earlier one, as after a system prompt,
        # or near its end: the same prompt again, or a chat's next turn with the answer rewritten.
        self._marks[slot] = []
        if self.enabled and self.model.max_rollback < len(tokens):
            parting = [max(shared)] if max(shared) >= length + MIN_COPIED else []
            self._marks[slot] = [*parting, len(tokens)]
        return length

    def chunk(self, slot: int, start: int, size: int) -> int:
        """How many of the next `size` tokens one row may read: a snapshot reaches only so far back."""
        marks = self._marks[slot]
        return (
            marks[0] - start if marks and start < marks[0] < start + size - self.model.max_rollback else size
        )

    def _shared(self, slot: int, tokens: Sequence[int], key: str | None) -> int:
        """How many of `tokens`, the last apart, the slot holds for this tenant."""
        if not self.enabled or self._keys[slot] != key:
            return 0
        return min(common_prefix(self.tokens[slot], tokens), len(tokens) - 1)

    def _reaches_mark(self, row: Row) -> bool:
        return self._marks[row.slot][0] <= row.start + len(row.tokens)

    def _embeddable(self, row: Row) -> Row:
        """A target with a padded vocabulary can choose an id that the draft lacks, which then reads 0."""
        size = self.model.vocab_size
        return (
            row if max(row.tokens) < size else row._replace(tokens=[t if t < size else 0 for t in row.tokens])
        )

    def release(self, slot: int) -> None:
        self.tokens[slot], self._marks[slot] = [], []
        self.model.release(slot)


def common_prefix(first: Sequence[int], second: Sequence[int], start: int = 0) -> int:
    """The length of the prefix that both have, given that they agree before `start`."""
    end = min(len(first), len(second))
    while start < end and first[start] == second[start]:
        start += 1
    return start
