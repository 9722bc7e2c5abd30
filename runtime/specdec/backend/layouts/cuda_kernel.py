"""The paged cache as specdec's CUDA kernel reads it.

Its attention is told where each token's key goes, and which runs of tokens follow one another. No shape
depends on the length of a context, so one captured graph for each width serves all.
"""

import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from specdec.backend.devices.base import Device, Memory
from specdec.backend.devices.blocks import stacked
from specdec.backend.devices.cuda import CudaPass
from specdec.backend.graph import BLOCK_TABLE, PARENTS, RUN_FIELDS, CudaKernelShape, Types
from specdec.backend.layouts.base import Move, Rehearse, Step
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

WIDTHS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""A pass is padded to the next of these numbers of tokens."""
NO_FORK = (1 << 31) - 1
"""The fork of a run that lies on its sequence's cached chain."""


class CudaKernelLayout(PagedCudaLayout):
    name = "paged, for the CUDA kernel"

    def __init__(
        self,
        memory: Memory,
        cache: CacheShape,
        entry: ModelEntry,
        settings: LoadSettings,
        causal: bool = True,
    ) -> None:
        super().__init__(memory, cache, entry, settings, causal)
        self.max_branch_tokens = BLOCK_SIZE if causal else 0
        self._stacks = stacked(self._blocks.buffers)
        self.set_padding(Padding())

    def set_padding(self, padding: Padding) -> None:
        """Only a graph that also has built-in operators needs a ladder of sizes."""
        self.padding = padding
        self._widths = padding.ladder or WIDTHS
        self.max_batch_tokens = self._widths[-1]
        self.max_logits = min(self._settings.max_logits(paged=True), self.max_batch_tokens)
        self.captured_widths = self._widths if self._settings.graph_capture else ()
        # The widest pass comes first, so that all others fit in its scratch memory.
        keys = itertools.product(reversed(self._widths), (False, True), reversed(self._spans))
        self._shapes = {key: self._shape(*key) for key in keys}

    def shape_of(self, batch: ForwardBatch) -> CudaKernelShape:
        tokens = len(batch.tokens)
        lone = batch.lengths[0] == tokens and len(batch.logit_indices) <= 1
        return self._shapes[next_of(self._widths, tokens), lone, self._span_of(batch)]

    def open(
        self, shape: CudaKernelShape, device: Device, inputs: Types, bind_states: Callable[[Any], None]
    ) -> Step:
        # The table comes last, so that an upload can leave its idle rows out.
        inputs = dict(sorted(inputs.items(), key=lambda item: item[0] == BLOCK_TABLE))
        buffers = self._bind(shape, device, inputs, bind_states)
        assert isinstance(buffers, CudaPass)
        return _Step(shape, buffers)

    def keep(self, batch: ForwardBatch, moves: Sequence[Move]) -> None:
        """Branch token t lies in cell t of the scratch block. One copy moves a run of them in all layers."""
        runs: list[list[int]] = []
        for token, cell in moves:
            if runs and token - runs[-1][0] == cell - runs[-1][1] == runs[-1][2]:
                runs[-1][2] += 1
            else:
                runs.append([token, cell, 1])
        for token, cell, count in runs:
            for address, block_bytes, tensors, pitch in self._stacks:
                size = block_bytes // BLOCK_SIZE
                source = address + (SCRATCH_BLOCK * BLOCK_SIZE + token) * size
                self._blocks.memory.copy_strided(
                    address + cell * size, pitch, source, pitch, count * size, tensors
                )

    def warm_up(self, rehearse: Rehearse) -> None:
        """Run every shape on padding alone."""
        for shape in dict.fromkeys(self._shapes.values()):
            rehearse(shape, NO_SEQUENCES)

    def _shape(self, width: int, lone: bool, span: range) -> CudaKernelShape:
        """A `lone` prefill has a shape of its own, since logits that nobody wants cost time."""
        lone = lone and width > LONGEST_DRAFT and not self.padding.ladder
        return CudaKernelShape(
            tokens=width,
            runs=1 if lone else width,
            rows=1 if lone else min(width, self.max_batch_sequences),
            table_width=blocks_for(self.context_length, BLOCK_SIZE),
            num_logits=1 if lone else min(width, self.max_logits),
            span=span,
            captured=self._settings.graph_capture,
        )


class _Step(PagedCudaStep):
    def __init__(self, shape: CudaKernelShape, buffers: CudaPass) -> None:
        super().__init__(shape, buffers)
        self._pass = buffers
        self._cells = self.view("cells")
        self._parents = self.view(PARENTS)
        self._runs = self.view("runs")
        self._table = self.view(BLOCK_TABLE)
        self._table_width = shape.table_width
        self._rows = shape.rows
        self._no_parents = memoryview(array("i", [-1] * shape.tokens))
        first = SCRATCH_BLOCK * BLOCK_SIZE
        self._scratch_cells = memoryview(array("i", range(first, first + shape.tokens)))

    def write(self, batch: ForwardBatch) -> None:
        self._write_tokens(batch)
        count = len(batch.tokens)
        self._parents[:count] = batch.parents
        self._parents[count:] = self._no_parents[count:]
        cells = self._cells
        cells[:] = self._scratch_cells
        positions = batch.positions
        width = self._table_width
        runs: list[int] = []
        for row, blocks in enumerate(batch.block_tables):
            first = batch.offsets[row]
            end = first + batch.lengths[row]
            runs += (first, end - first, row, NO_FORK)
            for token in range(first, end):
                position = positions[token]
                cells[token] = blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
            if end < batch.offsets[row + 1]:
                _add_branch_runs(runs, batch, row)
            used = min(len(blocks), width)
            self._table[row * width : row * width + used] = blocks[:used]
        if len(runs) < len(self._runs):
            runs += [0] * RUN_FIELDS
        self._runs[: len(runs)] = array("i", runs)
        idle_rows = self._rows - max(1, len(batch.block_tables))
        self._pass.idle_bytes = idle_rows * width * self._table.itemsize


def _add_branch_runs(runs: list[int], batch: ForwardBatch, row: int) -> None:
    """A run's fork is the position at which its path leaves the trunk."""
    forks: dict[int, int] = {}
    for token in range(batch.offsets[row] + batch.lengths[row], batch.offsets[row + 1]):
        parent = batch.parents[token]
        forks[token] = forks.get(parent, batch.positions[token])
        if parent == token - 1:
            runs[1 - RUN_FIELDS] += 1
        else:
            runs += (token, 1, row, forks[token])
