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
from specdec_export.quantize.conditioning import OUTLIERS, Conditioner
from specdec_export.quantize.floats import FloatWeights
from specdec_export.quantize.rounding import Rounded, round_to_nearest, round_with_feedback

_GROUP_LIMITS = {8: 256, 4: 128}
"""By bits: how many inputs share a scale in the kernel. Each group costs every row some arithmetic."""
_CLIPS = {8: 1.0, 4: 0.9}
"""Rotated weights are bell-shaped: in 4 bits, finer steps are worth clipping a group's largest few."""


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
        if any(build.quantized and build.provider != "tensorrt" for build in builds):
            self.calibration_text = resources.files(__name__).joinpath("calibration.txt").read_text("utf-8")
        self._conditioners: dict[str, Conditioner] = {}
        self._attention_peak = 0.0
        draft_bits = [build.bits for build in builds if build.is_draft and build.abilities.kernel]
        # Floats would be a twentieth of a small draft's bytes, and in 8 bits it guesses as well without.
        self._outliers = 0 if draft_bits == [8] else OUTLIERS
        # Only a draft is small enough to keep every product's inputs, and to round with feedback in seconds.
        self._keeps_inputs = draft_bits == [4]
        self._inputs: dict[str, Array] = {}

    def observe(self, product: Product, weight: Array, inputs: Array) -> None:
        """Called once for each product, in order: its weight [N, K] and its inputs [tokens, K]."""
        conditioner = Conditioner.fit(weight, inputs, OUTLIERS if product.role == "head" else self._outliers)
        self._conditioners[product.name] = conditioner
        if self._keeps_inputs:
            self._inputs[product.name] = conditioner.condition_inputs(inputs)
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
        conditioned, inputs = conditioner.condition(weight), self._inputs.get(product.name)
        if inputs is None:
            return conditioner, round_to_nearest(conditioned, bits, group, _CLIPS[bits]), bits
        return conditioner, round_with_feedback(conditioned, inputs, bits, group, _CLIPS[bits]), bits
