"""One shape of pass over a cache of slots: where its rows go in the graph's inputs."""

import functools
import struct
from collections.abc import Callable, Sequence

import numpy as np

from specdec.backend.graph import Shape
from specdec.backend.runner import Pass
from specdec.bundle import MAX_STEP
from specdec.model import Row

COUNTING = np.arange(MAX_STEP + 1, dtype=np.int32)
_LARGEST = float(np.finfo(np.float32).max)


def inverse(temperature: float) -> float:
    return min(1 / temperature, _LARGEST)  # infinity would make 0 * inf of the top logit


class Step:
    def __init__(self, shape: Shape, buffers: Pass) -> None:
        self.shape, self.run, self.arrays = shape, buffers.run, buffers.arrays
        self.arrays["key_positions"][:] = np.arange(shape.keys)
        self.layout: object = None
        """What `arrange` was last called for: rounds repeat, so most passes need not call it."""

        # A pass sweeps the processor's caches, and these touch far less code than NumPy's assignments.
        self.ids = self._view("input_ids")
        self.positions = self._view("position_ids")
        self.last_positions = self._view("seqlens_k")
        self.total_length = self._view("total_sequence_length")
        self.past_length = self._view("past_length")
        self.write_tokens: Callable[..., None]

    def arrange(self, rows: Sequence[Row], widths: Sequence[int]) -> None:
        """Write the inputs that depend only on slots, sizes and temperatures. `widths` are padded."""
        arrays, widest = self.arrays, self.shape.widest
        for name in ("query_seqlens", "spread_index"):
            arrays[name].fill(0)
        index, heat = arrays["logit_index"], arrays["inverse_temperature"]
        offset = num_logits = 0
        for row, width in zip(rows, widths, strict=True):
            batch, end = row.slot - self.shape.span.start, offset + len(row.tokens)
            arrays["query_seqlens"][batch] = width
            arrays["spread_index"][batch, :width] = COUNTING[offset : offset + width]
            arrays["gather_index"][0, offset : offset + width] = COUNTING[:width] + batch * widest
            index[num_logits : num_logits + row.num_logits] = COUNTING[end - row.num_logits : end]
            heat[num_logits : num_logits + row.num_logits + len(row.alternatives)] = inverse(row.temperature)
            offset, num_logits = offset + width, num_logits + row.num_logits
            for position, _ in row.alternatives:  # it names the cell of the token that it stands in for
                arrays["gather_index"][0, offset] = batch * widest + position - row.start
                index[num_logits] = offset
                offset, num_logits = offset + 1, num_logits + 1
        index[num_logits:], heat[num_logits:] = 0, 1
        # The padding is token 0. It follows the real tokens, so none of them attends to it.
        packer = struct.Struct(
            "".join(
                f"{len(row.tokens)}I{4 * (width - len(row.tokens))}x{len(row.alternatives)}I"
                for row, width in zip(rows, widths, strict=True)
            )
        )
        self.write_tokens = functools.partial(packer.pack_into, self.ids, 0)

    def _view(self, name: str) -> memoryview:
        return self.arrays[name].reshape(-1).data
