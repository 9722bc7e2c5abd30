"""CUDA's second graph, with a paged cache and the fused operators that only CUDA has.

It shares its weights with the first, which the CPU can run too. Both are built together: wherever they
differ, the nodes of both are added, and each graph then keeps those that its outputs need.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from specdec.bundle import BLOCK_SIZE
from specdec_export.graph.attention import AttentionBase, Normalize
from specdec_export.graph.builder import CONTRIB, Graph
from specdec_export.graph.operators import BuiltinOperators, norm_weights
from specdec_export.graph.weights.base import Weights
from specdec_export.plan.builds import Build, FloatName
from specdec_export.trace.parts import Attention, FeedForward


class PagedOperators(BuiltinOperators):
    """Writes the fused graph as its base class does, and the paged graph beside it."""

    def __init__(
        self, graph: Graph, build: Build, weights: Weights, cache: FloatName, file: str, *, ragged: bool
    ) -> None:
        """`file` names the paged graph. `ragged` concerns the fused one: a paged graph always is."""
        super().__init__(graph, build, weights, cache, fused=True, ragged=ragged)
        self._file = file
        self._contiguous = self.attend
        self._paged = PagedAttention(graph, self.normalize)
        self.attend = self._attend_in_both_graphs
        self._substitutes: dict[str, str] = {}  # values of the first graph -> what the second reads instead

    def finish(self) -> None:
        graph = self._graph
        graph.extra_graphs[self._file] = self._paged_graph()
        first = [value.name for value in graph.proto.output if not value.name.startswith("present_blocks.")]
        graph.proto = _extract(graph.proto, first, {})

    def _paged_graph(self) -> onnx.GraphProto:
        proto = self._graph.proto
        outputs = [value.name for value in proto.output if not value.name.startswith("present.")]
        return _extract(proto, outputs, self._substitutes)

    def _attend_in_both_graphs(self, part: Attention, qkv: str) -> str:
        attended = self._contiguous(part, qkv)
        self._substitutes[attended] = self._paged(part, qkv)
        return attended

    def _gated(self, part: FeedForward, gate_and_up: str) -> str:
        gated = super()._gated(part, gate_and_up)
        if part.activation == "silu":
            self._substitutes[gated] = self._graph.op("SwiGLU", gate_and_up, domain=CONTRIB)
        return gated


class PagedInputs(NamedTuple):
    """What one layer's paged attention reads, apart from the batch's layout. "" is a value left out."""

    qkv: str
    keys: str
    values: str
    block_table: str
    cos: str
    sin: str
    sinks: str
    query_norm: str = ""
    key_norm: str = ""


class PagedAttention(AttentionBase):
    """ONNX Runtime's operator of that name. It takes the sequences concatenated, with no padding."""

    def __init__(self, graph: Graph, normalize: Normalize) -> None:
        super().__init__(graph, "blocks", graph.dtype, normalize)

    def __call__(self, part: Attention, qkv: str) -> str:
        graph = self.graph
        fused_rotary, separate_rotary = self._split_rotary(part)
        unpacks = separate_rotary or self._must_unpack(part)
        norms = [] if unpacks else self._fusable_norms(part)
        prepared = qkv
        if unpacks or ((part.query_norm or part.key_norm) and not norms):
            prepared = graph.op("Concat", *self._unpack(part, qkv, separate_rotary), axis=-1)
        shape: list[int | str] = ["blocks", BLOCK_SIZE, part.kv_heads, part.head_size]
        sides = [f"{part.layer}.{side}" for side in ("key", "value")]
        keys, values = (graph.input(f"past_blocks.{side}", self.dtype, shape) for side in sides)
        table = graph.input("block_table", np.int32, ["rows", "blocks_in_a_row"])
        cos, sin = self._rotary_tables(fused_rotary, self.dtype) if fused_rotary else ["", ""]
        inputs = PagedInputs(prepared, keys, values, table, cos, sin, self._sinks(part, self.dtype), *norms)
        attended, *presents = self._attend(part, qkv, inputs)
        for side, present in zip(sides, presents, strict=True):
            graph.output(f"present_blocks.{side}", present, self.dtype, shape)
        return attended

    def _attend(self, part: Attention, projected: str, inputs: PagedInputs) -> list[str]:
        """The attention output, and the blocks after the pass. `inputs.qkv` was made of `projected`."""
        graph = self.graph
        return graph.ops(
            "PagedAttention",
            inputs.qkv,
            *["", ""],  # key and value are packed in
            inputs.keys,
            inputs.values,
            graph.input("row_offsets", np.int32, ["rows + 1"]),
            graph.input("past_lengths", np.int32, ["rows"]),
            inputs.block_table,
            inputs.cos,
            inputs.sin,
            "",  # slot mapping
            inputs.sinks,
            inputs.query_norm,
            inputs.key_norm,
            *["", ""],  # cache scales
            graph.input("attention_bounds", np.int32, [3]),
            outputs=[True] * 3,
            domain=CONTRIB,
            do_rotary=int(bool(inputs.cos)),
            qk_norm_epsilon=part.query_norm.epsilon if inputs.query_norm and part.query_norm else None,
            is_causal=None if part.causal else 0,
            **self._attributes(part),
        )

    def _fusable_norms(self, part: Attention) -> list[str]:
        """The weights of the query's and the key's norm, if both are the operator's RMSNorm of one head."""
        query, key = part.query_norm, part.key_norm
        if not (query and key) or query.epsilon != key.epsilon:
            return []
        if any(norm.centred or norm.bias or norm.size != part.head_size for norm in (query, key)):
            return []
        return [*norm_weights(self.graph, query), *norm_weights(self.graph, key)]


def _extract(
    graph: onnx.GraphProto, outputs: Sequence[str], substitutes: Mapping[str, str]
) -> onnx.GraphProto:
    """The part of `graph` that computes `outputs`, with some values read in place of others.

    Of several nodes that compute one value, the last is taken.
    """
    needed = set(outputs)
    nodes = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(copy := onnx.NodeProto())
            copy.CopyFrom(node)
            copy.input[:] = [substitutes.get(name, name) for name in node.input]
            needed.difference_update(copy.output)
            needed.update(filter(None, copy.input))
    return onnx.helper.make_graph(
        nodes[::-1],
        graph.name,
        [value for value in graph.input if value.name in needed],
        [value for value in graph.output if value.name in outputs],
        [tensor for tensor in graph.initializer if tensor.name in needed],
    )
