"""Our own graphs whose cache has a whole context for each slot: docs/bundle.md describes their inputs."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from specdec.backend.devices.base import Device, Pass
from specdec.backend.graph import RAGGED_INPUTS, Shape, Types
from specdec.backend.layouts.adapter import SlotAdapter
from specdec.backend.layouts.base import Rehearse, Step
from specdec.backend.layouts.ragged import RaggedLayout, RaggedStep
from specdec.backend.layouts.slots import BLOCK_SIZE, Slots
from specdec.backend.providers import Provider
from specdec.backend.settings import LoadSettings
from specdec.bundle import ModelEntry, Variant
from specdec.model import ForwardBatch, blocks_for

CAPTURED_KEYS = (1024, 4096)
"""An in-place graph is captured for contexts up to these, and runs plainly beyond."""


def adapter_for(
    slots: Slots, entry: ModelEntry, settings: LoadSettings, lazy: bool, keeps_nan: bool
) -> SlotAdapter:
    """The store gets the memory that the slots leave. `lazy` slots take memory only as they are written."""
    context_blocks = blocks_for(settings.context_of(entry), BLOCK_SIZE)
    slot_blocks = settings.slots * context_blocks
    if settings.cache_tokens is None:
        return SlotAdapter(slots, slot_blocks, 0, keeps_nan)
    total = settings.cache_tokens // BLOCK_SIZE
    if lazy:
        slot_blocks = min(slot_blocks, max(context_blocks, total // 2))
    taken = slot_blocks if lazy else blocks_for(settings.slots * settings.capacity_of(entry), BLOCK_SIZE)
    return SlotAdapter(slots, slot_blocks, max(0, total - taken), keeps_nan)


def batch_size(inputs: set[str], provider: Provider, settings: LoadSettings) -> int:
    """How many sequences a graph with these inputs can take in a pass."""
    return settings.slots if provider.ragged and inputs >= RAGGED_INPUTS else 1


class ContiguousLayout(RaggedLayout):
    name = "contiguous"
    storage: SlotAdapter

    def __init__(
        self,
        slots: Slots,
        inputs: set[str],
        entry: ModelEntry,
        variant: Variant,
        provider: Provider,
        settings: LoadSettings,
        *,
        capture: bool,
        batches: bool,
        on_kernel: bool,
    ) -> None:
        """`inputs` are the graph's. Without `batches`, sequences take turns even if it could take several."""
        self.slots = slots
        self.storage = adapter_for(
            slots, entry, settings, provider.on_host, keeps_nan=variant.kind != "fused"
        )
        self.captured_widths = provider.captured_widths if capture else ()
        self._capacity = settings.capacity_of(entry)
        self._reads_in_steps = "key_positions" in inputs
        self._has_experts = entry.expert_share is not None
        # Older exports sum the softmax denominator of a lone position with atomic adds, in any order.
        self._least_logits = 2 if provider.name == "cuda" and settings.reproducible is not False else 1
        # A captured graph freezes the total length if the host reads it, so there it is the loosest bound.
        frozen = not provider.on_host and provider.ragged and "query_seqlens" in inputs
        self.least_total_length = self._capacity if frozen else 0
        # The CPU's built-in attention rounds a lone token differently, too seldom in fp16 for a trial to see.
        self._lone_token_differs = provider.on_host and not on_kernel and variant.cache.dtype == "float16"
        max_sequences = batch_size(inputs, provider, settings) if batches else 1
        super().__init__(provider, settings.context_of(entry), max_sequences)

    def shape_of(self, batch: ForwardBatch) -> Shape:
        widths = [self._padded_tokens[length] for length in batch.lengths]
        tokens = len(batch.tokens) + sum(widths) - sum(batch.lengths)
        keys = 0
        if self._reads_in_steps:
            keys = self._keys(
                max(batch.positions[i] + n for i, n in zip(batch.offsets, widths, strict=False))
            )
        captured = len(widths) == 1 and tokens in self.captured_widths and keys <= CAPTURED_KEYS[-1]
        # A captured pass scores all its tokens, so that one graph serves for each number of them.
        num_logits = tokens if captured else self._padded_logits[len(batch.logit_indices) or 1]
        num_logits = max(num_logits, self._least_logits)
        span = self.slots.span(min(batch.slots), max(batch.slots))
        return Shape(span, self.slots.sides[batch.slots[0]], tokens, max(widths), num_logits, keys, captured)

    def open(self, shape: Shape, device: Device, inputs: Types, bind_states: Callable[[Any], None]) -> Step:
        def bind_cache(binding: Any) -> None:
            self.slots.bind(binding, shape.span, shape.side)
            bind_states(binding)

        return _ContiguousStep(shape, device.bind(inputs, shape.num_logits, bind_cache, shape.captured), self)

    def warm_up(self, rehearse: Rehearse) -> None:
        """On CUDA, run the widest pass, which sizes the arena, and capture each graph that may be needed."""
        if not self.provider.own_stream:
            return
        widest = min(self.max_batch_tokens, self.context_length)
        batches = [self.scratch_batch(0, 0, widest, min(widest, self.max_logits))]
        if self._has_experts:  # their kernels are tuned for each power of two when it first comes
            batches += [self.scratch_batch(0, 0, 1 << n, 1) for n in reversed(range(widest.bit_length()))]
        starts = [0, min(CAPTURED_KEYS[0], self.context_length - 1)] if self._reads_in_steps else [0]
        for slot, start, width in itertools.product(range(self.slots.count), starts, self.captured_widths):
            # The cache holds zeros, which serve as a past.
            batches.append(self.scratch_batch(slot, start, min(width, self.max_batch_tokens), 1))
        for batch in batches:
            rehearse(self.shape_of(batch), batch)
        for slot in range(self.slots.count):
            self.storage.release(slot, has_nan=False)

    def close(self) -> None:
        self.slots.close()

    def _keys(self, length: int) -> int:
        """How much of the cache an in-place graph reads in a pass that reaches this length."""
        steps = (keys for keys in CAPTURED_KEYS if keys >= length)
        return min(next(steps, length + -length % CAPTURED_KEYS[0]), self._capacity)


class _ContiguousStep(RaggedStep):
    _layout: ContiguousLayout

    def __init__(self, shape: Shape, buffers: Pass, layout: ContiguousLayout) -> None:
        super().__init__(shape, buffers, layout)
        buffers.arrays["key_positions"][:] = np.arange(shape.keys)
        self._total_length = self.view("total_sequence_length")
        self._past_length = self.view("past_length")

    def write(self, batch: ForwardBatch) -> None:
        layout = self._layout
        span = self.shape.span
        for slot, table, first, length in zip(
            batch.slots, batch.block_tables, batch.offsets, batch.lengths, strict=False
        ):
            layout.storage.before_write(slot, table, batch.positions[first], batch.positions[first] + length)
        ends = self.write_tokens(batch, [slot - span.start for slot in batch.slots])
        for slot in span if len(span) > len(ends) else ():
            # An in-place graph also writes an idle slot's padding cells, after the length that it is told.
            if slot not in batch.slots:
                ends.append(max(1, min(layout.storage.extent(slot), layout.context_length)))
                self._last_positions[slot - span.start] = ends[-1] - 1
        self._total_length[0] = max(layout.least_total_length, *ends)
        self._past_length[0] = batch.positions[0]

    def launched(self, batch: ForwardBatch) -> None:
        self._layout.slots.flip(batch.slots[0])
