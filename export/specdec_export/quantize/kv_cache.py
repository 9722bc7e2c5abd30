"""Decides whether a quantised CPU graph keeps its KV cache in fp16, which halves what attention reads."""

from collections.abc import Sequence

import numpy as np

from specdec_export.plan.builds import Build, FloatName
from specdec_export.trace.parts import Array, Attention, Linear

SAFE_PEAK = 64
"""Larger keys lose too much in fp16. On some Arm processors they could also overflow GroupQueryAttention."""
_NORMALISED_PEAK = 4  # the assumed largest channel in a q or k norm, before its weight
_TOKENS = 128  # enough, since a text's first token has the largest activations


def peak(qkv: Linear, weight: Array, inputs: Array) -> float:
    """The largest query, key or value on the start of the calibration text."""
    return float(np.abs(inputs[:_TOKENS] @ weight.T + (qkv.bias() if qkv.bias else 0)).max())


def cache_type(build: Build, layers: Sequence[Attention], largest: float) -> FloatName:
    """`largest` is the `peak` over all layers."""
    if build.provider != "cpu" or not build.quantized:
        return build.float_type
    norms = [norm for layer in layers for norm in (layer.query_norm, layer.key_norm) if norm]
    norms += [layer.latent.norm for layer in layers if layer.latent]
    largest = max([largest, *(_NORMALISED_PEAK * float(np.abs(norm.weight()).max()) for norm in norms)])
    return "float16" if largest < SAFE_PEAK else build.float_type
