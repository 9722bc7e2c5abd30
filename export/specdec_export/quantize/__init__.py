"""How weights are rounded, and what the calibration text says about that."""

from collections.abc import Sequence
from importlib import resources
from typing import Protocol

from specdec_export.builds import Build, FloatName
from specdec_export.graph import Graph
from specdec_export.parts import Array, Attention, Embedding, Product
from specdec_export.quantize import cache
from specdec_export.quantize.blocks import largest_block
from specdec_export.quantize.calibrated import CalibratedWeights
from specdec_export.quantize.conditioning import Conditioner
from specdec_export.quantize.floats import FloatWeights
from specdec_export.quantize.rounding import Rounded, round_to_nearest

_GROUP_LIMITS = {8: 256, 4: 128}
"""By bits: how many inputs share a scale in the kernel. Each group costs every row of a pass some arithmetic."""
_CLIPS = {8: 1.0, 4: 0.9}
"""Rotated weights are bell-shaped: in 4 bits, finer steps for most are worth clipping a group's largest few."""


class Weights(Protocol):
    """Adds nodes to one graph. The token embedding comes first, and the head last."""

    def product(self, product: Product, x: str) -> str:
        """[T, K] -> [T, N], bias included, both of `graph.dtype`."""

    def embedding(self, embedding: Embedding, ids: str) -> str:
        """int32 [T] -> [T, hidden size] of `graph.dtype`, before `embedding.scale`."""


class Quantizer:
    """Serves all the builds of one model."""

    def __init__(self, builds: Sequence[Build]) -> None:
        self.calibration_text = ""
        """If there is one, `observe` sees its activations before the first graph is written."""
        if any(build.quantized for build in builds):
            self.calibration_text = resources.files(__name__).joinpath("calibration.txt").read_text("utf-8")
        self._conditioners: dict[str, Conditioner] = {}
        self._attention_peak = 0.0

    def observe(self, product: Product, weight: Array, inputs: Array) -> None:
        """Called once for each product, in order: its weight [N, K] and its inputs [tokens, K]."""
        self._conditioners[product.name] = Conditioner.fit(weight, inputs)
        if product.role == "qkv":
            self._attention_peak = max(self._attention_peak, cache.peak(product, weight, inputs))

    def cache_type(self, build: Build, layers: Sequence[Attention]) -> FloatName:
        return cache.cache_type(build, layers, self._attention_peak)

    def lowering(self, graph: Graph, build: Build) -> Weights:
        """For a graph of stock operators."""
        return CalibratedWeights(graph, build, self._conditioners) if build.quantized else FloatWeights(graph)

    def round_for_kernel(
        self, product: Product, weight: Array, build: Build
    ) -> tuple[Conditioner, Rounded, int]:
        """The product's conditioner, its conditioned weight rounded, and to how many bits."""
        # The errors of a target's head reach the logits undamped.
        bits = 8 if product.role == "head" and not build.is_draft else build.bits
        conditioner = self._conditioners[product.name]
        group = largest_block(len(conditioner.factors), _GROUP_LIMITS[bits])
        return conditioner, round_to_nearest(conditioner.condition(weight), bits, group, _CLIPS[bits]), bits
