"""The scales of FP8 (E4M3) weights."""

import ml_dtypes
import numpy as np

from specdec_export.trace.parts import Array

FP8_LARGEST = 448.0
_TOPS = np.array([448, 416, 384, 352, 320, 288, 256, 240], np.float32)
"""The largest FP8 value with each mantissa."""


def own_fp8_scales(weight: Array) -> Array:
    """[K, N] of FP8 values times a scale for each column -> scales [N] that give FP8 values again.

    A column's largest value has one of eight mantissas. A sample of its other values tells which.
    """
    tried = np.maximum(np.abs(weight).max(axis=0), 1e-30) / _TOPS[:, None]
    sample = weight[:: max(1, len(weight) // 64)]
    scaled = sample / tried[:, None]
    errors = np.abs(scaled.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) - scaled).sum(axis=1) * tried
    return np.asarray(np.take_along_axis(tried, errors.argmin(axis=0)[None], axis=0)[0])
