"""Quantised products that make use of a calibration. See conditioning.py and smoothing.py."""

from collections.abc import Mapping

import numpy as np

from specdec_export.builds import Build
from specdec_export.graph import CONTRIB, Graph
from specdec_export.parts import Array, Embedding, Product
from specdec_export.quantize.blocks import BlockWeights, block_product, largest_block, store_blocks
from specdec_export.quantize.conditioning import GROUP, Conditioner, rotation
from specdec_export.quantize.floats import add_bias

_INT4_CLIP = 0.86
"""Rotated weights are bell-shaped: finer steps for most are worth clipping a block's largest few."""


class CalibratedWeights:
    def __init__(
        self,
        graph: Graph,
        build: Build,
        conditioners: Mapping[str, Conditioner],
        factors: Mapping[str, Array | None],
    ) -> None:
        self._graph, self._build, self._conditioners, self._factors = graph, build, conditioners, factors
        self._others = BlockWeights(graph, build)

    def embedding(self, embedding: Embedding, ids: str) -> str:
        return self._others.embedding(embedding, ids)

    def product(self, product: Product, x: str) -> str:
        if (factors := self._factors.get(product.name)) is not None:
            return add_bias(self._graph, product, self._smoothed(product.name, x, product.weight(), factors))
        conditioner = self._conditioners.get(product.name)
        # A GPU expands the weights rather than round the activations, and is fastest in plain blocks of 32.
        if conditioner is None or (self._build.provider != "cpu" and product.role != "head"):
            return self._others.product(product, x)
        graph, name, weight = self._graph, product.name, product.weight()
        if product.role == "head":
            # It may share its codes with the embedding, which needs them as they are: no scaling or rotation.
            others = graph.weight(f"{name}.others", (conditioner.factors != 0).astype(graph.dtype))
            y = self._others.product(product, graph.op("Mul", x, others))
        else:
            y = add_bias(graph, product, self._rotated(name, x, weight, conditioner))
        outliers = graph.op("Gather", x, graph.weight(f"{name}.outliers", conditioner.outliers), axis=1)
        their_weight = weight[:, conditioner.outliers].T.astype(graph.dtype)
        return graph.op("Gemm", outliers, graph.weight(f"{name}.outlier_weight", their_weight), y)

    def _rotated(self, name: str, x: str, weight: Array, conditioner: Conditioner) -> str:
        graph, columns = self._graph, weight.shape[1]
        scaled = graph.op("Mul", x, graph.weight(f"{name}.factors", conditioner.factors))
        groups = graph.op("MatMul", graph.reshape(scaled, -1, GROUP), graph.constant(rotation(), np.float32))
        rotated, conditioned = graph.reshape(groups, -1, columns), conditioner.condition(weight)
        if self._build.bits == 8:
            return self._per_channel(name, rotated, conditioned)
        stored = store_blocks(graph, name, conditioned, 4, largest_block(columns, 256), _INT4_CLIP)
        return block_product(graph, self._build, rotated, stored)

    def _per_channel(self, name: str, x: str, weight: Array) -> str:
        """One scale for each token and one for each output, so a token never depends on its neighbours."""
        graph = self._graph
        codes, scales = self._store_channels(name, weight)
        # A row of zeros divides to NaN, but whatever that rounds to is multiplied by its peak, 0, again.
        peak = graph.op("ReduceMax", graph.op("Abs", x), graph.constant([1]))  # [T, 1]
        step, zero = graph.constant(1 / 127, np.float32), graph.constant(128, np.uint8)
        rounded = graph.op("QuantizeLinear", graph.op("Div", x, peak), step, zero)
        y = graph.op("MatMulIntegerToFloat", rounded, codes, step, scales, zero, domain=CONTRIB)
        return graph.op("Mul", y, peak)

    def _smoothed(self, name: str, x: str, weight: Array, factors: Array) -> str:
        graph = self._graph
        scaled = graph.op("Mul", x, graph.weight(f"{name}.factors", factors))
        stored = self._store_channels(name, weight / factors)
        return graph.op("DynamicQuantizeMatMul", scaled, *stored, domain=CONTRIB)

    def _store_channels(self, name: str, weight: Array) -> tuple[str, str]:
        """Codes [K, N] and a scale for each output. `weight` [N, K] is overwritten."""
        scales = np.maximum(np.maximum(weight.max(axis=1), -weight.min(axis=1)), 1e-20) / 127
        weight /= scales[:, None]
        codes = np.rint(weight, out=weight).astype(np.int8).T
        return self._graph.weight(f"{name}.codes", codes), self._graph.weight(f"{name}.scales", scales)
