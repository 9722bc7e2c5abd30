"""Blocks for a GPU, with the LM head's outlier channels in floats. See quantize/conditioning.py."""

from collections.abc import Mapping

from specdec_export.graph.builder import Graph
from specdec_export.graph.weights.base import Matrix
from specdec_export.graph.weights.blocks import BlockWeights
from specdec_export.plan.builds import Build
from specdec_export.quantize.conditioning import Conditioner
from specdec_export.trace.parts import Embedding, Linear

_MIN_WEIGHTS = 3 << 20
"""In a smaller head the extra nodes cost more time than the accuracy is worth."""


class CalibratedWeights(BlockWeights):
    """Blocks, with outliers in the head alone: a GPU does not quantise activations, so that is enough."""

    def __init__(self, graph: Graph, build: Build, conditioners: Mapping[str, Conditioner]) -> None:
        super().__init__(graph, build)
        self._conditioners = conditioners
        self._outliers: dict[str, tuple[str, str, str]] = {}  # the last three tensors of a head's `Matrix`

    def linear(self, linear: Linear, x: str) -> str:
        graph, name, (rows, columns) = self._graph, linear.name, linear.shape
        if linear.role != "head" or rows * columns < _MIN_WEIGHTS:
            return super().linear(linear, x)
        conditioner = self._conditioners[name]
        inlier_mask = graph.weight(f"{name}.others", (conditioner.factors[:columns] != 0).astype(graph.dtype))
        y = super().linear(linear, graph.op("Mul", x, inlier_mask))
        outliers = graph.weight(f"{name}.outliers", conditioner.outliers)
        weights = graph.weight_once(
            f"{name}.outlier_weight", lambda: linear.weight()[:, conditioner.outliers].T
        )
        self._outliers[name] = inlier_mask, outliers, weights
        return graph.op("Gemm", graph.op("Gather", x, outliers, axis=1), weights, y)

    def matrix(self, part: Linear | Embedding) -> Matrix | None:
        blocks = super().matrix(part)
        if blocks and part.name in self._outliers:
            return Matrix(blocks.values, blocks.scales, *self._outliers[part.name])
        return blocks
