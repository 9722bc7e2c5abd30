"""From each sequence's new tokens to the arrays of one pass."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specdec.model import ForwardBatch

_LARGEST_FLOAT32 = 3.4028234e38


class SequenceInput(NamedTuple):
    """One sequence's part of a forward pass."""

    slot: int
    start: int
    """The position of `tokens[0]`. What the cache holds from here on is forgotten: this is the rollback."""
    tokens: Sequence[int]
    num_logits: int
    """How many of the last tokens need scores. 0 in the middle of a chunked prefill."""
    temperature: float = 1.0
    """The temperature, above 0, at which `Scores.denominator` is summed."""
    parents: Sequence[int] = ()
    """If the tokens form a tree: for each, the index of the earlier one that it follows. The first has -1."""
    settled: int = 0
    """A promise that so many of the sequence's first tokens will stay, which saves a hybrid work."""

    @property
    def trunk_length(self) -> int:
        """How many of the first tokens form a chain. Only those are written to the cache."""
        for index, parent in enumerate(self.parents):
            if parent != index - 1:
                return index
        return len(self.tokens)


def make_batch(
    inputs: Sequence[SequenceInput],
    block_tables: Sequence["array[int]"],
    extras: Mapping[str, Sequence[Any]],
    chained: bool = False,
) -> ForwardBatch:
    tokens: list[int] = []
    positions: list[int] = []
    parents: list[int] = []
    offsets = [0]
    lengths: list[int] = []
    slots: list[int] = []
    logit_indices: list[int] = []
    inverse_temperatures: list[float] = []
    for item in inputs:
        slot, start, new_tokens, num_logits, temperature, own_parents, _ = item
        first = len(tokens)
        length = item.trunk_length if own_parents else len(new_tokens)
        tokens += new_tokens
        positions += range(start, start + length)
        parents.append(-1)
        parents += range(first, first + length - 1)
        for parent in own_parents[length:]:
            positions.append(positions[first + parent] + 1)
            parents.append(first + parent)
        offsets.append(len(tokens))
        lengths.append(length)
        slots.append(slot)
        logit_indices += range(len(tokens) - num_logits, len(tokens))
        # An infinite scale would make 0 * inf of the top logit.
        inverse_temperatures += [min(1 / temperature, _LARGEST_FLOAT32)] * num_logits
    return ForwardBatch(
        array("i", tokens),
        array("i", positions),
        array("i", parents),
        array("i", offsets),
        array("i", lengths),
        array("i", slots),
        block_tables,
        array("i", logit_indices),
        array("d", inverse_temperatures),
        extras,
        chained,
    )
