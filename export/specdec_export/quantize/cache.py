"""When a quantised graph for the CPU keeps its cache in fp16, though its activations are fp32.

ONNX Runtime's fp32 attention has a fast kernel for one token and a far slower one for several, so verifying
at a long context costs much more than a plain step. Its fp16 attention reads half the bytes, has no such
jump, and on x86 still computes in fp32.
"""

import numpy as np

from specdec_export.builds import Build, FloatName
from specdec_export.parts import Array, Product

SAFE_PEAK = 64
"""Some ARM processors multiply queries and keys in fp16, where larger ones than this may overflow."""
MAX_SCORES = 1 << 18
"""Heads times context. fp16 attention reserves that many floats for each token of a pass."""
_TOKENS = 128  # the first holds the largest activations


def peak(qkv: Product, weight: Array, inputs: Array) -> float:
    """The largest query, key or value on the start of the calibration text."""
    return float(np.abs(inputs[:_TOKENS] @ weight.T + (qkv.bias() if qkv.bias else 0)).max())


def cache_type(build: Build, largest: float, scores: int) -> FloatName:
    is_safe = largest < SAFE_PEAK and scores <= MAX_SCORES
    return "float16" if build.provider == "cpu" and build.quantized and is_safe else build.dtype
