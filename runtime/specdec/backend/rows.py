"""The checks that a decoder makes on a row before it writes to the cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specdec.errors import ProviderError
from specdec.model import Model, Row


def check_row(model: Model, row: Row, lengths: Sequence[int]) -> None:
    """`lengths` are those of the model's slots."""
    slot, start, tokens, num_logits, _, alternatives = row
    if not (0 <= slot < model.slots and 0 <= start <= lengths[slot]):
        raise ValueError(f"position {start} lies past the end of slot {slot} of the {model.name}")
    if not 0 <= num_logits <= len(tokens) <= model.context_length - start or not len(tokens):
        raise ValueError(
            f"{len(tokens)} tokens at {start}, {num_logits} to score, do not fit the {model.name}"
        )
    if alternatives:
        if not model.takes_alternatives or any(not 0 <= p - start < len(tokens) for p, _ in alternatives):
            raise ValueError(f"the {model.name} cannot score the alternatives {alternatives}")
        tokens = all_tokens(row)
    if max(tokens) >= model.vocab_size or min(tokens) < 0:  # a quantised embedding would answer with zeros
        raise ValueError(f"a token lies outside the vocabulary of the {model.name}")


def check_prefix(slot: int, length: int, lengths: Sequence[int]) -> None:
    if not 0 <= length <= lengths[slot]:
        raise ValueError(f"slot {slot} holds {lengths[slot]} tokens, not {length}")


def all_tokens(row: Row) -> list[int]:
    return [*row.tokens, *[token for _, token in row.alternatives]]


def closed(model: Model) -> ProviderError:
    return ProviderError(f"The {model.name} has been closed. Load it again.")


def positions_up_to(capacity: int, context: int) -> NDArray[np.int32]:
    """Padding may lie past the context, where a learned position has no embedding."""
    return np.arange(capacity).clip(max=context - 1).astype(np.int32)
