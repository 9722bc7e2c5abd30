"""Attention and its cache, in the two forms that docs/bundle.md describes.

Both take the packed projection [T, query + key + value] and return [T, query].
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from specdec_export.graph.builder import CONTRIB, Graph
from specdec_export.trace.parts import Attention, Norm, Rotary

Normalize = Callable[[Norm, str], str]


class AttentionBase:
    """What all forms share: the cache's inputs and outputs, and the norms and RoPE on queries and keys."""

    def __init__(self, graph: Graph, slots: int | str, dtype: DTypeLike, normalize: Normalize) -> None:
        self.graph = graph
        self._normalize = normalize
        self.dtype = np.dtype(dtype)
        """The type of the cache."""
        self._slots = slots
        self._tables: dict[tuple[str, DTypeLike], list[str]] = {}
        self._angles: dict[str, list[str]] = {}

    def _past(self, part: Attention, side: str) -> str:
        return self.graph.input(f"past_key_values.{part.layer}.{side}", self.dtype, self._shape(part))

    def _present(self, part: Attention, side: str, value: str) -> str:
        return self.graph.output(f"present.{part.layer}.{side}", value, self.dtype, self._shape(part))

    def _shape(self, part: Attention) -> list[int | str]:
        return [self._slots, part.kv_heads, "capacity", part.head_size]

    @staticmethod
    def _split_rotary(part: Attention) -> tuple[Rotary | None, Rotary | None]:
        """The RoPE to apply (inside, before) the fused operator, which needs sizes in multiples of 16."""
        rotary = part.rotary
        return (rotary, None) if rotary and part.head_size % 16 == rotary.size % 16 == 0 else (None, rotary)

    @staticmethod
    def _attributes(part: Attention) -> dict[str, Any]:
        """The attributes that GroupQueryAttention and PagedAttention have in common."""
        return {
            "num_heads": part.heads,
            "kv_num_heads": part.kv_heads,
            "scale": part.scale,
            "local_window_size": part.window,
            "softcap": float(part.softcap) if part.softcap else None,
        }

    def _unpack(self, part: Attention, qkv: str, rotary: Rotary | None) -> list[str]:
        """Split into query, key and value, and apply any norms and `rotary` to the first two."""
        query, key, value = self.graph.split(qkv, *part.sizes)
        return [
            self._prepare(query, part.heads, part.head_size, part.query_norm, rotary),
            self._prepare(key, part.kv_heads, part.head_size, part.key_norm, rotary),
            value,
        ]

    def _prepare(self, x: str, heads: int, head_size: int, norm: Norm | None, rotary: Rotary | None) -> str:
        graph = self.graph
        if norm:  # over each head, or over all of them together
            x = self._normalize(norm, graph.reshape(x, -1, norm.size))
        if rotary:
            x = self._rotate(graph.reshape(x, -1, heads, head_size), head_size, rotary)
        return graph.reshape(x, -1, heads * head_size) if norm or rotary else x

    def _rotate(self, x: str, head_size: int, rotary: Rotary) -> str:
        """Apply RoPE to [T, heads, head size]."""
        graph, half = self.graph, rotary.size // 2
        if rotary.name not in self._angles:
            positions = graph.reshape(graph.input("position_ids", np.int32, [1, "tokens"]), -1, 1)
            self._angles[rotary.name] = [
                graph.op("Gather", t, positions) for t in self._rotary_tables(rotary, graph.dtype)
            ]
        cos, sin = self._angles[rotary.name]  # [T, 1, half]
        a, b, *unrotated = graph.split(x, *filter(None, (half, half, head_size - rotary.size)))
        first = graph.op("Sub", graph.op("Mul", a, cos), graph.op("Mul", b, sin))
        second = graph.op("Add", graph.op("Mul", b, cos), graph.op("Mul", a, sin))
        return graph.op("Concat", first, second, *unrotated, axis=-1)

    def _rotary_tables(self, rotary: Rotary, dtype: DTypeLike) -> list[str]:
        if (rotary.name, dtype) not in self._tables:
            self._tables[rotary.name, dtype] = [
                self.graph.weight(f"{rotary.name}.{name}", table.astype(dtype))
                for name, table in zip(("cos", "sin"), rotary.tables(), strict=True)
            ]
        return self._tables[rotary.name, dtype]


class AttentionInputs(NamedTuple):
    """The values that one layer's fused attention reads. "" is one left out.

    The operator takes a padded batch of B slots by S cells. `spread_index` gives the token of each cell, and
    `cell_of_token` is its inverse.
    """

    qkv: str
    past_key: str
    past_value: str
    seqlens_k: str
    total_sequence_length: str
    query_seqlens: str = ""
    spread_index: str = ""
    cell_of_token: str = ""
    cos: str = ""
    sin: str = ""


def grouped_query_attention(
    graph: Graph, inputs: AttentionInputs, cache: DTypeLike, head_size: int, **attributes: Any
) -> list[str]:
    """The attention output [T, query], and the keys and values after the pass."""
    heads, kv_heads = attributes["num_heads"], attributes["kv_num_heads"]
    qkv = graph.cast(inputs.qkv, graph.dtype, cache)  # the operator has one type for all
    if inputs.spread_index:
        batch = graph.op("Gather", qkv, inputs.spread_index)
    else:
        batch = graph.reshape(qkv, 1, -1, (heads + 2 * kv_heads) * head_size)
    attended, key, value = graph.ops(
        "GroupQueryAttention",
        batch,  # [B, S, query + key + value]
        *["", ""],  # key and value are packed in
        inputs.past_key,
        inputs.past_value,
        inputs.seqlens_k,
        inputs.total_sequence_length,
        inputs.cos,
        inputs.sin,
        *[""] * 7,  # inputs 9 to 15: positions, bias, sinks, cache scales, fused norms
        inputs.query_seqlens,
        outputs=[True] * 3,
        domain=CONTRIB,
        do_rotary=int(bool(inputs.cos)),
        **attributes,
    )
    cells = graph.reshape(attended, -1, heads * head_size)  # [B * S, query]
    tokens = graph.op("Gather", cells, inputs.cell_of_token) if inputs.cell_of_token else cells
    return [graph.cast(tokens, cache, graph.dtype), key, value]


class FusedAttention(AttentionBase):
    """GroupQueryAttention, which writes the cache in place."""

    def __init__(self, graph: Graph, cache: DTypeLike, normalize: Normalize, *, ragged: bool) -> None:
        super().__init__(graph, "slots" if ragged else 1, cache, normalize)
        self._ragged = ragged
        self._table_type = self.dtype

    def __call__(self, part: Attention, qkv: str) -> str:
        graph, (fused_rotary, separate_rotary) = self.graph, self._split_rotary(part)
        if part.query_norm or part.key_norm or separate_rotary:
            qkv = graph.op("Concat", *self._unpack(part, qkv, separate_rotary), axis=-1)
        inputs = AttentionInputs(
            qkv,
            self._past(part, "key"),
            self._past(part, "value"),
            graph.input("seqlens_k", np.int32, [self._slots]),
            graph.input("total_sequence_length", np.int32, [1]),
            *self._batch_inputs,
            *(self._rotary_tables(fused_rotary, self._table_type) if fused_rotary else []),
        )
        attended, key, value = self._attend(part, inputs)
        self._present(part, "key", key)
        self._present(part, "value", value)
        return attended

    def _attend(self, part: Attention, inputs: AttentionInputs) -> Sequence[str]:
        return grouped_query_attention(
            self.graph, inputs, self.dtype, part.head_size, **self._attributes(part)
        )

    @cached_property
    def _batch_inputs(self) -> list[str]:
        graph = self.graph
        if not self._ragged:
            return ["", "", ""]
        return [
            graph.input("query_seqlens", np.int32, ["slots"]),
            graph.input("spread_index", np.int32, ["slots", "width"]),
            graph.reshape(graph.input("gather_index", np.int32, [1, "tokens"]), -1),
        ]


class StandardAttention(AttentionBase):
    """Standard operators over a cache of fixed capacity, whose unused end is masked."""

    def __init__(self, graph: Graph, normalize: Normalize) -> None:
        super().__init__(graph, 1, graph.dtype, normalize)
        self._masks: dict[int | None, str] = {}
        self._scatter_indices = ""

    def __call__(self, part: Attention, qkv: str) -> str:
        graph, size = self.graph, part.head_size
        query, key, value = self._unpack(part, qkv, part.rotary)
        keys, values = self._store(part, "key", key), self._store(part, "value", value)
        # The queries are scaled rather than the scores, which could overflow fp16.
        query = graph.op("Mul", query, graph.constant(part.scale, graph.dtype))
        query = graph.reshape(query, -1, part.kv_heads, part.heads // part.kv_heads, size)
        query = graph.op("Transpose", query, perm=[1, 2, 0, 3])  # [kv heads, group, T, head size]
        scores = graph.op("MatMul", query, graph.op("Transpose", keys, perm=[0, 1, 3, 2]))
        if part.softcap:
            cap = graph.constant(part.softcap, graph.dtype)
            scores = graph.op("Mul", graph.op("Tanh", graph.op("Div", scores, cap)), cap)
        scores = graph.op("Where", self._mask(part), scores, graph.constant(-60000.0, graph.dtype))
        attended = graph.op("MatMul", graph.op("Softmax", scores, axis=-1), values)
        return graph.reshape(graph.op("Transpose", attended, perm=[2, 0, 1, 3]), -1, part.sizes[0])

    def _store(self, part: Attention, side: str, new: str) -> str:
        """Scatter [T, key] into the cache, and return that as [kv heads, 1, capacity, head size]."""
        graph, heads, size = self.graph, part.kv_heads, part.head_size
        if not self._scatter_indices:  # [1, kv heads, T, head size]
            self._scatter_indices = graph.op(
                "Add", self._positions, graph.constant(np.zeros((1, heads, 1, size)), np.int32)
            )
        new = graph.op("Transpose", graph.reshape(new, 1, -1, heads, size), perm=[0, 2, 1, 3])
        cache = graph.op("ScatterElements", self._past(part, side), self._scatter_indices, new, axis=2)
        return graph.reshape(self._present(part, side, cache), heads, 1, -1, size)

    def _mask(self, part: Attention) -> str:
        """[T, capacity]: whether a token may attend to a position in the cache."""
        graph = self.graph
        if part.window not in self._masks:
            distance = graph.op("Sub", self._positions, self._arange_like(self._past(part, "key"), axis=2))
            mask = graph.op("Greater", distance, graph.constant(-1, np.int32))
            if part.window:
                mask = graph.op(
                    "And", mask, graph.op("Less", distance, graph.constant(part.window, np.int32))
                )
            self._masks[part.window] = mask
        return self._masks[part.window]

    @cached_property
    def _positions(self) -> str:
        """[T, 1]. `position_ids` would not do: they are clamped to the context, and padding may pass it."""
        graph = self.graph
        offsets = graph.reshape(self._arange_like("input_ids", axis=1), -1, 1)
        return graph.op("Add", offsets, graph.input("past_length", np.int32, [1]))

    def _arange_like(self, value: str, axis: int) -> str:
        """0, 1, 2, ... for each index of one axis."""
        graph = self.graph
        length = graph.cast(
            graph.op("Gather", graph.op("Shape", value), graph.constant(axis)), np.int64, np.int32
        )
        return graph.op("Range", graph.constant(0, np.int32), length, graph.constant(1, np.int32))
