"""Rounds weights to 8 or 4 bits, in symmetric groups that each have a scale."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_export.parts import Array

_ROWS_AT_ONCE = 64  # keeps the temporaries in the processor's cache


class Rounded(NamedTuple):
    codes: NDArray[np.uint8]
    """[N, K], a byte each. 2 ** (bits - 1) stands for zero."""
    scales: Array
    """[N, K / group]"""


def round_to_nearest(weight: Array, bits: int, group: int, clip: float = 1.0) -> Rounded:
    """The grid reaches `clip` times each group's largest weight. K is a multiple of `group`."""
    zero = 1 << (bits - 1)
    codes, scales = [], []
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = weight[start : start + _ROWS_AT_ONCE]
        groups = rows.reshape(len(rows), -1, group)
        step = _steps(groups, zero, clip)
        levels = np.rint(groups / np.where(step == 0, 1, step)).clip(-zero, zero - 1)
        # Given the levels, the scale of least squared error.
        norms = np.einsum("ngk,ngk->ng", levels, levels)
        scales.append(np.einsum("ngk,ngk->ng", levels, groups) / np.maximum(norms, 1))
        codes.append((levels + zero).astype(np.uint8).reshape(rows.shape))
    return Rounded(np.concatenate(codes), np.concatenate(scales))


def _steps(groups: Array, zero: int, clip: float, axis: int = -1) -> Array:
    """The value farthest from zero takes the lowest code, since that side has one level more."""
    farthest = np.take_along_axis(groups, np.abs(groups).argmax(axis=axis, keepdims=True), axis=axis)
    return farthest * (clip / -zero)
