"""Weights in the type of the activations."""

from specdec_export.graph import Graph
from specdec_export.parts import Embedding, Product


class FloatWeights:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tied: dict[str, str] = {}
        self._stored: dict[str, str] = {}

    def product(self, product: Product, x: str) -> str:
        graph = self._graph
        if product.name in self._tied:  # stored as the embedding wants it, [N, K]
            y = graph.op("Gemm", x, self._tied[product.name], transB=1)
        else:
            if product.name not in self._stored:
                weight = product.weight().T.astype(graph.dtype, order="C")
                self._stored[product.name] = graph.weight(f"{product.name}.weight", weight)
            y = graph.op("MatMul", x, self._stored[product.name])
        return add_bias(graph, product, y)

    def embedding(self, embedding: Embedding, ids: str) -> str:
        graph = self._graph
        table = graph.weight(f"{embedding.name}.weight", embedding.weight().astype(graph.dtype, copy=False))
        if embedding.tied_to:
            self._tied[embedding.tied_to.name] = table
        return graph.op("Gather", table, ids)


def add_bias(graph: Graph, product: Product, y: str) -> str:
    if product.bias is None:
        return y
    return graph.op("Add", y, graph.weight(f"{product.name}.bias", product.bias().astype(graph.dtype)))
