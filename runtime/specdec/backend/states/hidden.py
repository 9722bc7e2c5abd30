"""The hidden-state cache: one vector of the target for each cached position, which a drafting head reads.

The vectors are one more tensor of the target's blocks. So they follow those through rollback, prefix reuse,
preemption and the disk, and never leave the device otherwise.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from specdec.backend.devices.base import ONNX_TYPES, Memory, item_size
from specdec.backend.devices.blocks import Blocks
from specdec.backend.graph import FEATURES, HIDDEN_STATES
from specdec.backend.layouts.base import Move, PagedStorage, PassShape, Step
from specdec.backend.states.base import State
from specdec.bundle import MAX_STEP
from specdec.model import TARGET_BLOCKS, TARGET_LENGTHS, ForwardBatch


class HiddenStateCache(State):
    """For the target: files the hidden states of each pass in its sequences' blocks."""

    def __init__(self, memory: Memory, storage: PagedStorage, size: int, dtype: str, max_tokens: int) -> None:
        self.size = size
        self.dtype = dtype
        self.vector_bytes = size * item_size(dtype)
        self._memory = memory
        self._block_size = storage.block_size
        blocks = Blocks.allocate(
            memory, 1 + storage.num_blocks, [(1, storage.block_size * self.vector_bytes)]
        )
        storage.tensors.append(blocks)
        self._address = blocks.buffers[0].address
        (self._output,) = memory.allocate([max_tokens * self.vector_bytes])

    def bind(self, binding: Any, shape: PassShape) -> None:
        kind = (*self._memory.place, ONNX_TYPES[self.dtype], (shape.tokens, self.size))
        binding.bind_output(HIDDEN_STATES, *kind, self._output)

    def after(self, step: Step, batch: ForwardBatch) -> None:
        for index, length in enumerate(batch.lengths):
            first = batch.offsets[index]
            source = self._output + step.offsets[index] * self.vector_bytes
            for address, size in self.runs(batch.block_tables[index], batch.positions[first], length):
                self._memory.copy(address, source, size)
                source += size

    def keep(self, moves: Sequence[Move]) -> None:
        size = self.vector_bytes
        copies = [(self._address + cell * size, self._output + token * size, size) for token, cell in moves]
        for copy in _joined(copies):
            self._memory.copy(*copy)
        self._memory.synchronize()  # the head reads them on a stream of its own

    def runs(self, table: Sequence[int], start: int, count: int) -> Iterator[tuple[int, int]]:
        """Where the vectors of these positions lie: an address and a size in each block."""
        end = start + count
        while start < end:
            index, offset = divmod(start, self._block_size)
            length = min(end - start, self._block_size - offset)
            place = table[index] * self._block_size + offset
            yield self._address + place * self.vector_bytes, length * self.vector_bytes
            start += length


class HeadInputs(State):
    """For the head: gives each token of a pass the target's vector of its position.

    A head that drafts step by step also predicts the vector after its last token. Past the target's length,
    its next pass reads that prediction.
    """

    def __init__(self, memory: Memory, target: HiddenStateCache, slots: int, stepwise: bool) -> None:
        self._memory = memory
        self._target = target
        self._stepwise = stepwise
        sizes = [count * target.vector_bytes for count in (MAX_STEP, MAX_STEP, slots)]
        self._input, self._output, self._saved = memory.allocate(sizes)
        self._in_output: dict[int, int] = {}  # by slot: the address of a prediction of the last pass

    def bind(self, binding: Any, shape: PassShape) -> None:
        kind = (*self._memory.place, ONNX_TYPES[self._target.dtype], (shape.tokens, self._target.size))
        binding.bind_input(FEATURES, *kind, self._input)
        if self._stepwise:
            binding.bind_output(HIDDEN_STATES, *kind, self._output)

    def before(self, step: Step, batch: ForwardBatch) -> None:
        size = self._target.vector_bytes
        copies: list[tuple[int, int, int]] = []
        for index, table in enumerate(batch.extras.get(TARGET_BLOCKS, ())):
            slot = batch.slots[index]
            start = batch.positions[batch.offsets[index]]
            known = min(batch.lengths[index], batch.extras[TARGET_LENGTHS][index] - start)
            to = self._input + step.offsets[index] * size
            for address, run in self._target.runs(table, start, known):
                copies.append((to, address, run))
                to += run
            predicted = self._in_output.pop(slot, self._saved + slot * size)
            if self._stepwise and known <= 0:
                copies.append((to, predicted, size))
        # The pass writes over the predictions of the sequences that are not in it.
        copies += [(self._saved + slot * size, address, size) for slot, address in self._in_output.items()]
        for copy in _joined(copies):
            self._memory.copy(*copy)

    def after(self, step: Step, batch: ForwardBatch) -> None:
        if self._stepwise:
            size = self._target.vector_bytes
            ends = zip(batch.slots, step.offsets, batch.lengths, strict=False)
            self._in_output = {
                slot: self._output + (offset + length - 1) * size for slot, offset, length in ends
            }


def _joined(copies: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Copies of (to, source, size) that go on from one another become one, as all in a chained pass do."""
    joined: list[tuple[int, int, int]] = []
    for to, source, size in copies:
        if joined and (to - joined[-1][0], source - joined[-1][1]) == (joined[-1][2],) * 2:
            joined[-1] = (*joined[-1][:2], joined[-1][2] + size)
        else:
            joined.append((to, source, size))
    return joined
