"""Each part of a decoder as a node of specdec's own domain."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from specdec.backend.kernels import DOMAIN
from specdec_export.graph.attention import AttentionInputs, FusedAttention, Normalize
from specdec_export.graph.builder import Graph
from specdec_export.graph.kernel.fallback import add_fallbacks
from specdec_export.graph.kernel.folding import fold
from specdec_export.graph.kernel.inputs import LinearInputs
from specdec_export.graph.kernel.panels import Panels, float_panels, in_panel_order, quantized_panels
from specdec_export.graph.operators import norm_weights
from specdec_export.graph.weights.floats import FloatWeights
from specdec_export.plan.builds import Build, FloatName
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.parts import Attention, Embedding, FeedForward, Linear, Norm


class KernelOperators:
    """Implements `Operators` of graph/operators.py."""

    def __init__(self, graph: Graph, build: Build, quantizer: Quantizer, cache: FloatName) -> None:
        self._graph, self._build, self._quantizer = graph, build, quantizer
        self._stored: dict[str, list[str]] = {}
        self.attend: Callable[[Attention, str], str] = _KernelAttention(graph, cache, self.normalize)

    def embedding(self, embedding: Embedding, ids: str) -> str:
        graph, size = self._graph, embedding.shape[1]
        if embedding.tied_to:
            stored = self._store(embedding.tied_to, gated=False)
        elif self._build.precision == "fp16":
            stored = self._write(embedding.name, float_panels(embedding.weight(), np.float16, gated=False))
        else:
            return FloatWeights(graph).embedding(embedding, ids)
        return graph.op("Embedding", ids, *stored, domain=DOMAIN, output_size=size)

    def linear(self, linear: Linear, x: str) -> str:
        return self._linear(linear, x, gated=False)

    def up_projection(self, part: FeedForward, x: str) -> str:
        return self._linear(part.up, x, gated=part.gated, activation=part.activation)

    def normalize(self, norm: Norm, x: str) -> str:
        weights = norm_weights(self._graph, norm)
        return self._graph.op(
            "Norm", x, *weights, domain=DOMAIN, epsilon=norm.epsilon, centred=int(norm.centred)
        )

    def add_and_normalize(self, norm: Norm, x: str, skip: str) -> Sequence[str]:
        total = self._graph.op("Add", x, skip)
        return self.normalize(norm, total), total

    def reduce_logits(self, logits: str, inverse_temperature: str, count: int) -> Sequence[str]:
        return self._graph.ops("ReduceLogits", logits, inverse_temperature, outputs=[True] * 3, domain=DOMAIN)

    def finish(self) -> None:
        fold(self._graph.proto)
        add_fallbacks(self._graph)

    def _linear(self, linear: Linear, x: str, *, gated: bool, **attributes: Any) -> str:
        graph, (rows, columns) = self._graph, linear.shape
        inputs = LinearInputs(x, *self._store(linear, gated=gated))
        if linear.bias:
            bias = in_panel_order(linear.bias(), gated=gated)
            inputs = inputs._replace(bias=graph.weight(f"{linear.name}.bias", bias))
        sizes = {"input_size": columns, "output_size": rows // 2 if gated else rows}
        return graph.op("Linear", *inputs, domain=DOMAIN, gated=int(gated), **sizes, **attributes)

    def _store(self, linear: Linear, *, gated: bool) -> list[str]:
        if linear.name not in self._stored:
            build, weight = self._build, linear.weight()
            if build.quantized:
                conditioner, rounded, bits = self._quantizer.round_for_kernel(linear, weight, build)
                panels = quantized_panels(weight, conditioner, rounded, bits, gated=gated)
            else:
                panels = float_panels(weight, build.float_type, gated=gated)
            self._stored[linear.name] = self._write(linear.name, panels)
        return self._stored[linear.name]

    def _write(self, name: str, panels: Panels) -> list[str]:
        arrays = panels._asdict().items()
        return [
            "" if array is None else self._graph.weight(f"{name}.{kind}", array) for kind, array in arrays
        ]


class _KernelAttention(FusedAttention):
    """specdec's Attention operator in place of GroupQueryAttention. It takes the same inputs."""

    def __init__(self, graph: Graph, cache: FloatName, normalize: Normalize) -> None:
        super().__init__(graph, cache, normalize, ragged=True)
        self._table_type = graph.dtype

    def _attend(self, part: Attention, inputs: AttentionInputs) -> Sequence[str]:
        return self.graph.ops(
            "Attention",
            *inputs,
            outputs=[True] * 3,
            domain=DOMAIN,
            heads=part.heads,
            scale=part.scale,
            window=part.window,
            softcap=float(part.softcap) if part.softcap else None,
        )
