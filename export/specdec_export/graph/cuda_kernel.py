"""CUDA's third graph: the paged one in specdec's own operators. docs/cuda-kernel.md describes them.

It is built together with the other two, and reads their weights. Wherever an operator of ours can compute a
value, its node is added as a replacement. Whatever has no replacement stays ONNX Runtime's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from specdec.backend.kernels import DOMAIN
from specdec_export.graph.builder import Graph
from specdec_export.graph.cuda_fallback import add_fallbacks
from specdec_export.graph.kernel.folding import fold
from specdec_export.graph.kernel.inputs import LinearInputs
from specdec_export.graph.paged import PagedAttention, PagedInputs, PagedOperators
from specdec_export.graph.weights.base import Weights
from specdec_export.graph.weights.floats import stored_bias
from specdec_export.plan.builds import Build, FloatName
from specdec_export.trace.parts import Attention, Embedding, FeedForward, Linear, Norm

_STEP = 64
"""A product, or a quantised embedding, needs a multiple of this many columns."""
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
"""Those that our Linear operator computes."""
_VECTOR = 8
"""A norm, or an embedding in floats, needs a multiple of this many."""


def can_attend(part: Attention) -> bool:
    """Whether our Attention operator runs this layer. A model gets the graph only if it runs them all."""
    return part.head_size % 16 == 0 and part.head_size <= 256 and not part.chunk


class CudaKernelOperators(PagedOperators):
    """Writes the fused and the paged graph as its base class does, and the third beside them."""

    def __init__(
        self,
        graph: Graph,
        build: Build,
        weights: Weights,
        cache: FloatName,
        paged_file: str,
        kernel_file: str,
        *,
        ragged: bool,
    ) -> None:
        super().__init__(graph, build, weights, cache, paged_file, ragged=ragged)
        self._kernel_file = kernel_file
        self._paged = _KernelAttention(graph, self.normalize)
        self._largest_norm_weights: dict[str, float] = {}  # by the name of the tensor

    def embedding(self, embedding: Embedding, ids: str) -> str:
        rows = super().embedding(embedding, ids)
        matrix, size = self._weights.matrix(embedding), embedding.shape[1]
        if matrix and size % (_STEP if matrix.scales else _VECTOR) == 0:
            self._look_up(rows, size, ids, matrix.values, matrix.scales)
        return rows

    def linear(self, linear: Linear, x: str) -> str:
        y = super().linear(linear, x)
        self._multiply(y, "Linear", linear, x)
        return y

    def logits(self, lm_head: Linear, x: str, index: str) -> str:
        graph, size = self._graph, lm_head.shape[1]
        selected = graph.op("Gather", x, index)
        if size % _VECTOR == 0:
            self._look_up(selected, size, index, x)
        logits = graph.cast(super().linear(lm_head, selected), graph.dtype, np.float32)
        self._multiply(logits, "Logits", lm_head, selected)
        return logits

    def up_projection(self, part: FeedForward, x: str) -> str:
        y = super().up_projection(part, x)
        if part.activation in _ACTIVATIONS:  # any other stays in built-in operators, after our product
            in_paged_graph = self._substitutes.get(y, y)
            self._multiply(in_paged_graph, "Linear", part.up, x, gated=part.gated, activation=part.activation)
        return y

    def normalize(self, norm: Norm, x: str) -> str:
        y = super().normalize(norm, x)
        if norm.size % _VECTOR == 0:
            _, *weights = self._graph.proto.node[-1].input
            self._normalize(y, norm, x, weights)
        return y

    def add_and_normalize(self, norm: Norm, x: str, skip: str) -> Sequence[str]:
        y, total = super().add_and_normalize(norm, x, skip)
        if norm.size % _VECTOR == 0:
            _, _, *weights = self._graph.proto.node[-1].input
            self._graph.replace([total], "Add", x, skip)
            self._normalize(y, norm, total, weights)
        return y, total

    def reduce_logits(self, logits: str, inverse_temperature: str, vocab_size: int) -> Sequence[str]:
        results = super().reduce_logits(logits, inverse_temperature, vocab_size)
        _replace_with_scratch(self._graph, results, "ReduceLogits", logits, inverse_temperature)
        return results

    def finish(self) -> None:
        graph = self._graph
        ours = self._paged_graph()  # with the replacements, since they come after what they replace
        fold(ours, _takes_norm)
        for node in ours.node:
            if node.op_type == "Linear" and (weight := LinearInputs(*node.input).norm_weight):
                largest = self._largest_norm_weights[weight]
                node.attribute.append(onnx.helper.make_attribute("largest_norm_weight", largest))
        add_fallbacks(graph, ours)
        graph.extra_graphs[self._kernel_file] = ours
        for index in reversed(range(len(graph.proto.node))):
            if graph.proto.node[index].name in graph.replacements:
                del graph.proto.node[index]
        super().finish()

    def _look_up(self, rows: str, size: int, ids: str, values: str, scales: str = "") -> None:
        self._graph.replace([rows], "Embedding", ids, values, scales, domain=DOMAIN, output_size=size)

    def _multiply(
        self, y: str, kind: str, linear: Linear, x: str, *, gated: bool = False, activation: str | None = None
    ) -> None:
        graph, matrix, (rows, columns) = self._graph, self._weights.matrix(linear), linear.shape
        if matrix and columns % _STEP == 0:
            inputs = LinearInputs(x, *matrix)._replace(bias=stored_bias(graph, linear))
            sizes = {"input_size": columns, "output_size": rows // 2 if gated else rows}
            _replace_with_scratch(graph, [y], kind, *inputs, **sizes, gated=int(gated), activation=activation)

    def _normalize(self, y: str, norm: Norm, x: str, weights: Sequence[str]) -> None:
        graph, centred = self._graph, 1 if norm.centred else None
        graph.replace([y], "Norm", x, *weights, domain=DOMAIN, epsilon=norm.epsilon, centred=centred)
        self._largest_norm_weights[weights[0]] = float(np.abs(norm.weight().astype(graph.dtype)).max())


class _KernelAttention(PagedAttention):
    """Adds specdec's Attention as the replacement of each PagedAttention."""

    def _attend(self, part: Attention, projected: str, inputs: PagedInputs) -> list[str]:
        graph, results = self.graph, super()._attend(part, projected, inputs)
        if part.rotary and not (part.query_norm or part.key_norm or self._must_unpack(part)):
            # Ours rotates any number of channels, where ONNX Runtime's may need nodes before it.
            cos, sin = self._rotary_tables(part.rotary, self.dtype)
            inputs = inputs._replace(qkv=projected, cos=cos, sin=sin)
        _replace_with_scratch(
            graph,
            results,
            "Attention",
            inputs.qkv,
            inputs.keys,
            inputs.values,
            graph.input("position_ids", np.int32, [1, "tokens"]),
            graph.input("cells", np.int32, ["tokens"]),
            graph.input("parents", np.int32, ["tokens"]),
            graph.input("runs", np.int32, ["runs", 4]),
            inputs.block_table,
            inputs.cos,
            inputs.sin,
            inputs.sinks,
            inputs.query_norm,
            inputs.key_norm,
            heads=part.heads,
            scale=float(part.scale),
            window=part.window,
            softcap=float(part.softcap) if part.softcap else None,
            bidirectional=None if part.causal else 1,
            epsilon=part.query_norm.epsilon if inputs.query_norm and part.query_norm else None,
        )
        return results


def _replace_with_scratch(
    graph: Graph, values: Sequence[str], kind: str, *inputs: str, **attributes: Any
) -> None:
    """For an operator whose last output is its working memory, which no node reads."""
    graph.replace(values, kind, *inputs, outputs=[True] * (len(values) + 1), domain=DOMAIN, **attributes)


def _takes_norm(product: onnx.NodeProto, norm: onnx.NodeProto) -> bool:
    """A Linear without outliers can compute an RMSNorm without a bias."""
    has_bias, is_centred = len(norm.input) > 2, any(a.name == "centred" for a in norm.attribute)
    return not (has_bias or is_centred or LinearInputs(*product.input).outliers)
