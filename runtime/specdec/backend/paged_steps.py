"""The two ways to show a pass to PagedAttention. In both, padding is written to the scratch block."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specdec.backend.blocks import SCRATCH, BlockTables
from specdec.backend.runner import Pass
from specdec.backend.step import COUNTING, inverse
from specdec.model import Row

Ints = NDArray[np.int32]


class _PagedStep:
    def __init__(self, buffers: Pass, tables: BlockTables, positions: Ints) -> None:
        """`positions` counts through the context."""
        arrays, self.run = buffers.arrays, buffers.run
        self._ids, self._positions = arrays["input_ids"][0], arrays["position_ids"][0]
        self._offsets, self._past = arrays["row_offsets"], arrays["past_lengths"]
        self._index, self._heat = arrays["logit_index"], arrays["inverse_temperature"]
        self._table, self._bounds = arrays["block_table"], arrays["attention_bounds"]
        self._tables, self._counting = tables.array[:, : self._table.shape[1]], positions

    def _write_tokens(self, rows: Sequence[Row]) -> int:
        """Returns how many there are."""
        offset = scored = 0
        for _, start, tokens, num_logits, temperature, _ in rows:
            end = offset + len(tokens)
            self._ids[offset:end] = tokens
            self._positions[offset:end] = self._counting[start : start + end - offset]
            self._index[scored : scored + num_logits] = COUNTING[end - num_logits : end]
            self._heat[scored : scored + num_logits] = inverse(temperature)
            offset, scored = end, scored + num_logits
        return offset


class TokenStep(_PagedStep):
    """Each token is a row of its own, with its sequence's block table. This is for decoding.

    The operator stores all new keys before it attends, so a token still sees those before it in the pass.
    Only rows of one token reach the kernels that share a long context out over the whole GPU.
    """

    def __init__(self, buffers: Pass, tables: BlockTables, positions: Ints, contexts: range) -> None:
        """It serves the passes whose longest sequence has a length in `contexts`."""
        super().__init__(buffers, tables, positions)
        self._offsets[:] = COUNTING[: len(self._offsets)]
        self._bounds[:] = 1, contexts[-1], contexts[0]
        self._used, self._blocks = len(self._ids), tables
        self._lone_layout: object = None
        self._views = self._ids.data, self._positions.data, self._past.data

    def write(self, rows: Sequence[Row]) -> None:
        layout = None
        if len(rows) == 1:  # a lone request's passes repeat, and differ only in tokens and positions
            slot, start, tokens, num_logits, temperature, _ = rows[0]
            layout = slot, len(tokens), num_logits, temperature, self._blocks.changes
            if layout == self._lone_layout:
                ids, positions, past = self._views  # far quicker than NumPy's assignments
                for index, token in enumerate(tokens):
                    ids[index], positions[index], past[index] = token, start + index, start + index
                return
        self._lone_layout = layout
        used, offset = self._write_tokens(rows), 0
        for row in rows:
            end = offset + len(row.tokens)
            self._table[offset:end], offset = self._tables[row.slot], end
        if used < self._used:
            self._positions[used:], self._table[used:] = 0, SCRATCH
        self._past[:], self._used = self._positions, used


class RowStep(_PagedStep):
    """Each sequence is a row, and the padding is one more. This is for prefills, and for repeatable bits.

    One kernel then serves every pass, and reads a token's context in one order whatever surrounds it.
    """

    def __init__(self, buffers: Pass, tables: BlockTables, positions: Ints) -> None:
        super().__init__(buffers, tables, positions)
        self._bounds[:] = len(self._ids), max(len(positions), len(self._ids)), 0

    def write(self, rows: Sequence[Row]) -> None:
        self._positions[self._write_tokens(rows) :] = 0
        offset, count = 0, len(rows)
        for index, row in enumerate(rows):
            offset += len(row.tokens)
            self._offsets[index + 1], self._past[index] = offset, row.start
            self._table[index] = self._tables[row.slot]
        self._offsets[count + 1 :], self._past[count:], self._table[count:] = len(self._ids), 0, SCRATCH
