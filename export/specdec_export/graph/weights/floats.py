"""Weights in the type of the activations."""

from specdec_export.graph.builder import Graph
from specdec_export.graph.weights.base import Matrix
from specdec_export.trace.parts import Embedding, Linear


class FloatWeights:
    """Implements `Weights`. A tied LM head reuses the embedding's table."""

    def __init__(self, graph: Graph, *, by_rows: bool = False) -> None:
        """`by_rows` stores linear layers as [N, K], like an embedding, and not as MatMul's [K, N]."""
        self._graph = graph
        self._by_rows = by_rows
        self._tables: dict[str, str] = {}  # the name of each part that is stored as [N, K] -> its tensor

    def linear(self, linear: Linear, x: str) -> str:
        graph, name = self._graph, linear.name
        if self._by_rows and name not in self._tables:
            self._tables[name] = graph.weight_once(f"{name}.weight", linear.weight)
        if name in self._tables:
            y = graph.op("Gemm", x, self._tables[name], transB=1)
        else:
            y = graph.op("MatMul", x, graph.weight_once(f"{name}.weight", lambda: linear.weight().T))
        return add_bias(graph, linear, y)

    def embedding(self, embedding: Embedding, ids: str) -> str:
        table = self._graph.weight_once(f"{embedding.name}.weight", embedding.weight)
        self._tables[embedding.name] = table
        if embedding.tied_to:
            self._tables[embedding.tied_to.name] = table
        return self._graph.op("Gather", table, ids)

    def matrix(self, part: Linear | Embedding) -> Matrix | None:
        return Matrix(self._tables[part.name]) if part.name in self._tables else None


def stored_bias(graph: Graph, linear: Linear) -> str:
    """Empty if the layer has none."""
    return graph.weight_once(f"{linear.name}.bias", linear.bias) if linear.bias else ""


def add_bias(graph: Graph, linear: Linear, y: str) -> str:
    return graph.op("Add", y, stored_bias(graph, linear)) if linear.bias else y
