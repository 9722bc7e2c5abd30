"""Weights in the type of the activations."""

from specdec_export.graph.builder import Graph
from specdec_export.trace.parts import Embedding, Linear


class FloatWeights:
    """Implements `Weights`. A tied LM head reuses the embedding's table."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tied: dict[str, str] = {}
        self._stored: dict[str, str] = {}

    def linear(self, linear: Linear, x: str) -> str:
        graph = self._graph
        if linear.name in self._tied:  # stored as the embedding wants it, [N, K]
            y = graph.op("Gemm", x, self._tied[linear.name], transB=1)
        else:
            if linear.name not in self._stored:
                weight = linear.weight().T.astype(graph.dtype, order="C")
                self._stored[linear.name] = graph.weight(f"{linear.name}.weight", weight)
            y = graph.op("MatMul", x, self._stored[linear.name])
        return add_bias(graph, linear, y)

    def embedding(self, embedding: Embedding, ids: str) -> str:
        graph = self._graph
        table = graph.weight(f"{embedding.name}.weight", embedding.weight().astype(graph.dtype, copy=False))
        if embedding.tied_to:
            self._tied[embedding.tied_to.name] = table
        return graph.op("Gather", table, ids)


def add_bias(graph: Graph, linear: Linear, y: str) -> str:
    if linear.bias is None:
        return y
    return graph.op("Add", y, graph.weight(f"{linear.name}.bias", linear.bias().astype(graph.dtype)))
