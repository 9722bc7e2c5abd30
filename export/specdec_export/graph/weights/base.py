"""The interface that each way of storing weights implements."""

from typing import NamedTuple, Protocol

from specdec_export.trace.parts import Embedding, Linear


class Matrix(NamedTuple):
    """The tensors of a weight, row by row, as specdec's CUDA operators take them. "" is one left out."""

    values: str
    scales: str = ""
    factors: str = ""
    outliers: str = ""
    outlier_weights: str = ""


class Weights(Protocol):
    """Adds the nodes that read weights. The token embedding comes first, and the head last."""

    def linear(self, linear: Linear, x: str) -> str:
        """[T, K] -> [T, N], bias included, both of `graph.dtype`."""

    def embedding(self, embedding: Embedding, ids: str) -> str:
        """int32 [T] -> [T, hidden size] of `graph.dtype`, before `embedding.scale`."""

    def matrix(self, part: Linear | Embedding) -> Matrix | None:
        """Where `linear` or `embedding` stored the part. None if specdec's CUDA operators lack that form."""
