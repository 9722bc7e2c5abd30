"""Each part of a decoder in ONNX Runtime's own operators: fused ones, or standard ONNX alone."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from specdec.model import TOP_CANDIDATES
from specdec_export.graph.attention import FusedAttention, StandardAttention
from specdec_export.graph.builder import CONTRIB, Graph
from specdec_export.graph.experts import builtin_experts
from specdec_export.graph.recurrent import RecurrentLayers
from specdec_export.graph.weights.base import Weights
from specdec_export.graph.weights.floats import FloatWeights
from specdec_export.plan.builds import Build, FloatName
from specdec_export.trace.parts import (
    Activation,
    Attention,
    Embedding,
    Experts,
    FeedForward,
    Linear,
    Norm,
    Recurrent,
)


class Operators(Protocol):
    """Adds one provider's nodes for each kind of part. Values are [T, ...], and of `graph.dtype`."""

    attend: Callable[[Attention, str], str]

    def embedding(self, embedding: Embedding, ids: str) -> str:
        """Look up `ids`. The caller applies `embedding.scale`."""

    def linear(self, linear: Linear, x: str) -> str: ...

    def logits(self, lm_head: Linear, x: str, index: str) -> str:
        """The LM head's output in float32, for the rows of `x` that `index` lists."""

    def up_projection(self, part: FeedForward, x: str) -> str:
        """The MLP up to its down projection: the up projection, the activation and any gate."""

    def experts(self, part: Experts, x: str, router_logits: str) -> str:
        """The weighted sum of each token's chosen experts, without any shared one."""

    def recur(self, part: Recurrent, projected: str) -> str:
        """A recurrent layer between its two projections."""

    def normalize(self, norm: Norm, x: str) -> str: ...

    def add_and_normalize(self, norm: Norm, x: str, skip: str) -> Sequence[str]:
        """norm(x + skip) and x + skip."""

    def reduce_logits(self, logits: str, inverse_temperature: str, vocab_size: int) -> Sequence[str]:
        """The top candidates of each row, their ids, and the softmax denominator."""

    def finish(self) -> None:
        """Called after the last node."""


class BuiltinOperators:
    """Implements `Operators`. Without `fused`, it uses no operator outside standard ONNX."""

    def __init__(
        self, graph: Graph, build: Build, weights: Weights, cache: FloatName, *, fused: bool, ragged: bool
    ) -> None:
        self._graph, self._build, self._weights, self._fused = graph, build, weights, fused
        self.attend: Callable[[Attention, str], str] = (
            FusedAttention(graph, cache, self.normalize, ragged=ragged)
            if fused
            else StandardAttention(graph, self.normalize)
        )

    def recur(self, part: Recurrent, projected: str) -> str:
        return RecurrentLayers(self._graph, self.normalize)(part, projected)

    def embedding(self, embedding: Embedding, ids: str) -> str:
        return self._weights.embedding(embedding, ids)

    def linear(self, linear: Linear, x: str) -> str:
        weights = FloatWeights(self._graph) if linear.role == "router" else self._weights
        return weights.linear(linear, x)

    def logits(self, lm_head: Linear, x: str, index: str) -> str:
        graph = self._graph
        return graph.cast(self.linear(lm_head, graph.op("Gather", x, index)), graph.dtype, np.float32)

    def experts(self, part: Experts, x: str, router_logits: str) -> str:
        return builtin_experts(self._graph, self._build, part, x, router_logits)

    def up_projection(self, part: FeedForward, x: str) -> str:
        up = self.linear(part.up, x)
        if part.gated:
            return self._gated(part, up)
        return self._activate(part, up)

    def _activate(self, part: FeedForward, x: str) -> str:
        coefficients = part.coefficients().tolist() if part.coefficients else []
        return activate(self._graph, part.activation, x, fused=self._fused, coefficients=coefficients)

    def _gated(self, part: FeedForward, gate_and_up: str) -> str:
        graph = self._graph
        gate, up = graph.split(gate_and_up, *[part.down.shape[1]] * 2)
        return graph.op("Mul", self._activate(part, gate), up)

    def normalize(self, norm: Norm, x: str) -> str:
        weights = norm_weights(self._graph, norm)
        return normalize(self._graph, x, weights, norm.epsilon, centred=norm.centred, fused=self._fused)

    def add_and_normalize(self, norm: Norm, x: str, skip: str) -> Sequence[str]:
        graph = self._graph
        if not self._fused:
            total = graph.op("Add", x, skip)
            return self.normalize(norm, total), total
        kind = "SkipLayerNormalization" if norm.centred else "SkipSimplifiedLayerNormalization"
        outputs = [True, False, False, True]
        return graph.ops(
            kind, x, skip, *norm_weights(graph, norm), outputs=outputs, domain=CONTRIB, epsilon=norm.epsilon
        )

    def reduce_logits(self, logits: str, inverse_temperature: str, vocab_size: int) -> Sequence[str]:
        in_halves = self._build.provider == "cuda"
        return reduce_logits(self._graph, logits, inverse_temperature, vocab_size, in_halves=in_halves)

    def finish(self) -> None:
        pass


def normalize(
    graph: Graph, x: str, weights: Sequence[str], epsilon: float, *, centred: bool, fused: bool
) -> str:
    if centred or fused:
        kind = "LayerNormalization" if centred else "SimplifiedLayerNormalization"
        return graph.op(kind, x, *weights, axis=-1, epsilon=epsilon, stash_type=1)
    x = graph.cast(x, graph.dtype, np.float32)  # squares overflow fp16
    mean = graph.op("ReduceMean", graph.op("Mul", x, x), graph.constant([-1]))
    root = graph.op("Sqrt", graph.op("Add", mean, graph.constant(epsilon, np.float32)))
    return graph.op("Mul", graph.cast(graph.op("Div", x, root), np.float32, graph.dtype), *weights)


def reduce_logits(
    graph: Graph, logits: str, inverse_temperature: str, vocab_size: int, *, in_halves: bool = False
) -> list[str]:
    """`in_halves` sums the softmax denominator in a way that gives the same bits in every run on CUDA."""
    count = graph.constant([min(TOP_CANDIDATES, vocab_size)])
    top, ids = graph.ops("TopK", logits, count, outputs=[True, True], axis=-1)
    shifted = graph.op("Sub", logits, graph.op("Gather", top, graph.constant([0], np.int32), axis=1))
    terms = graph.op("Exp", graph.op("Mul", shifted, inverse_temperature))
    if in_halves:
        denominator = _sum_in_halves(graph, terms, vocab_size)
    else:
        denominator = graph.op("ReduceSum", terms, graph.constant([1]))
    return [top, graph.cast(ids, np.int64, np.int32), denominator]


def _sum_in_halves(graph: Graph, terms: str, size: int) -> str:
    """[R, size] -> [R, 1].

    CUDA's ReduceSum adds up a lone row with atomic adds, in an order that varies from run to run. For several
    rows it has a kernel with a fixed order, so each row becomes two.
    """
    if size % 2:
        terms = graph.op("Pad", terms, graph.constant([0, 0, 0, 1]))
    halves = graph.op("ReduceSum", graph.reshape(terms, -1, (size + 1) // 2), graph.constant([1]))
    return graph.op("Add", *graph.split(graph.reshape(halves, -1, 2), 1, 1))


def activate(
    graph: Graph, activation: Activation, x: str, *, fused: bool, coefficients: Sequence[float] = ()
) -> str:
    """`coefficients` are xIELU's."""
    match activation:
        case "silu" if fused:
            return graph.op("QuickGelu", x, domain=CONTRIB, alpha=1.0)  # x * sigmoid(alpha * x)
        case "silu":
            return graph.op("Mul", x, graph.op("Sigmoid", x))
        case "gelu":
            return graph.op("Gelu", x, domain=CONTRIB if fused else "")
        case "gelu_tanh" if fused:
            return graph.op("FastGelu", x, domain=CONTRIB)
        case "gelu_tanh":
            return graph.op("Gelu", x, approximate="tanh")
        case "relu":
            return graph.op("Relu", x)
        case "relu2":
            positive = graph.op("Relu", x)
            return graph.op("Mul", positive, positive)
        case "xielu":
            return _xielu(graph, x, coefficients)


def _xielu(graph: Graph, x: str, coefficients: Sequence[float]) -> str:
    x = graph.cast(x, graph.dtype, np.float32)  # exp(x) - 1 - x is lost in 16 bits
    positive, negative, slope, ceiling, one, zero = (
        graph.constant(n, np.float32) for n in (*coefficients, 1, 0)
    )
    above = graph.op("Mul", graph.op("Mul", x, positive), x)
    curve = graph.op("Sub", graph.op("Exp", graph.op("Min", x, ceiling)), one)
    below = graph.op("Mul", graph.op("Sub", curve, x), negative)
    y = graph.op(
        "Add", graph.op("Where", graph.op("Greater", x, zero), above, below), graph.op("Mul", x, slope)
    )
    return graph.cast(y, np.float32, graph.dtype)


def norm_weights(graph: Graph, norm: Norm) -> list[str]:
    readers = {"weight": norm.weight, "bias": norm.bias}
    return [
        graph.weight(f"{norm.name}.{kind}", read().astype(graph.dtype))
        for kind, read in readers.items()
        if read
    ]
