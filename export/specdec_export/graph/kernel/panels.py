"""Weights in the kernel's layout: panels of 32 outputs, each of which is contiguous in memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from specdec.backend.kernels import PANEL
from specdec_export.quantize.conditioning import GROUP, Conditioner, pad_columns
from specdec_export.quantize.rounding import Rounded
from specdec_export.trace.parts import Array


class Panels(NamedTuple):
    """The inputs of an operator that make up one matrix. Floats have only the first."""

    values: NDArray[Any]
    scales: NDArray[np.float16] | None = None
    factors: Array | None = None
    outliers: NDArray[np.int32] | None = None
    outlier_weights: NDArray[np.float16] | None = None


def float_panels(weight: Array, dtype: DTypeLike, *, gated: bool) -> Panels:
    return Panels(_to_panels(pad_columns(weight, GROUP), dtype, gated))


def quantized_panels(
    weight: Array, conditioner: Conditioner, rounded: Rounded, bits: int, *, gated: bool
) -> Panels:
    """`rounded` is the conditioned weight, quantised. The outlier columns come from `weight`."""
    codes = rounded.codes
    if bits == 4:  # inputs i and i + 4 share a byte, so a mask or a shift gives four consecutive inputs
        eights = codes.reshape(len(codes), -1, 2, 4)
        codes = (eights[:, :, 0] | eights[:, :, 1] << np.uint8(4)).reshape(len(codes), -1)
    words = _to_panels(codes.view(np.uint32), np.uint32, gated)
    panels = Panels(
        words[..., None].view(np.uint8),
        _to_panels(rounded.scales, np.float16, gated),
        conditioner.factors,
    )
    if not len(conditioner.outliers):
        return panels
    outlier_weights = _to_panels(weight[:, conditioner.outliers], np.float16, gated)
    return panels._replace(outliers=conditioner.outliers, outlier_weights=outlier_weights)


def in_panel_order(rows: NDArray[Any], *, gated: bool) -> NDArray[Any]:
    """[N, ...] -> [panels * PANEL, ...]. A gated panel holds 16 gates, then the 16 rows that they gate."""
    parts = rows.reshape(2 if gated else 1, -1, *rows.shape[1:])
    width = PANEL // len(parts)
    if missing := -parts.shape[1] % width:
        parts = np.pad(parts, [(0, 0), (0, missing)] + [(0, 0)] * (rows.ndim - 1))
    return parts.reshape(len(parts), -1, width, *rows.shape[1:]).swapaxes(0, 1).reshape(-1, *rows.shape[1:])


def _to_panels(matrix: NDArray[Any], dtype: DTypeLike, gated: bool) -> NDArray[Any]:
    """[N, K] -> [panels, K, PANEL]"""
    panels = in_panel_order(matrix, gated=gated).reshape(-1, PANEL, matrix.shape[1])
    return panels.swapaxes(1, 2).astype(dtype, order="C")
