"""A language model as the decoding loop sees it. The backend implements this, and so do the tests."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specdec.errors import ProviderError

Floats = NDArray[np.floating]
Ids = NDArray[np.integer]

TOP_CANDIDATES = 64
"""How many of the largest logits a graph reports for each position."""
ANY_LENGTH = 1 << 31
"""The `max_rollback` of a model that has only keys and values."""
SCRATCH_BLOCK = 0
"""The block that padding is written to. It is in no block table."""

# The names of a batch's extras. Each has one entry for each sequence.
STATE_BEFORE, STATE_AFTER = "state_before", "state_after"
"""For a hybrid: how many tokens the recurrent state has taken in before the pass, and after it."""
TARGET_BLOCKS, TARGET_LENGTHS = "target_blocks", "target_lengths"
"""For a head: the target's block table, and how many positions of it hold a hidden state."""
IMAGES = "images"
"""The `Images` of a sequence's prompt, or None."""

KEY_SHIFT = 32
"""In a cache's record of a text, an image's token has the image's key above so many bits of its id."""


class ForwardBatch(NamedTuple):
    """One forward pass: the new tokens of several sequences, end to end, and where their caches lie.

    A sequence's tokens form a tree. Its *trunk*, the chain that they start with, is written to the cache.
    Any later ones are *branch tokens*, which reach the cache only through `Model.keep`.

    The arrays are the standard library's, which cost far less than NumPy's to build from a few numbers.
    """

    tokens: "array[int]"
    positions: "array[int]"
    parents: "array[int]"
    """For each token, the index of the token that it follows, or -1 if it follows what is cached."""
    offsets: "array[int]"
    """Where each sequence starts among the tokens, and then where the last one ends."""
    lengths: "array[int]"
    """How many tokens each sequence's trunk has."""
    slots: "array[int]"
    """For each sequence, a number below `Model.slots` that it keeps while it runs."""
    block_tables: Sequence["array[int]"]
    """For each sequence, the blocks that hold its positions, in order."""
    logit_indices: "array[int]"
    """The tokens whose logits are wanted, in rising order."""
    inverse_temperatures: "array[float]"
    """For each of those, the scale at which `Scores.denominator` is summed."""
    extras: Mapping[str, Sequence[Any]]
    chained: bool = False
    """Each sequence has one token, which the device takes from the top candidate of the pass before."""


class Scores(NamedTuple):
    """The results for a batch's `logit_indices`. They are valid until the model's next pass."""

    top_ids: Ids
    """[positions, min(TOP_CANDIDATES, vocabulary)], by falling logit. Ties come in any order."""
    top_logits: Floats
    denominator: Floats
    """[positions]: sum(exp((logits - max) / temperature)). NaN where the logits hold NaN or +inf."""
    logits: Callable[[int], Floats]
    """All the logits of one position."""
    on_device: bool = False
    """True if the logits are on a GPU, where reading all of a position's costs a copy to the host."""


class PendingScores(Protocol):
    """A pass that has been launched."""

    @property
    def in_flight(self) -> bool:
        """True if it runs on a GPU or on another thread, so that the caller can work meanwhile."""

    def wait(self) -> Scores: ...


class Finished(NamedTuple):
    """The `PendingScores` of a pass that ran on the caller's thread."""

    scores: Scores
    in_flight: bool = False

    def wait(self) -> Scores:
        return self.scores


class BlockStorage(Protocol):
    """The memory behind a model's block tables. It holds and copies blocks, and keeps no lengths.

    Blocks are numbered from 1 to `num_blocks`. A paged cache needs only that number. The methods also name
    the sequence's slot and the block's index in its table, which the adapter for contiguous graphs needs.
    """

    block_size: int
    num_blocks: int
    max_table_blocks: int
    """The most blocks that all running sequences' tables may list, with a shared one counted each time."""
    max_pinned_blocks: int

    def choose_slot(self, free: Sequence[int], blocks: Sequence[int]) -> int:
        """The best of the `free` slots for a sequence that starts with these cached blocks."""

    def reachable(self, slot: int, index: int, block: int) -> bool:
        """Whether `attach` could give the slot this cached block."""

    def attach(self, slot: int, blocks: Mapping[int, int]) -> None:
        """The slot's table now lists these cached blocks, which are given by their indices."""

    def copy(self, slot: int, index: int, source: int, destination: int) -> None:
        """The slot's table gets a copy of the block at this index, to write to."""

    def merge(self, slot: int, index: int, original: int) -> None:
        """The slot's block at this index gives way to `original`, which has the same tokens."""

    def discard(self, block: int) -> None:
        """Nobody will read what the block holds."""

    def release(self, slot: int, has_nan: bool) -> None:
        """The slot's sequence has left. Its blocks may be attached again, until they are discarded."""

    def pin(self, slot: int, blocks: Sequence[int]) -> None:
        """These first blocks of the slot's table must stay reachable until `unpin`."""

    def unpin(self, blocks: Sequence[int]) -> None: ...

    def read(self, slot: int, index: int, block: int) -> memoryview:
        """A copy of the block's bytes. A model whose device cannot give them gets no disk."""

    def write(self, slot: int, index: int, block: int, data: memoryview) -> None:
        """The slot's table lists a new block at this index, with bytes that `read` gave."""


class StateStorage(Protocol):
    """A hybrid's recurrent states. There is a place for each slot, and after those for each snapshot."""

    num_snapshots: int

    def copy(self, source: int, destination: int) -> None: ...

    def clear(self, place: int) -> None: ...

    def read(self, place: int) -> memoryview: ...

    def write(self, place: int, data: memoryview) -> None: ...


class Model(Protocol):
    """A decoder. Whoever calls it owns the block tables: see `specdec.kv_cache`."""

    name: str
    """For messages: "target model HuggingFaceTB/SmolLM2-1.7B-Instruct (int8)"."""
    vocab_size: int
    """Ids below this may be fed, and the logits are this wide."""
    context_length: int
    slots: int
    """How many sequences can run at once."""
    max_batch_sequences: int
    """Sequences in one pass: `slots`, or 1 where the graph cannot batch."""
    max_batch_tokens: int
    """Tokens in one pass, all sequences together, each sequence's counted as `padded` says."""
    max_logits: int
    """Scored positions in one pass, all sequences together."""
    max_rollback: int
    """How many of a sequence's last tokens can be taken back at no cost. No draft is longer."""
    max_chained_passes: int
    """How many passes can be in flight, all but the first `chained`. 1 where a wait costs nothing."""
    max_branch_tokens: int
    """In one pass, all sequences together. With 0 it takes only chains. With more it pads no sequence."""

    @property
    def storage(self) -> BlockStorage: ...

    @property
    def recurrent_states(self) -> StateStorage | None:
        """None unless the model is a hybrid."""

    def padded(self, num_tokens: int) -> int:
        """How many tokens the pass really runs for a sequence that brings `num_tokens`."""

    def forward(self, batch: ForwardBatch, background: bool = False) -> PendingScores:
        """Launch one pass. With `background`, a model with CPU threads of its own returns at once too."""

    def keep(self, slot: int, branch: Sequence[int], table: Sequence[int]) -> None:
        """Put these branch tokens of the last pass into the cache, each at its position in this block table.

        They are given by their indices among the slot's tokens.
        """


class Patches(NamedTuple):
    """An image, or a tile of one, as a vision encoder reads it."""

    values: NDArray[np.float32]
    """[patches, pixels of a patch * 3]"""
    coordinates: NDArray[np.int32]
    """[patches, 2]: each one's row and column."""


class ImageEncoder(Protocol):
    """Turns patches into the vectors that a model reads in place of embeddings."""

    @property
    def seconds_per_vector(self) -> float:
        """An estimate. Infinite if nothing is known yet."""

    def submit(self, job: Callable[[], Floats]) -> Future[Floats]:
        """Run a job on the encoder's thread, after those before it."""

    def cancel(self, job: Future[Floats]) -> None:
        """Have the job fail as soon as it can."""

    def encode(self, patches: Patches) -> Floats:
        """[vectors, size]. Only a job may call this."""


class Images(Protocol):
    """What a pass needs of the images in a sequence's prompt."""

    @property
    def vectors(self) -> Sequence[tuple[range, Floats]]:
        """Runs of positions, each with its vectors. They cover all that the pass reads of any image."""

    @property
    def rotary_positions(self) -> Ids:
        """[tokens, 3], for a model with M-RoPE."""


BlockScores = Callable[[Sequence[int]], Scores]
"""Given the text's last token and a block's first draft tokens, the scores of the one position after them."""


class Head(NamedTuple):
    """A drafting head. Beside each token, its model reads the target's hidden state at that position.

    Its `Scores.top_ids` are the target's tokens, even where its logits cover only some of those.
    """

    model: Model
    block: int = 0
    """The tokens that end an input, if it drafts a block at a time: the text's last, and then masks."""
    num_draft_tokens: int = 1
    """How many a pass gives for one sequence."""
    mask_token: int = 0
    context_offset: int = 0
    """Added to the ids before a block, of which only the hidden states are read."""
    kind: str = ""
    """As in the manifest."""
    condition: Callable[[Scores, range, float], BlockScores] | None = None
    """Set if a block's draft tokens depend on one another. It takes the scores of the last pass, one block's
    indices in them, and the temperature."""


def fitting(model: Model, num_tokens: int, room: int) -> int:
    """How many of so many tokens fit, with their padding, in `room` tokens of a pass."""
    size = max(0, min(num_tokens, room))
    while size and model.padded(size) > room:
        size -= 1
    return size


def blocks_for(num_tokens: int, block_size: int) -> int:
    return -(-num_tokens // block_size)


def not_a_number(model: Model) -> ProviderError:
    return ProviderError(
        f"The {model.name} gave logits that are NaN or infinite, as an overflow in fp16 does. "
        "Export it with a wider precision, such as bf16 or fp32."
    )
