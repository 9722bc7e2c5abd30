"""Attention and its cache, in the two forms that docs/bundle.md describes.

Both take the packed projection [T, query + key + value] and return [T, query].
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from specdec.backend.graph import ROTARY_POSITIONS
from specdec_export.graph.builder import CONTRIB, Graph
from specdec_export.trace.parts import Attention, Norm, Rotary

Normalize = Callable[[Norm, str], str]

MASKED = -60000.0
"""The score of a hidden key. Finite in fp16, so that a padding cell which sees no key gives no NaN."""


def rotate_pairs(graph: Graph, a: str, b: str, cos: str, sin: str) -> tuple[str, str]:
    """RoPE, where each channel of `a` makes a pair with the same channel of `b`."""
    first = graph.op("Sub", graph.op("Mul", a, cos), graph.op("Mul", b, sin))
    second = graph.op("Add", graph.op("Mul", b, cos), graph.op("Mul", a, sin))
    return first, second


def normalize_heads(graph: Graph, normalize: Normalize, norm: Norm, x: str) -> str:
    """Over each head or group of channels, or over all of them together."""
    x = graph.reshape(x, -1, norm.size)
    if norm.heads == 1:
        return normalize(norm, x)
    # The operators have one weight for all rows, so each head's own is a step of its own.
    unweighted = dataclasses.replace(norm, weight=lambda: np.ones(norm.size, np.float32), heads=1)
    x = graph.reshape(normalize(unweighted, x), -1, norm.heads * norm.size)
    return graph.op("Mul", x, graph.weight(f"{norm.name}.by_head", norm.weight().astype(graph.dtype)))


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
        self._new_entries: dict[
            int, list[str]
        ] = {}  # each layer's keys and values, for those that share them
        self._query_scales = ""

    def _past(self, part: Attention, side: str) -> str:
        return self.graph.input(f"past_key_values.{part.layer}.{side}", self.dtype, self._shape(part, side))

    def _present(self, part: Attention, side: str, value: str) -> str:
        return self.graph.output(f"present.{part.layer}.{side}", value, self.dtype, self._shape(part, side))

    def _shape(self, part: Attention, side: str) -> list[int | str]:
        return [self._slots, part.kv_heads, "capacity", part.head_size if side == "key" else part.value_size]

    @staticmethod
    def _split_rotary(part: Attention) -> tuple[Rotary | None, Rotary | None]:
        """The RoPE to apply (inside, before) the fused operator.

        That needs sizes in multiples of 16, and turns a token by its place in the cache.
        """
        rotary = part.rotary
        is_last = not part.norms_after_rotary
        is_fusable = rotary and is_last and not rotary.axes and part.head_size % 16 == rotary.size % 16 == 0
        return (rotary, None) if is_fusable else (None, rotary)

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
        """Split into query, key and value, and apply any norms, scales and `rotary`."""
        graph, query = self.graph, qkv
        if part.shares is None:
            query, key, value = graph.split(qkv, *part.sizes)
            self._new_entries[part.layer] = [
                self._prepare(part, key, part.kv_heads, part.key_norm, rotary),
                self._prepare(part, value, part.kv_heads, part.value_norm, None),
            ]
        query = self._prepare(part, query, part.heads, part.query_norm, rotary)
        if part.query_scales:
            if not self._query_scales:
                table = graph.weight("query_scales", part.query_scales().astype(graph.dtype))
                positions = graph.reshape(graph.input("position_ids", np.int32, [1, "tokens"]), -1)
                self._query_scales = graph.op("Gather", table, positions)
            query = graph.op("Mul", query, self._query_scales)
        return [query, *self._new_entries[part.layer if part.shares is None else part.shares]]

    @staticmethod
    def _must_unpack(part: Attention) -> bool:
        """Whether the projection needs more than the norms on query and key, which an operator may fuse."""
        has_axes = part.rotary and part.rotary.axes
        by_head = any(norm and norm.heads > 1 for norm in (part.query_norm, part.key_norm))
        return bool(part.value_norm or part.query_scales or has_axes or by_head) or part.shares is not None

    def _sinks(self, part: Attention, dtype: DTypeLike) -> str:
        return (
            self.graph.weight(f"{self.graph.scope}.sinks", part.sinks().astype(dtype)) if part.sinks else ""
        )

    def _prepare(self, part: Attention, x: str, heads: int, norm: Norm | None, rotary: Rotary | None) -> str:
        graph, size = self.graph, part.head_size
        if norm and not part.norms_after_rotary:
            x = normalize_heads(graph, self._normalize, norm, x)
        if rotary:
            x = self._rotate(graph.reshape(x, -1, heads, size), size, rotary)
        if norm and part.norms_after_rotary:
            x = normalize_heads(graph, self._normalize, norm, x)
        return graph.reshape(x, -1, heads * size) if norm or rotary else x

    def _rotate(self, x: str, head_size: int, rotary: Rotary) -> str:
        """Apply RoPE to [T, heads, head size]."""
        graph, half = self.graph, rotary.size // 2
        if rotary.name not in self._angles:
            self._angles[rotary.name] = self._look_up_angles(rotary)
        cos, sin = self._angles[rotary.name]  # [T, 1, half]
        a, b, *unrotated = graph.split(x, *filter(None, (half, half, head_size - rotary.size)))
        return graph.op("Concat", *rotate_pairs(graph, a, b, cos, sin), *unrotated, axis=-1)

    def _look_up_angles(self, rotary: Rotary) -> list[str]:
        graph, half = self.graph, rotary.size // 2
        tables = self._rotary_tables(rotary, graph.dtype)
        if not rotary.axes:
            positions = graph.reshape(graph.input("position_ids", np.int32, [1, "tokens"]), -1, 1)
            return [graph.op("Gather", table, positions) for table in tables]
        positions = graph.input(ROTARY_POSITIONS, np.int32, ["tokens", 3])
        # Each pair of channels has three angles side by side, and takes that of its axis.
        picks = graph.constant([[axis * half + pair for pair, axis in enumerate(rotary.axes)]], np.int32)
        angles = (graph.reshape(graph.op("Gather", table, positions), -1, 3 * half) for table in tables)
        return [graph.op("Gather", each, picks, axis=1) for each in angles]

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
    sinks: str = ""


def grouped_query_attention(
    graph: Graph,
    inputs: AttentionInputs,
    cache: DTypeLike,
    head_size: int,
    chunk: int | None,
    **attributes: Any,
) -> list[str]:
    """The attention output [T, query], and the keys and values after the pass."""
    heads, kv_heads = attributes["num_heads"], attributes["kv_num_heads"]
    qkv = graph.cast(inputs.qkv, graph.dtype, cache)  # the operator has one type for all
    if inputs.spread_index:
        batch = graph.op("Gather", qkv, inputs.spread_index)
    else:
        batch = graph.reshape(qkv, 1, -1, (heads + 2 * kv_heads) * head_size)
    bias = _chunk_bias(graph, inputs, chunk, cache) if chunk else ""
    if attributes.get("causal") == 0 and (window := attributes.pop("local_window_size", None)):
        bias = _window_bias(graph, inputs, window, cache)  # the operator's own window needs `causal`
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
        "",  # positions
        bias,
        inputs.sinks,
        *[""] * 4,  # cache scales, fused norms
        "" if attributes.get("causal") == 0 else inputs.query_seqlens,  # refused together: one row a pass
        outputs=[True] * 3,
        domain=CONTRIB,
        do_rotary=int(bool(inputs.cos)),
        **attributes,
    )
    cells = graph.reshape(attended, -1, heads * head_size)  # [B * S, query]
    tokens = graph.op("Gather", cells, inputs.cell_of_token) if inputs.cell_of_token else cells
    return [graph.cast(tokens, cache, graph.dtype), key, value]


def _chunk_bias(graph: Graph, inputs: AttentionInputs, chunk: int, dtype: DTypeLike) -> str:
    """[B, 1, S, total length]: hides the keys that lie before each cell's chunk."""
    zero, one, size = (graph.constant(number, np.int32) for number in (0, 1, chunk))
    width = graph.op("Gather", graph.op("Shape", inputs.spread_index), graph.constant(1))
    offsets = graph.op("Range", zero, graph.cast(width, np.int64, np.int32), one)
    starts = graph.op("Sub", graph.op("Add", inputs.seqlens_k, one), inputs.query_seqlens)
    positions = graph.op("Add", graph.reshape(starts, -1, 1, 1, 1), graph.reshape(offsets, -1, 1))
    chunk_starts = graph.op("Mul", graph.op("Div", positions, size), size)
    return _hide_before(graph, inputs, chunk_starts, dtype)


def _window_bias(graph: Graph, inputs: AttentionInputs, window: int, dtype: DTypeLike) -> str:
    """[1, 1, T, total length], for a pass of one sequence: hides the keys before each token's window."""
    one = graph.constant(1, np.int32)
    count = graph.cast(
        graph.op("Gather", graph.op("Shape", inputs.qkv), graph.constant(0)), np.int64, np.int32
    )
    to_last = graph.op("Range", graph.op("Sub", one, count), one, one)
    positions = graph.op("Add", graph.reshape(inputs.seqlens_k, 1, 1, 1, 1), graph.reshape(to_last, -1, 1))
    return _hide_before(
        graph, inputs, graph.op("Sub", positions, graph.constant(window - 1, np.int32)), dtype
    )


def _hide_before(graph: Graph, inputs: AttentionInputs, firsts: str, dtype: DTypeLike) -> str:
    zero, one = (graph.constant(number, np.int32) for number in (0, 1))
    # Range and attention both read the total length on the host, so it never goes to the device. After any
    # node in between, CUDA would copy it back and wait, which a captured graph cannot do.
    keys = graph.op("Range", zero, inputs.total_sequence_length, one)
    hidden = graph.op("Less", keys, firsts)
    return graph.op("Where", hidden, graph.constant(MASKED, dtype), graph.constant(0, dtype))


class FusedAttention(AttentionBase):
    """GroupQueryAttention, which writes the cache in place."""

    def __init__(self, graph: Graph, cache: DTypeLike, normalize: Normalize, *, ragged: bool) -> None:
        super().__init__(graph, "slots" if ragged else 1, cache, normalize)
        self._ragged = ragged
        self._table_type = self.dtype

    def __call__(self, part: Attention, qkv: str) -> str:
        graph, (fused_rotary, separate_rotary) = self.graph, self._split_rotary(part)
        if part.query_norm or part.key_norm or separate_rotary or self._must_unpack(part):
            qkv = graph.op("Concat", *self._unpack(part, qkv, separate_rotary), axis=-1)
        return self.attend_prepared(part, qkv, fused_rotary)

    def attend_prepared(self, part: Attention, qkv: str, fused_rotary: Rotary | None) -> str:
        """For a projection that needs nothing more than the operator's own RoPE."""
        graph = self.graph
        inputs = AttentionInputs(
            qkv,
            self._past(part, "key"),
            self._past(part, "value"),
            graph.input("seqlens_k", np.int32, [self._slots]),
            graph.input("total_sequence_length", np.int32, [1]),
            *self._batch_inputs,
            *(self._rotary_tables(fused_rotary, self._table_type) if fused_rotary else ["", ""]),
        )._replace(sinks=self._sinks(part, self._table_type))
        attended, key, value = self._attend(part, inputs)
        self._present(part, "key", key)
        self._present(part, "value", value)
        return attended

    def _attend(self, part: Attention, inputs: AttentionInputs) -> Sequence[str]:
        attributes = self._attributes(part) | {"causal": None if part.causal else 0}
        return grouped_query_attention(
            self.graph, inputs, self.dtype, part.head_size, part.chunk, **attributes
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
        scores = graph.op("Where", self._mask(part), scores, graph.constant(MASKED, graph.dtype))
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
