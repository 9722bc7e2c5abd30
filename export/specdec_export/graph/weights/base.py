"""The interface that each way of storing weights implements."""

from typing import Protocol

from specdec_export.trace.parts import Embedding, Linear


class Weights(Protocol):
    """Adds the nodes that read weights. The token embedding comes first, and the head last."""

    def linear(self, linear: Linear, x: str) -> str:
        """[T, K] -> [T, N], bias included, both of `graph.dtype`."""

    def embedding(self, embedding: Embedding, ids: str) -> str:
        """int32 [T] -> [T, hidden size] of `graph.dtype`, before `embedding.scale`."""
