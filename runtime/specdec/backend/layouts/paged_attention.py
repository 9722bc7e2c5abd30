"""The paged cache on CUDA, as ONNX Runtime's PagedAttention reads it."""

import itertools
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from specdec.backend.devices.base import Device, Memory, Pass
from specdec.backend.graph import BLOCK_TABLE, PagedShape, Types
from specdec.backend.layouts.base import Rehearse, Step
from specdec.backend.layouts.paged_cuda import (
    LONGEST_DRAFT,
    NO_SEQUENCES,
    PagedCudaLayout,
    PagedCudaStep,
    next_of,
)
from specdec.backend.padding import Padding
from specdec.backend.settings import LoadSettings
from specdec.bundle import BLOCK_SIZE, CacheShape, ModelEntry
from specdec.model import SCRATCH_BLOCK, ForwardBatch, blocks_for

WIDTHS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
"""A pass is padded to the next of these numbers of tokens. Each costs some tenths of a second at load."""
PREFILL_WIDTHS = (64, 128, 192, 256)
NARROW = 8
"""A pass of more tokens fills the GPU by itself, so it needs fewer shapes for short contexts."""
TIMED_CONTEXT = 4096


class PagedAttentionLayout(PagedCudaLayout):
    """A pass is shown to the operator in one of two ways. In both, padding goes to the scratch block.

    By token: each token is a row of its own, with its sequence's block table. The operator stores all new
    keys before it attends, so a token still sees those before it. Only such rows reach the kernels that
    share a long context out over the whole GPU, so this is for decoding.

    By sequence: each sequence is a row, and the padding is one more. One kernel then serves every pass, and
    reads a token's context in one order whatever surrounds it. This is for prefills, for repeatable bits,
    and for a head whose tokens see the later ones of their block.
    """

    name = "paged, for PagedAttention"

    def __init__(
        self,
        memory: Memory,
        cache: CacheShape,
        entry: ModelEntry,
        settings: LoadSettings,
        causal: bool = True,
    ) -> None:
        super().__init__(memory, cache, entry, settings, causal)
        self.drafts_by_token = causal and settings.drafts_by_token is not False
        """Whether a pass with draft tokens goes by token, as one with a token for each sequence does."""
        self._causal = causal
        self._bounds = context_bounds(self.context_length)
        self.set_padding(Padding())

    def set_padding(self, padding: Padding) -> None:
        """Under a ladder of sizes, every pass goes by sequence."""
        self.padding = padding
        self.max_batch_tokens = (padding.ladder or WIDTHS)[-1]
        self.max_logits = min(self._settings.max_logits(paged=True), self.max_batch_tokens)
        by_token = self._causal and not padding.ladder
        self._token_widths = [width for width in WIDTHS if by_token and width <= self.max_logits]
        self._sequence_widths = padding.ladder or (PREFILL_WIDTHS if self.drafts_by_token else WIDTHS[1:])
        self._list_captured_widths()

    def shape_of(self, batch: ForwardBatch) -> PagedShape:
        tokens = len(batch.tokens)
        span = self._span_of(batch)
        is_decoding = max(batch.lengths) <= (LONGEST_DRAFT if self.drafts_by_token else 1)
        if is_decoding and self._token_widths and tokens <= self.max_logits:
            return self._by_token(next_of(self._token_widths, tokens), max(batch.positions) + 1, span)
        width = next_of(self._sequence_widths, tokens)
        return self._by_sequence(width, len(batch.slots) == 1 and len(batch.logit_indices) <= 1, span)

    def open(
        self, shape: PagedShape, device: Device, inputs: Types, bind_states: Callable[[Any], None]
    ) -> Step:
        buffers = self._bind(shape, device, inputs, bind_states)
        return (_TokenStep if shape.by_token else _SequenceStep)(shape, buffers)

    def warm_up(self, rehearse: Rehearse) -> None:
        """Time the choices that depend on the card, and run every shape that is left on padding alone."""
        # The widest pass comes first, so that all others fit in its scratch memory.
        rehearse(self._by_sequence(self.max_batch_tokens, False, self._spans[-1]), NO_SEQUENCES)
        if self._token_widths and self._settings.drafts_by_token is None:
            self._choose_shapes(rehearse)
        by_sequence = itertools.product(self._sequence_widths, (False, True), self._spans)
        by_token = itertools.product(self._token_widths, self._bounds, self._spans)
        shapes = [
            *itertools.starmap(self._by_sequence, by_sequence),
            *itertools.starmap(self._by_token, by_token),
        ]
        for shape in dict.fromkeys(shapes):
            rehearse(shape, NO_SEQUENCES)

    def _choose_shapes(self, rehearse: Rehearse) -> None:
        def seconds(shape: PagedShape, batch: ForwardBatch) -> float:
            """The best of some runs, of which the first also captures."""
            times = []
            for _ in range(6):
                start = time.perf_counter()
                rehearse(shape, batch)
                times.append(time.perf_counter() - start)
            return min(times)

        # cuDNN, on Hopper, reads a context once for all the heads that share it. Flash attention does not.
        span = self._spans[0]
        length = min(self.context_length, TIMED_CONTEXT)
        draft = self.scratch_batch(0, max(0, length - NARROW), min(length, NARROW), 0)
        by_token = seconds(self._by_token(NARROW, length, span), draft)
        self.drafts_by_token = by_token < seconds(self._by_sequence(NARROW, False, span), draft)
        self.set_padding(self.padding)
        # Some quantised kernels take longer for one token than for two.
        one, two = (seconds(self._by_token(width, 1, span), NO_SEQUENCES) for width in self._token_widths[:2])
        if two < 0.97 * one:
            del self._token_widths[0]
            self._list_captured_widths()

    def _list_captured_widths(self) -> None:
        widths = {*self._token_widths, *self._sequence_widths}
        self.captured_widths = tuple(sorted(widths)) if self._settings.graph_capture else ()

    def _by_token(self, width: int, longest: int, span: range) -> PagedShape:
        """For passes whose longest sequence has about this length."""
        bounds = self._bounds if width <= NARROW else self._bounds[2:] or self._bounds[-1:]
        index = bisect_left(bounds, longest)
        attention_bounds = (1, bounds[index], bounds[index - 1] + 1 if index else 1)
        table_width = blocks_for(bounds[index], BLOCK_SIZE)
        return PagedShape(
            width, width, table_width, width, attention_bounds, True, span, self._settings.graph_capture
        )

    def _by_sequence(self, width: int, lone: bool, span: range) -> PagedShape:
        """A `lone` prefill has a shape of its own, since idle rows and unused logits cost a little."""
        lone = lone and width > LONGEST_DRAFT and not self.padding.ladder
        rows = 1 + (1 if lone else min(width, self.max_batch_sequences))
        num_logits = 1 if lone else min(width, self.max_logits)
        attention_bounds = (width, max(self.context_length, width), 0)
        table_width = blocks_for(self.context_length, BLOCK_SIZE)
        return PagedShape(
            width, rows, table_width, num_logits, attention_bounds, False, span, self._settings.graph_capture
        )


class _PagedStep(PagedCudaStep):
    def __init__(self, shape: PagedShape, buffers: Pass) -> None:
        super().__init__(shape, buffers)
        buffers.arrays["attention_bounds"][:] = shape.attention_bounds
        self._past_lengths = self.view("past_lengths")
        self._table = buffers.arrays[BLOCK_TABLE]
        self._table_width = shape.table_width

    def _write_table(self, rows: slice, blocks: Sequence[int]) -> None:
        """What lies in a row after its sequence's blocks is never read."""
        blocks = blocks[: self._table_width]
        self._table[rows, : len(blocks)] = blocks


class _TokenStep(_PagedStep):
    def __init__(self, shape: PagedShape, buffers: Pass) -> None:
        super().__init__(shape, buffers)
        buffers.arrays["row_offsets"][:] = np.arange(shape.rows + 1)

    def write(self, batch: ForwardBatch) -> None:
        self._write_tokens(batch)
        self._past_lengths[:] = self._positions
        for (first, end), blocks in zip(itertools.pairwise(batch.offsets), batch.block_tables, strict=True):
            self._write_table(slice(first, end), blocks)
        self._table[len(batch.tokens) :, 0] = SCRATCH_BLOCK


class _SequenceStep(_PagedStep):
    def write(self, batch: ForwardBatch) -> None:
        self._write_tokens(batch)
        arrays = self.buffers.arrays
        count = len(batch.slots)
        for row, blocks in enumerate(batch.block_tables):
            self._past_lengths[row] = batch.positions[batch.offsets[row]]
            self._write_table(slice(row, row + 1), blocks)
        arrays["row_offsets"][: count + 1] = batch.offsets
        arrays["row_offsets"][count + 1 :] = len(self._tokens)
        arrays["past_lengths"][count:] = 0
        self._table[count:, 0] = SCRATCH_BLOCK


def context_bounds(context: int) -> list[int]:
    """Decoding is captured for contexts up to each of these, since attention shares out its work by them."""
    bounds = [2 * BLOCK_SIZE]
    while bounds[-1] < context:
        bounds.append(4 * bounds[-1])
    return [*bounds[:-1], context]
