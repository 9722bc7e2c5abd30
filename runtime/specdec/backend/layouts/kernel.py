"""The paged cache of specdec's CPU kernel.

Each tensor is [1, heads, blocks * BLOCK_SIZE, head size]: one slot, whose blocks all sequences share.
"""

from array import array
from collections.abc import Callable
from typing import Any

from specdec.backend.devices.base import ONNX_TYPES, Device, Memory, Pass, item_size
from specdec.backend.devices.blocks import Blocks
from specdec.backend.graph import BLOCK_TABLE, Shape, Types, cache_tensors
from specdec.backend.layouts.base import PagedStorage, Step
from specdec.backend.layouts.ragged import RaggedLayout, RaggedStep
from specdec.backend.providers import Provider
from specdec.backend.settings import LoadSettings
from specdec.bundle import CacheShape, ModelEntry
from specdec.model import SCRATCH_BLOCK, ForwardBatch, blocks_for

BLOCK_SIZE = 64
"""The span in which the kernel reads its cache: CHUNK in kernels/kernels.h."""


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
        super().__init__(provider, settings.context_of(entry), settings.slots, width_invariant)
        self._cache = cache
        self._table_width = blocks_for(settings.capacity_of(entry), BLOCK_SIZE)
        self.storage = PagedStorage(BLOCK_SIZE, settings.pool_blocks(entry, BLOCK_SIZE))
        self._tensors = cache_tensors(cache)
        shapes = [(heads, BLOCK_SIZE * size * item_size(cache.dtype)) for _, heads, size in self._tensors]
        self._blocks = Blocks.allocate(memory, 1 + self.storage.num_blocks, shapes)
        self.storage.tensors.append(self._blocks)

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

    def write(self, batch: ForwardBatch) -> None:
        span = self.shape.span
        rows = [slot - span.start for slot in batch.slots] if self._rows_are_slots else span
        for row, blocks, end in zip(rows, batch.block_tables, self.write_tokens(batch, rows), strict=True):
            if end > len(blocks) * BLOCK_SIZE:  # its padding
                blocks = blocks + array("i", [SCRATCH_BLOCK] * (blocks_for(end, BLOCK_SIZE) - len(blocks)))
            start = row * self._table_width
            self._table[start : start + len(blocks)] = blocks
