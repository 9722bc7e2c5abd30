"""Collects a model's calibration, and rounds its linear layers for the CPU kernel."""

import logging
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from specdec_export.plan.builds import Build, FloatName
from specdec_export.quantize import kv_cache
from specdec_export.quantize.blocks import largest_block
from specdec_export.quantize.conditioning import OUTLIERS, Conditioner
from specdec_export.quantize.experts import fit_experts
from specdec_export.quantize.rounding import Rounded, round_to_nearest, round_with_gptq
from specdec_export.quantize.trained import BITS, TrainedLayer, TrainedRounding
from specdec_export.trace.parts import Array, Attention, Experts, Linear

log = logging.getLogger("specdec.export")

_CALIBRATION_FILE = resources.files("specdec_export.quantize") / "calibration.txt"
_GROUP_LIMITS = {8: 256, 4: 128}
"""By bits: how many inputs share a scale in the kernel. Smaller groups slow down every token."""
CLIPS = {8: 1.0, 4: 0.9}
"""By bits: the clipping ratio. Rotated weights are near normal, so in 4 bits clipping pays."""


def group_size(columns: int, bits: int) -> int:
    """How many of a layer's padded inputs share a scale."""
    return largest_block(columns, _GROUP_LIMITS[bits])


class Quantizer:
    """The calibration of one model, which all its builds share."""

    def __init__(self, builds: Sequence[Build], trained: Mapping[str, Any] | None = None) -> None:
        """`trained` is the rounding that a distilled draft brings along."""
        self.calibration_text = ""
        """Empty if no build needs it. Else `observe` must see its activations before any rounding."""
        if any(b.quantized and b.provider != "tensorrt" and b.precision != "fp8" for b in builds):
            self.calibration_text = _CALIBRATION_FILE.read_text("utf-8")
        self.conditioners: dict[str, Conditioner] = {}
        """By the name of the linear layer."""
        self._attention_peak = 0.0
        self._rounds_for_kernel = any(build.quantized and build.abilities.kernel for build in builds)
        draft_bits = [build.bits for build in builds if build.is_draft and build.abilities.kernel]
        # Outliers in floats add a twentieth to a small draft's size, and do not improve an int8 draft.
        # Beside a checkpoint's own integers, though, they are all the conditioning that there is.
        keeps_values = any(build.keeps_integers_on_cpu for build in builds)
        self._outliers = 0 if draft_bits == [8] and not keeps_values else OUTLIERS
        # Only a draft is small enough to keep every layer's inputs in memory, and to run GPTQ in seconds.
        self._uses_gptq = draft_bits == [4]
        self._inputs: dict[str, Array] = {}
        self._trained = TrainedRounding(trained) if trained and draft_bits == [BITS] else None
        self._kept: dict[str, TrainedLayer] = {}
        self._has_warned = False

    def observe(self, linear: Linear, weight: Array, inputs: Array) -> None:
        """Called once for each linear layer, in order, with its weight [N, K] and its inputs [tokens, K]."""
        conditioner = Conditioner.fit(weight, inputs, OUTLIERS if linear.role == "head" else self._outliers)
        self.conditioners[linear.name] = conditioner
        if self._trained and (layer := self._trained.of(linear, weight)):
            self._kept[linear.name] = layer
        elif self._uses_gptq:
            self._inputs[linear.name] = conditioner.condition_inputs(inputs)
        if linear.role == "qkv":
            self._attention_peak = max(self._attention_peak, kv_cache.peak(linear, weight, inputs))

    def observe_experts(self, part: Experts, inputs: Array, router_inputs: Array) -> None:
        """Called once for each mixture of experts, with the inputs of the experts and of the router."""
        if self._rounds_for_kernel:
            self.conditioners |= fit_experts(part, inputs, router_inputs)

    def cache_type(self, build: Build, layers: Sequence[Attention]) -> FloatName:
        return kv_cache.cache_type(build, layers, self._attention_peak)

    def round_for_kernel(
        self, linear: Linear, weight: Array, build: Build
    ) -> tuple[Conditioner, Rounded, int]:
        """Returns the layer's conditioner, its conditioned and rounded weight, and the number of bits."""
        if linear.name in self._kept:
            return *self._kept[linear.name], BITS
        # A target's LM head keeps 8 bits, since its rounding errors go straight into the logits.
        bits = 8 if linear.role == "head" and not build.is_draft else build.bits
        if build.keeps_values and linear.role != "head" and not build.is_draft:
            bits = 8  # its author found it too sensitive to quantise, or it has been rounded once already
            self._note_rounding(linear, build)
        conditioner = self.conditioners[linear.name]
        group = group_size(len(conditioner.factors), bits)
        conditioned, inputs = conditioner.condition(weight), self._inputs.get(linear.name)
        if inputs is None:
            return conditioner, round_to_nearest(conditioned, bits, group, CLIPS[bits]), bits
        return conditioner, round_with_gptq(conditioned, inputs, bits, group, CLIPS[bits]), bits

    def _note_rounding(self, linear: Linear, build: Build) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.info(
                "%s has no integers that the %s graph can keep. Such layers are rounded to 8 bits.",
                linear.name,
                build.name,
            )
