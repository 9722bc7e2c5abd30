"""Attention over a ragged batch, with a cache that TensorRT updates in place.

It is spelt out as two MatMuls and a Softmax, which TensorRT fuses into one kernel where it has one.
ONNX's Attention operator would fail the build where it has none, as in fp32, and cannot cap scores there.
"""

from functools import cached_property

import numpy as np

from specdec_export.graph.attention import MASKED, AttentionBase, Normalize
from specdec_export.graph.builder import Graph
from specdec_export.trace.parts import Attention


class InPlaceAttention(AttentionBase):
    """Attention on a padded batch: B slots, one for each sequence, of S cells, each a new token or padding.

    It reads the first L positions of the cache, where L is the size of `key_positions`. Every slot writes all
    S cells into the cache, and its padding as zeros.
    """

    def __init__(self, graph: Graph, normalize: Normalize) -> None:
        super().__init__(graph, "slots", graph.dtype, normalize)
        self._masks: dict[tuple[int | None, int], str] = {}

    def __call__(self, part: Attention, qkv: str) -> str:
        graph, size = self.graph, part.head_size
        query, key, value = self._unpack(part, qkv, part.rotary)
        keys, values = self._store(part, "key", key), self._store(part, "value", value)
        # The queries are scaled rather than the scores, which could overflow fp16.
        query = graph.op("Mul", query, graph.constant(part.scale, graph.dtype))
        # The heads that share a key head become further rows of it, so no key is repeated.
        query = graph.reshape(self._pad_to_batch(query, part.heads, size), 0, part.kv_heads, -1, size)
        scores = graph.op("MatMul", query, graph.op("Transpose", keys, perm=[0, 1, 3, 2]))
        if part.softcap:
            cap = graph.constant(part.softcap, graph.dtype)
            scores = graph.op("Mul", graph.op("Tanh", graph.op("Div", scores, cap)), cap)
        scores = graph.op("Where", self._mask(part), scores, graph.constant(MASKED, graph.dtype))
        attended = graph.op("MatMul", graph.op("Softmax", scores, axis=-1), values)
        attended = graph.op("Transpose", graph.reshape(attended, 0, part.heads, -1, size), perm=[0, 2, 1, 3])
        return graph.op("Gather", graph.reshape(attended, -1, part.sizes[0]), self._cell_of_token)

    def _pad_to_batch(self, x: str, heads: int, head_size: int) -> str:
        """[T, heads * head size] -> [B, heads, S, head size]."""
        graph = self.graph
        cells = graph.op("Gather", graph.reshape(x, -1, heads, head_size), self._token_of_cell)
        return graph.op("Transpose", cells, perm=[0, 2, 1, 3])

    def _store(self, part: Attention, side: str, new: str) -> str:
        """Write [T, key] into the cache, and return its first L positions: [B, kv heads, L, head size]."""
        graph = self.graph
        new = self._pad_to_batch(new, part.kv_heads, part.head_size)
        # A padding cell repeats token 0, which may be another request's. A mask would not stop its NaN.
        new = graph.op("Where", self._is_token, new, graph.constant(0, graph.dtype))
        cache = graph.op("TensorScatter", self._past(part, side), new, self._write_indices)
        cache = self._present(part, side, cache)
        return graph.op("Slice", cache, graph.constant([0]), self._key_count, graph.constant([2]))

    def _mask(self, part: Attention) -> str:
        """[B, 1, group * S, L]: whether a row of the scores may attend to a position."""
        graph, group = self.graph, part.heads // part.kv_heads
        if (part.window, group) not in self._masks:
            positions = graph.op("Add", graph.reshape(self._starts, -1, 1, 1, 1), self._offsets)
            distance = graph.op("Sub", graph.op("Concat", *[positions] * group, axis=2), self._key_positions)
            mask = graph.op("Greater", distance, graph.constant(-1, np.int32))
            if part.window:
                mask = graph.op(
                    "And", mask, graph.op("Less", distance, graph.constant(part.window, np.int32))
                )
            self._masks[part.window, group] = mask
        return self._masks[part.window, group]

    @cached_property
    def _starts(self) -> str:
        """[B]: the position of each slot's first cell."""
        graph = self.graph
        ends = graph.op("Add", graph.input("seqlens_k", np.int32, ["slots"]), graph.constant(1, np.int32))
        return graph.op("Sub", ends, self._widths)

    @cached_property
    def _write_indices(self) -> str:
        return self.graph.cast(self._starts, np.int32, np.int64)

    @cached_property
    def _offsets(self) -> str:
        """[S, 1]: 0, 1, 2, ..."""
        graph = self.graph
        width = graph.op("Gather", graph.op("Shape", self._token_of_cell), graph.constant(1))
        counted = graph.op("Range", graph.constant(0), width, graph.constant(1))
        return graph.reshape(graph.cast(counted, np.int64, np.int32), -1, 1)

    @cached_property
    def _is_token(self) -> str:
        """[B, 1, S, 1]: whether a cell holds a token, and not padding."""
        return self.graph.op("Less", self._offsets, self.graph.reshape(self._widths, -1, 1, 1, 1))

    @cached_property
    def _key_count(self) -> str:
        """L, taken from a shape. The host would have to read an input's value, which prevents CUDA graphs."""
        return self.graph.op("Shape", self._key_positions)

    @cached_property
    def _cell_of_token(self) -> str:
        return self.graph.reshape(self.graph.input("gather_index", np.int32, [1, "tokens"]), -1)

    @property
    def _token_of_cell(self) -> str:
        return self.graph.input("spread_index", np.int32, ["slots", "width"])

    @property
    def _widths(self) -> str:
        return self.graph.input("query_seqlens", np.int32, ["slots"])

    @property
    def _key_positions(self) -> str:
        return self.graph.input("key_positions", np.int32, ["keys"])
