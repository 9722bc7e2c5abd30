"""How weights are stored and multiplied. Every matrix product and embedding of a graph is written here."""

from collections.abc import Sequence
from importlib import resources
from typing import Protocol

from specdec_export.builds import Build, FloatName
from specdec_export.graph import Graph
from specdec_export.parts import Array, Attention, Embedding, Product
from specdec_export.quantize import cache, conditioning, smoothing
from specdec_export.quantize.calibrated import CalibratedWeights
from specdec_export.quantize.floats import FloatWeights


class Weights(Protocol):
    """Adds nodes to one graph. The token embedding comes first, and the head last."""

    def product(self, product: Product, x: str) -> str:
        """[T, K] -> [T, N], bias included, both of `graph.dtype`."""

    def embedding(self, embedding: Embedding, ids: str) -> str:
        """int32 [T] -> [T, hidden size] of `graph.dtype`, before `embedding.scale`."""


class Quantizer:
    """Serves all the builds of one model."""

    def __init__(self, builds: Sequence[Build], context_length: int) -> None:
        self.calibration_text = ""
        """If there is one, `observe` sees its activations before the first graph is written."""
        if any(build.quantized for build in builds):
            self.calibration_text = resources.files(__name__).joinpath("calibration.txt").read_text("utf-8")
        self._conditioners: dict[str, conditioning.Conditioner] = {}
        self._factors: dict[str, Array | None] = {}
        self._context_length, self._attention_peak = context_length, 0.0
        self._smooths = any(smoothing.serves(build) for build in builds)

    def observe(self, product: Product, weight: Array, inputs: Array) -> None:
        """Called once for each product, in order: its weight [N, K] and its inputs [tokens, K]."""
        if conditioning.pays_for(product):
            self._conditioners[product.name] = conditioning.Conditioner.fit(weight, inputs)
        elif self._smooths and product.role != "head":
            self._factors[product.name] = smoothing.fit(weight, inputs)
        if product.role == "qkv":
            self._attention_peak = max(self._attention_peak, cache.peak(product, weight, inputs))

    def cache_type(self, build: Build, layers: Sequence[Attention]) -> FloatName:
        return cache.cache_type(build, layers, self._context_length, self._attention_peak)

    def lowering(self, graph: Graph, build: Build) -> Weights:
        if not build.quantized:
            return FloatWeights(graph)
        factors = self._factors if smoothing.serves(build) else {}
        return CalibratedWeights(graph, build, self._conditioners, factors)
