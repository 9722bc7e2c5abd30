"""A language model as the decoding loop sees it. The backend implements this, and so do the tests."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specdec.errors import ProviderError

Floats = NDArray[np.floating]
Ids = NDArray[np.integer]

TOP_CANDIDATES = 64
"""How many of the largest logits a graph reports for each position."""
ANY_LENGTH = 1 << 31
"""The `max_rollback` of a model that has only keys and values."""


class Alternative(NamedTuple):
    """A second guess for one position of a row. It is scored as if it stood there, but is not cached."""

    position: int
    token: int


class Row(NamedTuple):
    """One sequence's part of a forward pass."""

    slot: int
    start: int
    """The position of `tokens[0]`. What the slot holds from here on is forgotten: this is the rollback."""
    tokens: Sequence[int]
    num_logits: int
    """How many of the last positions need scores. 0 in the middle of a prefill."""
    temperature: float = 1.0
    """The temperature, above 0, at which `Scores.denominator` is summed."""
    alternatives: Sequence[Alternative] = ()
    """Each counts as a scored token of the pass. Their scores follow those of the row's own positions."""


class Scores(NamedTuple):
    """The scored positions of a pass, row after row. Valid until the model's next pass."""

    top_ids: Ids
    """[positions, min(TOP_CANDIDATES, vocabulary)], by falling logit. Ties come in any order."""
    top_logits: Floats
    denominator: Floats
    """[positions]: sum(exp((logits - max) / temperature)). NaN where the logits hold NaN or +inf."""
    logits: Callable[[int], Floats]
    """The whole row of one position. On a device this is a copy over the bus."""
    on_device: bool = False
    """A whole row is dear, so it is worth some work to do without."""


class Model(Protocol):
    """A decoder with one KV cache of `slots` sequences."""

    name: str
    """For messages: "target model HuggingFaceTB/SmolLM2-1.7B-Instruct (int8)"."""
    vocab_size: int
    """Ids below this may be fed, and the logits are this wide."""
    context_length: int
    slots: int
    max_rows: int
    """Rows in one pass: `slots`, or 1 where the graph cannot batch."""
    max_width: int
    """Tokens in one pass, all rows together, each counted as `padded` says."""
    max_logits: int
    """Scored positions in one pass, all rows together."""
    max_rollback: int
    """How many of a slot's last tokens can be taken back at no cost, unless settled. No draft is longer."""

    @property
    def takes_alternatives(self) -> bool:
        """Whether a row may have any. Such a model pads nothing."""

    def padded(self, width: int) -> int:
        """The width at which a row of `width` tokens really runs."""

    def forward(self, rows: Sequence[Row]) -> Scores:
        """Run rows of distinct slots, in any order, in one pass. Raises if `start` lies past a slot's end."""

    def copy_prefix(self, source: int, destination: int, length: int) -> bool:
        """Give one slot the first `length` tokens of another. False where the cache cannot."""

    def release(self, slot: int) -> None:
        """Empty a slot, and hand its memory back where that is possible."""

    def resume_point(self, slot: int, length: int) -> int:
        """The last position, up to `length`, at which a row can start without earlier tokens being reread."""

    def settle(self, slot: int, length: int) -> None:
        """Promise that the first `length` tokens will stay after the next pass, which saves work."""

    def snapshot(self, slot: int) -> None:
        """Keep the slot's end, and the tokens that could now be taken back, as resume points for later."""


class Head(NamedTuple):
    """A drafting head. Beside each token, its model reads the target's hidden state at that position.

    Its `Scores.top_ids` are the target's tokens, even where its logits cover only some of those.
    """

    model: Model
    keep: Callable[[int, Alternative], None]
    """Tells the backend that this alternative of the target's last pass, in this slot, was chosen."""
    block: int = 0
    """The tokens that end a row, if it drafts a block at a time: the text's last, and then masks."""
    guesses: int = 1
    """How many a pass gives for one sequence."""
    mask_token: int = 0
    context_offset: int = 0
    """Added to the ids before a block, of which only the hidden states are read."""


class RollsBackByLength:
    """The rollback of a `Model` that has only keys and values: every position is a resume point."""

    max_rollback = ANY_LENGTH

    def resume_point(self, slot: int, length: int) -> int:
        return length

    def settle(self, slot: int, length: int) -> None:
        pass

    def snapshot(self, slot: int) -> None:
        pass


def fitting(model: Model, tokens: int, room: int) -> int:
    """How many of so many tokens fit, with their padding, in `room` tokens of a pass."""
    size = max(0, min(tokens, room))
    while size and model.padded(size) > room:
        size -= 1
    return size


def not_a_number(model: Model) -> ProviderError:
    return ProviderError(
        f"The {model.name} gave logits that are NaN or infinite, as an overflow in fp16 does. "
        "Export it with a wider precision, such as bf16 or fp32."
    )
