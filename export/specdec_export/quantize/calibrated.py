"""Blocks for a GPU, with the head's worst input channels kept in floats. See conditioning.py."""

from collections.abc import Mapping

from specdec_export.builds import Build
from specdec_export.graph import Graph
from specdec_export.parts import Product
from specdec_export.quantize.blocks import BlockWeights
from specdec_export.quantize.conditioning import Conditioner

_MIN_WEIGHTS = 3 << 20
"""In a smaller head the further nodes take longer than they are worth."""


class CalibratedWeights(BlockWeights):
    """A GPU expands the weights rather than round the activations, so no other product needs conditioning."""

    def __init__(self, graph: Graph, build: Build, conditioners: Mapping[str, Conditioner]) -> None:
        super().__init__(graph, build)
        self._conditioners = conditioners

    def product(self, product: Product, x: str) -> str:
        graph, name, (rows, columns) = self._graph, product.name, product.shape
        if product.role != "head" or rows * columns < _MIN_WEIGHTS:
            return super().product(product, x)
        conditioner = self._conditioners[name]
        others = graph.weight(f"{name}.others", (conditioner.factors[:columns] != 0).astype(graph.dtype))
        y = super().product(product, graph.op("Mul", x, others))
        outliers = graph.op("Gather", x, graph.weight(f"{name}.outliers", conditioner.outliers), axis=1)
        their_weight = product.weight()[:, conditioner.outliers].T.astype(graph.dtype)
        return graph.op("Gemm", outliers, graph.weight(f"{name}.outlier_weight", their_weight), y)
