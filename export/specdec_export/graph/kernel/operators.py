"""Each part of a decoder as a node of specdec's own domain."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from specdec.backend.kernels import DOMAIN
from specdec_export.graph.attention import AttentionInputs, FusedAttention, Normalize
from specdec_export.graph.builder import Graph
from specdec_export.graph.kernel.experts import kernel_experts
from specdec_export.graph.kernel.fallback import add_fallbacks
from specdec_export.graph.kernel.folding import fold
from specdec_export.graph.kernel.inputs import XIELU_ATTRIBUTES, LinearInputs
from specdec_export.graph.kernel.panels import (
    Panels,
    float_panels,
    in_panel_order,
    kept_panels,
    quantized_panels,
)
from specdec_export.graph.latent import latent_attention
from specdec_export.graph.operators import norm_weights
from specdec_export.graph.recurrent import RecurrentLayers
from specdec_export.plan.builds import Build, FloatName
from specdec_export.quantize.kept import kernel_integers
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.parts import (
    Array,
    Attention,
    Embedding,
    Experts,
    FeedForward,
    Linear,
    Norm,
    Recurrent,
)


class KernelOperators:
    """Implements `Operators` of graph/operators.py."""

    def __init__(self, graph: Graph, build: Build, quantizer: Quantizer, cache: FloatName) -> None:
        self._graph, self._build, self._quantizer = graph, build, quantizer
        self._stored: dict[str, dict[str, str]] = {}
        self._attention = _KernelAttention(graph, cache, self.normalize)
        self.attend: Callable[[Attention, str], str] = self._attend

    def embedding(self, embedding: Embedding, ids: str) -> str:
        graph, build = self._graph, self._build
        if embedding.tied_to:
            # specdec.Embedding reads only the kernel's own rounding.
            inputs = LinearInputs(ids, **self._store(embedding.tied_to, gated=False, may_keep=False))
            return graph.op("Embedding", *inputs, domain=DOMAIN, output_size=embedding.shape[1])
        # A table of its own stays row by row, so a pass touches only its tokens' pages of the file.
        half = ml_dtypes.bfloat16 if build.trained_in == "bfloat16" else np.float16
        dtype = np.float32 if build.precision == "fp32" else half
        table = graph.weight(f"{embedding.name}.weight", embedding.weight().astype(dtype, copy=False))
        return graph.cast(graph.op("Gather", table, ids), dtype, np.float32)

    def linear(self, linear: Linear, x: str) -> str:
        return self._linear(linear, x, gated=False)

    def logits(self, lm_head: Linear, x: str, index: str) -> str:
        return self.linear(lm_head, self._graph.op("Gather", x, index))

    def up_projection(self, part: FeedForward, x: str) -> str:
        values = part.coefficients().tolist() if part.coefficients else []
        coefficients = dict(zip(XIELU_ATTRIBUTES, values, strict=False))
        return self._linear(part.up, x, gated=part.gated, activation=part.activation, **coefficients)

    def recur(self, part: Recurrent, projected: str) -> str:
        return RecurrentLayers(self._graph, self.normalize, kernel=True)(part, projected)

    def experts(self, part: Experts, x: str, router_logits: str) -> str:
        return kernel_experts(self._graph, self._build, self._quantizer, part, x, router_logits)

    def normalize(self, norm: Norm, x: str) -> str:
        weights = norm_weights(self._graph, norm)
        return self._graph.op(
            "Norm", x, *weights, domain=DOMAIN, epsilon=norm.epsilon, centred=int(norm.centred)
        )

    def add_and_normalize(self, norm: Norm, x: str, skip: str) -> Sequence[str]:
        total = self._graph.op("Add", x, skip)
        return self.normalize(norm, total), total

    def reduce_logits(self, logits: str, inverse_temperature: str, vocab_size: int) -> Sequence[str]:
        return self._graph.ops("ReduceLogits", logits, inverse_temperature, outputs=[True] * 3, domain=DOMAIN)

    def finish(self) -> None:
        for node in self._graph.proto.node:
            if node.op_type == "Sigmoid":  # a gate's: ours has the same bits at every width
                node.domain = DOMAIN
        fold(self._graph.proto)
        add_fallbacks(self._graph)

    def _attend(self, part: Attention, projected: str) -> str:
        if part.latent is None:
            return self._attention(part, projected)
        steps = (self.linear, self.normalize, self._multiply_heads)
        attend = partial(self._attention.attend_prepared, fused_rotary=part.rotary)
        return latent_attention(self._graph, part, projected, *steps, attend)

    def _multiply_heads(self, name: str, weights: Array, x: str) -> str:
        dtype = np.float32 if self._build.bits == 32 else np.float16
        stored = self._graph.weight(name, weights.astype(dtype, order="C"))
        return self._graph.op("HeadLinear", x, stored, domain=DOMAIN)

    def _linear(self, linear: Linear, x: str, *, gated: bool, **attributes: Any) -> str:
        graph, (rows, columns) = self._graph, linear.shape
        inputs = LinearInputs(x, **self._store(linear, gated=gated))
        if linear.bias:
            bias = in_panel_order(linear.bias(), gated=gated)
            inputs = inputs._replace(bias=graph.weight(f"{linear.name}.bias", bias))
        sizes = {"input_size": columns, "output_size": rows // 2 if gated else rows}
        return graph.op("Linear", *inputs, domain=DOMAIN, gated=int(gated), **sizes, **attributes)

    def _store(self, linear: Linear, *, gated: bool, may_keep: bool = True) -> dict[str, str]:
        """The names of the layer's tensors, by the input that each is."""
        if linear.name not in self._stored:
            arrays = self._panels(linear, gated, may_keep)._asdict()
            self._stored[linear.name] = {
                kind: self._graph.weight(f"{linear.name}.{kind}", array)
                for kind, array in arrays.items()
                if array is not None
            }
        return self._stored[linear.name]

    def _panels(self, linear: Linear, gated: bool, may_keep: bool) -> Panels:
        build, quantizer = self._build, self._quantizer
        if linear.role == "router":  # fp16 holds a 16-bit checkpoint's weights, in half the bytes
            return float_panels(linear.weight(), np.float32 if build.bits == 32 else np.float16, gated=gated)
        if not build.quantized:
            return float_panels(linear.weight(), build.float_type, gated=gated)
        integers = kernel_integers(linear, build) if may_keep else None
        if integers:
            return kept_panels(integers, quantizer.conditioners[linear.name].outliers, gated=gated)
        weight = linear.weight()
        return quantized_panels(weight, *quantizer.round_for_kernel(linear, weight, build), gated=gated)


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
            chunk=part.chunk,
            bidirectional=None if part.causal else 1,
            whole_images=1 if part.whole_images else None,
            softcap=float(part.softcap) if part.softcap else None,
            latent=1 if part.latent else None,
        )
