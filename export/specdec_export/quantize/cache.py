"""When a quantised graph for the CPU keeps its cache in fp16, though its activations are fp32.

ONNX Runtime's fp32 attention has a fast kernel for one token and a far slower one for several, so verifying
at a long context costs much more than a plain step. Its fp16 attention reads half the bytes, has no such
jump, and on x86 still computes in fp32.
"""

from collections.abc import Sequence

import numpy as np

from specdec_export.builds import Build, FloatName
from specdec_export.parts import Array, Attention, Product

SAFE_PEAK = 64
"""Some ARM processors multiply queries and keys in fp16, where larger ones than this may overflow."""
MAX_SCORES = 1 << 18
"""Heads times context. fp16 attention reserves that many floats for each token of a pass."""
_NORMALISED_PEAK = 4  # of a channel inside a norm, before its weight
_TOKENS = 128  # the first holds the largest activations


def peak(qkv: Product, weight: Array, inputs: Array) -> float:
    """The largest query, key or value on the start of the calibration text."""
    return float(np.abs(inputs[:_TOKENS] @ weight.T + (qkv.bias() if qkv.bias else 0)).max())


def cache_type(build: Build, layers: Sequence[Attention], context_length: int, largest: float) -> FloatName:
    """`largest` is the `peak` over all layers."""
    if build.provider != "cpu" or not build.quantized or layers[0].heads * context_length > MAX_SCORES:
        return build.dtype
    norms = [norm for layer in layers for norm in (layer.query_norm, layer.key_norm) if norm]
    largest = max([largest, *(_NORMALISED_PEAK * float(np.abs(norm.weight()).max()) for norm in norms)])
    return "float16" if largest < SAFE_PEAK else build.dtype
