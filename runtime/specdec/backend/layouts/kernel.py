"""The paged cache of specdec's CPU kernel.

Each tensor is [1, heads, blocks * BLOCK_SIZE, head size]: one slot, whose blocks all sequences share. Keys
lie in panels of PANEL positions, each of which is a column. A pass's branch tokens fill the scratch block.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec.backend.devices.base import ONNX_TYPES, STORAGE, Device, Memory, Pass, item_size
from specdec.backend.devices.blocks import Blocks
from specdec.backend.devices.host import strided
from specdec.backend.graph import BLOCK_TABLE, PARENTS, Shape, Types, cache_tensors
from specdec.backend.kernels import PANEL
from specdec.backend.layouts.base import Move, PagedStorage, Step
from specdec.backend.layouts.ragged import RaggedLayout, RaggedStep
from specdec.backend.padding import Padding
from specdec.backend.providers import Provider
from specdec.backend.settings import LoadSettings
from specdec.bundle import CacheShape, ModelEntry
from specdec.model import SCRATCH_BLOCK, ForwardBatch, blocks_for

BLOCK_SIZE = 64
"""The span in which the kernel reads its cache: CHUNK in kernels/cpu/kernels.h."""


class KernelLayout(RaggedLayout):
    name = "paged, for the CPU kernel"

    def __init__(
        self,
        memory: Memory,
        cache: CacheShape,
        entry: ModelEntry,
        provider: Provider,
        settings: LoadSettings,
        width_invariant: bool,
    ) -> None:
        self._width_invariant = width_invariant
        super().__init__(provider, settings.context_of(entry), settings.slots)
        self._cache = cache
        self._table_width = blocks_for(settings.capacity_of(entry), BLOCK_SIZE)
        self.storage = PagedStorage(BLOCK_SIZE, settings.pool_blocks(entry, BLOCK_SIZE))
        self._tensors = cache_tensors(cache)
        shapes = [(heads, BLOCK_SIZE * size * item_size(cache.dtype)) for _, heads, size in self._tensors]
        self._blocks = Blocks.allocate(memory, 1 + self.storage.num_blocks, shapes)
        self.storage.tensors.append(self._blocks)
        self._by_cell = [self._cells_of(index) for index in range(len(self._tensors))]

    def set_padding(self, padding: Padding) -> None:
        super().set_padding(padding)
        # Only a graph that needs no padding gives a branch token the bits of a plain step.
        self.max_branch_tokens = BLOCK_SIZE if self._width_invariant and padding == Padding() else 0

    def keep(self, batch: ForwardBatch, moves: Sequence[Move]) -> None:
        sequence = bisect_right(batch.offsets, moves[0].token)
        trunk_tokens = sum(batch.lengths[:sequence])
        for token, cell in moves:
            source = divmod(token - trunk_tokens, PANEL)
            destination = divmod(cell, PANEL)
            for tensor in self._by_cell:
                tensor[destination] = tensor[source]

    def _cells_of(self, index: int) -> NDArray[Any]:
        """A view of one tensor as [panels, PANEL, heads, head size]. Keys and values take turns."""
        _, heads, size = self._tensors[index]
        buffer = self._blocks.buffers[index]
        dtype: np.dtype[Any] = np.dtype(STORAGE[self._cache.dtype])
        numbers = strided(buffer.address, buffer.pitch, buffer.pitch, heads).view(dtype)
        if index % 2:
            return numbers.reshape(heads, -1, PANEL, size).transpose(1, 2, 0, 3)
        return numbers.reshape(heads, -1, size, PANEL).transpose(1, 3, 0, 2)

    def shape_of(self, batch: ForwardBatch) -> Shape:
        widths = [self._padded_tokens[length] for length in batch.lengths]
        tokens = len(batch.tokens) + sum(widths) - sum(batch.lengths)
        # A hybrid's states lie by slot, so there the rows are slots. Otherwise they are the sequences.
        span = range(min(batch.slots), max(batch.slots) + 1) if self._cache.state else range(len(widths))
        num_logits = self._padded_logits[len(batch.logit_indices) or 1]
        return Shape(span, 0, tokens, max(widths), num_logits, table_width=self._table_width)

    def open(self, shape: Shape, device: Device, inputs: Types, bind_states: Callable[[Any], None]) -> Step:
        def bind_cache(binding: Any) -> None:
            positions = (1 + self.storage.num_blocks) * BLOCK_SIZE
            for (names, heads, size), buffer in zip(self._tensors, self._blocks.buffers, strict=True):
                tensor = (
                    "cpu",
                    0,
                    ONNX_TYPES[self._cache.dtype],
                    (1, heads, positions, size),
                    buffer.address,
                )
                for past, present in names:
                    binding.bind_input(past, *tensor)
                    binding.bind_output(present, *tensor)
            bind_states(binding)

        buffers = device.bind(inputs, shape.num_logits, bind_cache, captured=False)
        return _KernelStep(shape, buffers, self, rows_are_slots=self._cache.state is not None)


class _KernelStep(RaggedStep):
    def __init__(self, shape: Shape, buffers: Pass, layout: KernelLayout, rows_are_slots: bool) -> None:
        super().__init__(shape, buffers, layout)
        self._rows_are_slots = rows_are_slots
        self._table = self.view(BLOCK_TABLE)
        self._table_width = shape.table_width
        self._parents = self.view(PARENTS)
        self._no_parents = array("i", [-1] * shape.tokens)

    def write(self, batch: ForwardBatch) -> None:
        # Padding moves the tokens, but then there is no branch, and a trunk needs no parents.
        self._parents[:] = batch.parents if len(batch.tokens) == len(self._parents) else self._no_parents
        span = self.shape.span
        rows = [slot - span.start for slot in batch.slots] if self._rows_are_slots else span
        for row, blocks, end in zip(rows, batch.block_tables, self.write_tokens(batch, rows), strict=True):
            if end > len(blocks) * BLOCK_SIZE:  # its padding
                blocks = blocks + array("i", [SCRATCH_BLOCK] * (blocks_for(end, BLOCK_SIZE) - len(blocks)))
            start = row * self._table_width
            self._table[start : start + len(blocks)] = blocks
