"""What the runner needs of a layout."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from specdec.backend.devices.base import Device, Pass
from specdec.backend.devices.blocks import Blocks, read_blocks, write_blocks
from specdec.backend.graph import Types
from specdec.backend.padding import Padding
from specdec.kv_cache.batch import SequenceInput, make_batch
from specdec.model import ANY_LENGTH, SCRATCH_BLOCK, ForwardBatch, blocks_for


class PassShape(Protocol):
    """The dimensions of a pass. Passes of the same shape share their buffers and their captured graph."""

    @property
    def tokens(self) -> int:
        """Padding included."""

    @property
    def num_logits(self) -> int:
        """Padding included."""

    @property
    def span(self) -> range:
        """The slots whose recurrent states the pass is given."""

    @property
    def captured(self) -> bool: ...

    def inputs(self) -> Types: ...


class Move(NamedTuple):
    """A branch token that was accepted."""

    token: int
    """Its index in the last batch. A model that takes branches pads no sequence, so that is its row too."""
    cell: int
    """Where it belongs in the cache: its block times the block size, plus its place in the block."""


class Step:
    """Writes batches into the inputs of one shape of pass."""

    def __init__(self, shape: PassShape, buffers: Pass) -> None:
        self.shape = shape
        self.buffers = buffers
        self.offsets: Sequence[int] = ()
        """Where each sequence of the last batch starts among the tokens of the pass, padding counted."""

    def write(self, batch: ForwardBatch) -> None:
        raise NotImplementedError

    def launched(self, batch: ForwardBatch) -> None:
        """The pass has started without an error."""

    def view(self, name: str) -> "memoryview[Any]":
        """An int32 input, flat. A pass sweeps the CPU's caches, and this touches less code than NumPy."""
        return self.buffers.arrays[name].reshape(-1).data.cast("B").cast("i")


Rehearse = Callable[[PassShape, ForwardBatch], None]
"""Runs a batch in a given shape, and waits for it."""


class PagedStorage:
    """A `BlockStorage` in which every block has memory of its own, so that a table only has to name it."""

    movable = True
    """Its blocks can be copied and read."""

    def __init__(self, block_size: int, num_blocks: int, zeroes_discarded: bool = False) -> None:
        """`zeroes_discarded` is for kernels that multiply a block's unused end by 0, which keeps a NaN."""
        self.block_size = block_size
        self.num_blocks = num_blocks
        self.max_table_blocks = ANY_LENGTH
        self.max_pinned_blocks = num_blocks
        self.tensors: list[Blocks] = []
        """What lies under a block's number: keys and values, and for a head's target the hidden states."""
        self._zeroes_discarded = zeroes_discarded

    def choose_slot(self, free: Sequence[int], blocks: Sequence[int]) -> int:
        return free[0]

    def reachable(self, slot: int, index: int, block: int) -> bool:
        return True

    def attach(self, slot: int, blocks: Mapping[int, int]) -> None:
        """The next pass finds them through the table."""

    def copy(self, slot: int, index: int, source: int, destination: int) -> None:
        for blocks in self.tensors:
            blocks.copy(source, destination)

    def merge(self, slot: int, index: int, original: int) -> None:
        """The next pass finds it through the table."""

    def discard(self, block: int) -> None:
        if self._zeroes_discarded:
            self.tensors[0].clear(block)

    def release(self, slot: int, has_nan: bool) -> None:
        """A slot has no memory of its own."""

    def pin(self, slot: int, blocks: Sequence[int]) -> None:
        """A block stays until it is discarded."""

    def unpin(self, blocks: Sequence[int]) -> None:
        """`pin` did nothing."""

    def read(self, slot: int, index: int, block: int) -> memoryview:
        return read_blocks(self._pieces(slot, index, block))

    def write(self, slot: int, index: int, block: int, data: memoryview) -> None:
        write_blocks(self._pieces(slot, index, block), data)

    def _pieces(self, slot: int, index: int, block: int) -> list[tuple[Blocks, int]]:
        return [(blocks, block) for blocks in self.tensors]


class Layout:
    name: str
    storage: PagedStorage
    context_length: int
    padding: Padding
    max_batch_sequences: int
    max_batch_tokens: int
    max_logits: int
    captured_widths: tuple[int, ...] = ()
    """The numbers of tokens that replay a captured graph. A smaller pass is padded to the next of them."""
    max_branch_tokens = 0
    chains_passes = False

    def set_padding(self, padding: Padding) -> None:
        """This also sets the limits of a pass."""
        raise NotImplementedError

    def paddings_to_try(self, force: bool) -> Iterator[Padding]:
        """The cheapest first. With `force`, also those that slow a pass several times."""
        raise NotImplementedError

    def padded(self, num_tokens: int) -> int:
        raise NotImplementedError

    def shape_of(self, batch: ForwardBatch) -> PassShape:
        raise NotImplementedError

    def open(self, shape: Any, device: Device, inputs: Types, bind_states: Callable[[Any], None]) -> Step:
        """Bind a new shape, which `shape_of` gave. `inputs` has those of the states too."""
        raise NotImplementedError

    def keep(self, batch: ForwardBatch, moves: Sequence[Move]) -> None:
        """Copy the keys and values of these branch tokens of the last pass out of the scratch block."""
        raise NotImplementedError

    def warm_up(self, rehearse: Rehearse) -> None:
        """Do now what the first pass of each shape would do later. The cache is still empty."""

    def close(self) -> None:
        """Let go of ONNX Runtime's buffers, if it holds any."""

    def scratch_batch(self, slot: int, start: int, num_tokens: int, num_logits: int) -> ForwardBatch:
        """A sequence for `warm_up`, which has no block but the scratch one."""
        table = array("i", [SCRATCH_BLOCK] * blocks_for(start + num_tokens, self.storage.block_size))
        return make_batch([SequenceInput(slot, start, [0] * num_tokens, num_logits)], [table], {})
