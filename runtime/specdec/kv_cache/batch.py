"""From each sequence's new tokens to the arrays of one pass."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specdec.model import Alternative, ForwardBatch

_LARGEST_FLOAT32 = 3.4028234e38


class SequenceInput(NamedTuple):
    """One sequence's part of a forward pass."""

    slot: int
    start: int
    """The position of `tokens[0]`. What the cache holds from here on is forgotten: this is the rollback."""
    tokens: Sequence[int]
    num_logits: int
    """How many of the last positions need scores. 0 in the middle of a chunked prefill."""
    temperature: float = 1.0
    """The temperature, above 0, at which `Scores.denominator` is summed."""
    alternatives: Sequence[Alternative] = ()
    """Each counts as a scored token of the pass. Their scores follow those of the sequence's own tokens."""
    settled: int = 0
    """A promise that so many of the sequence's first tokens will stay, which saves a hybrid work."""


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
    for slot, start, new_tokens, num_logits, temperature, alternatives, _ in inputs:
        first = len(tokens)
        end = first + len(new_tokens)
        tokens += new_tokens
        positions += range(start, start + len(new_tokens))
        parents.append(-1)
        parents += range(first, end - 1)
        for position, token in alternatives:
            tokens.append(token)
            positions.append(position)
            parents.append(parents[first + position - start])
        offsets.append(len(tokens))
        lengths.append(len(new_tokens))
        slots.append(slot)
        logit_indices += range(end - num_logits, len(tokens))
        # An infinite scale would make 0 * inf of the top logit.
        inverse_temperatures += [min(1 / temperature, _LARGEST_FLOAT32)] * (num_logits + len(alternatives))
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
