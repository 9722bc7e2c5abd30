"""Weights in the kernel's layout: panels of 32 outputs, each of which is contiguous in memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from specdec.backend.kernels import PANEL
from specdec_export.checkpoint.integers import Integers
from specdec_export.quantize.conditioning import GROUP, Conditioner, pad_columns
from specdec_export.quantize.kept import SCALE_FACTOR
from specdec_export.quantize.rounding import Rounded
from specdec_export.trace.parts import Array


class Panels(NamedTuple):
    """The inputs of an operator that make up one matrix. Floats have only the first."""

    values: NDArray[Any]
    scales: NDArray[np.float16] | None = None
    factors: Array | None = None
    outliers: NDArray[np.int32] | None = None
    outlier_weights: NDArray[np.float16] | None = None
    zeros: NDArray[np.uint8] | None = None
    """Only a checkpoint's own integers have these. They tell the kernel not to rotate the inputs."""
    order: NDArray[np.int32] | None = None


def float_panels(weight: Array, dtype: DTypeLike, *, gated: bool) -> Panels:
    return Panels(_to_panels(pad_columns(weight, GROUP), dtype, gated))


def quantized_panels(
    weight: Array, conditioner: Conditioner, rounded: Rounded, bits: int, *, gated: bool
) -> Panels:
    """`rounded` is the conditioned weight, quantised. The outlier columns come from `weight`."""
    scales = _to_panels(rounded.scales, np.float16, gated)
    panels = Panels(_code_panels(rounded.codes, bits, gated), scales, conditioner.factors)
    return _with_outliers(panels, conditioner.outliers, weight[:, conditioner.outliers], gated)


def kept_panels(integers: Integers, outliers: NDArray[np.int32], *, gated: bool) -> Panels:
    """A checkpoint's own integers. The inputs in `outliers` skip the rounding to 8 bits, and meet floats."""
    codes, scales, zeros, bits, inputs = integers
    columns = outliers if inputs is None else np.argsort(inputs)[outliers]
    factors = np.full(codes.shape[1], 1 / SCALE_FACTOR, np.float32)
    factors[columns] = 0
    groups_in_chunk = max(1, GROUP // integers.group)
    panels = Panels(
        _code_panels(pad_columns(codes, GROUP), bits, gated),
        _to_panels(pad_columns(scales * SCALE_FACTOR, groups_in_chunk), np.float16, gated),
        pad_columns(factors[None], GROUP)[0],
        zeros=_to_panels(pad_columns(zeros, groups_in_chunk), np.uint8, gated),
        order=None if inputs is None else inputs.astype(np.int32),
    )
    groups = columns // integers.group
    weights = (codes[:, columns].astype(np.float32) - zeros[:, groups]) * scales[:, groups]
    return _with_outliers(panels, outliers, weights, gated)


def _code_panels(codes: NDArray[np.uint8], bits: int, gated: bool) -> NDArray[np.uint8]:
    if bits == 4:  # inputs i and i + 4 share a byte, so a mask or a shift gives four consecutive inputs
        eights = codes.reshape(len(codes), -1, 2, 4)
        codes = (eights[:, :, 0] | eights[:, :, 1] << np.uint8(4)).reshape(len(codes), -1)
    words = _to_panels(np.ascontiguousarray(codes).view(np.uint32), np.uint32, gated)
    return words[..., None].view(np.uint8)


def _with_outliers(panels: Panels, outliers: NDArray[np.int32], weights: Array, gated: bool) -> Panels:
    if not len(outliers):
        return panels
    return panels._replace(outliers=outliers, outlier_weights=_to_panels(weights, np.float16, gated))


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
