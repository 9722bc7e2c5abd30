"""What the CPU kernel's graph shares with the contiguous ones: a ragged batch, given as cells.

The tokens of a pass lie end to end. Attention sees them as a padded batch of [rows, widest] cells:
`spread_index` names the token of each cell, and `gather_index` the cell of each token.
"""

import dataclasses
from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from specdec.backend.devices.base import Pass
from specdec.backend.graph import Shape
from specdec.backend.layouts.base import Layout, Step
from specdec.backend.padding import Padding
from specdec.backend.providers import CAPTURED_WIDTHS, Provider
from specdec.backend.settings import MAX_LOGITS
from specdec.model import ForwardBatch

RULES = (Padding(), Padding(least=2), Padding(multiple=2), Padding(multiple=4))
_DEVICE_LOGITS = (*CAPTURED_WIDTHS, 32, MAX_LOGITS)  # each has its own buffer of logits


class RaggedLayout(Layout):
    """Each sequence is padded on its own."""

    _lone_token_differs = False
    """A pass of one token is known to round differently, so no padding that allows one is tried."""

    def __init__(self, provider: Provider, context_length: int, max_sequences: int) -> None:
        self.provider = provider
        self.context_length = context_length
        self._max_sequences = max_sequences
        self.set_padding(Padding())

    def set_padding(self, padding: Padding) -> None:
        self.padding = padding
        self._padded_tokens = padding.table(self.provider.max_batch_tokens, self.captured_widths)
        self._padded_logits = padding.table(MAX_LOGITS, () if self.provider.on_host else _DEVICE_LOGITS)
        self.max_batch_tokens = len(self._padded_tokens) - 1
        self.max_logits = min(len(self._padded_logits) - 1, self.max_batch_tokens)
        self.max_batch_sequences = 1 if padding.fixed or padding.alone else self._max_sequences

    def paddings_to_try(self, force: bool) -> Iterator[Padding]:
        rules = [rule for rule in RULES if rule(1) > 1 or not self._lone_token_differs]
        yield from rules
        if force:
            yield from (dataclasses.replace(rule, alone=True) for rule in rules)
            yield Padding(least=self.provider.fixed_width, fixed=True)

    def padded(self, num_tokens: int) -> int:
        fits = num_tokens <= self.max_batch_tokens
        return self._padded_tokens[num_tokens] if fits else self.padding(num_tokens)


class RaggedStep(Step):
    def __init__(self, shape: Shape, buffers: Pass, layout: RaggedLayout) -> None:
        super().__init__(shape, buffers)
        self._layout = layout
        self._widest = shape.widest
        self._tokens = self.view("input_ids")
        self._positions = self.view("position_ids")
        self._last_positions = self.view("seqlens_k")
        self._arranged_for: object = None
        self._widths: list[int] = []

    def write_tokens(self, batch: ForwardBatch, rows: Sequence[int]) -> list[int]:
        """Put each sequence in its row. Returns the position after each, padding included."""
        # Rounds repeat, so most passes differ from the last of their shape only in tokens and positions.
        key = (rows, batch.lengths, batch.offsets, batch.logit_indices, batch.inverse_temperatures)
        if key != self._arranged_for:
            self._arrange(batch, rows)
            self._arranged_for = key
        if len(batch.tokens) == len(self._tokens):
            self._tokens[:] = batch.tokens
            self._positions[:] = batch.positions
        else:
            self._write_padded(batch)
        ends = []
        for row, first, width in zip(rows, batch.offsets, self._widths, strict=False):
            ends.append(batch.positions[first] + width)
            self._last_positions[row] = ends[-1] - 1
        return ends

    def _write_padded(self, batch: ForwardBatch) -> None:
        """The padding is token 0. It follows the real tokens, so none of them attends to it."""
        last = self._layout.context_length - 1  # a learned position past the context has no embedding
        for (first, end), offset, width in zip(
            pairwise(batch.offsets), self.offsets, self._widths, strict=True
        ):
            start = batch.positions[first]
            padding = range(start + end - first, start + width)
            self._tokens[offset : offset + width] = batch.tokens[first:end] + array("i", [0] * len(padding))
            positions = batch.positions[first:end] + array("i", [min(position, last) for position in padding])
            self._positions[offset : offset + width] = positions

    def _arrange(self, batch: ForwardBatch, rows: Sequence[int]) -> None:
        """Write the inputs that depend only on rows, sizes and temperatures."""
        arrays = self.buffers.arrays
        self._widths = [self._layout.padded(length) for length in batch.lengths]
        arrays["query_seqlens"].fill(0)
        arrays["spread_index"].fill(0)
        offsets = []
        cells: list[int] = []  # of each token of the pass
        places: list[int] = []  # of each token of the batch, in the pass
        for row, (first, end), length, width in zip(
            rows, pairwise(batch.offsets), batch.lengths, self._widths, strict=True
        ):
            offset = len(cells)
            offsets.append(offset)
            arrays["query_seqlens"][row] = width
            arrays["spread_index"][row, :width] = np.arange(offset, offset + width)
            cells += range(row * self._widest, row * self._widest + width)
            places += range(offset, offset + length)
            # A branch token has no cell. The kernel finds it through its parent.
            places += range(len(cells), len(cells) + end - first - length)
            cells += [cells[offset]] * (end - first - length)
        self.offsets = offsets
        arrays["gather_index"][0] = cells
        unused = len(arrays["logit_index"]) - len(batch.logit_indices)
        arrays["logit_index"][:] = [places[index] for index in batch.logit_indices] + [0] * unused
        arrays["inverse_temperature"][:, 0] = [*batch.inverse_temperatures, *[1] * unused]
