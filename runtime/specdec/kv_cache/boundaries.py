"""Reuse for anonymous callers, who share one cache although they may be strangers.

If a prefix were reused token by token, its length would tell whether each token of a guess equals that of
another's text. So an anonymous text is reused only up to one of its *boundaries*: the end of a message, of
the prompt or of the answer. A guess then has to be right about a whole message before it shows anything.

To hide the count is not enough. Texts that shared a block would also share its place in the order of
eviction, and its snapshots. So each full block has a *seal*, which stands for all of its text up to the next
boundary, and only a text that is equal so far can find it. The block in which a boundary lies notes
that place.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from itertools import chain

from specdec.kv_cache.block_pool import ROOT, Seal, block_hash

_HASHED_AT_ONCE = 256  # tokens


class Boundaries:
    """An anonymous text, and the lengths of it that may be shared."""

    def __init__(
        self,
        tokens: list[int],
        message_ends: Iterable[int] = (),
        between_messages: Collection[int] | None = None,
    ) -> None:
        """A chat gives the lengths that lie `between_messages`, and takes a prefix that ends at no other.

        Otherwise a stranger could leave the start of a message as a prompt, and see whether it gets used.
        """
        self.tokens = tokens
        self.lengths = sorted({*message_ends, len(tokens)} - {0})
        """Up to these, others may reuse the text."""
        self._between = None if between_messages is None else {*between_messages, *self.lengths}
        self._own_lengths = sorted(self._between or self.lengths)
        self._hashes = [ROOT]
        self._seals: dict[int, Seal] = {}

    def extended(self, tokens: list[int]) -> "Boundaries":
        """With the finished answer, which `tokens` end in."""
        return Boundaries(tokens, self.lengths, self._between)

    def translated(self, tokens: list[int]) -> "Boundaries":
        """For other ids that stand for the same text, with a few fewer at its start."""
        fewer = len(self.tokens) - len(tokens)
        between = None if self._between is None else [length - fewer for length in self._between]
        return Boundaries(tokens, [length - fewer for length in self.lengths if length > fewer], between)

    def takes(self, length: int) -> bool:
        """Whether this text may reuse so much of another, which is equal and has a boundary there."""
        return length <= len(self.tokens) and (self._between is None or length in self._between)

    def opens(self, seal: Seal) -> bool:
        return self.takes(seal.length) and self._seal(seal.length) == seal

    def seal_of_block(self, end: int) -> Seal:
        """For this text's block that ends there."""
        return self._seal(self.lengths[bisect_left(self.lengths, end)])

    def likely_seals(self, end: int) -> Iterable[Seal]:
        """Those that an earlier turn of this text may have given that block. A disk finds files by name."""
        index = bisect_left(self.lengths, end)
        nearest = self.lengths[index : index + 2]
        first, last = (bisect_left(self._own_lengths, length) for length in (end, max(nearest, default=0)))
        return map(self._seal, dict.fromkeys(chain(nearest, self._own_lengths[first:last])))

    def _seal(self, length: int) -> Seal:
        if length not in self._seals:
            step = _HASHED_AT_ONCE
            whole = length // step
            for index in range(len(self._hashes) - 1, whole):
                self._hashes.append(
                    block_hash(self._hashes[-1], self.tokens[index * step : (index + 1) * step])
                )
            self._seals[length] = Seal(
                length, block_hash(self._hashes[whole], self.tokens[whole * step : length])
            )
        return self._seals[length]
