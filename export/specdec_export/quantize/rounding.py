"""Rounds weights to 8 or 4 bits, in symmetric groups that each have a scale."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_export.trace.parts import Array

_ROWS_AT_ONCE = 64  # keeps the temporaries in the processor's cache
_DAMPING = 0.3
"""Far more than GPTQ's usual 0.01, since a few hundred tokens show only some of the inputs' correlations."""


class Rounded(NamedTuple):
    """A quantised weight."""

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
        step = _scales(groups, zero, clip)
        levels = np.rint(groups / np.where(step == 0, 1, step)).clip(-zero, zero - 1)
        # Given the levels, the scale of least squared error.
        norms = np.einsum("ngk,ngk->ng", levels, levels)
        scales.append(np.einsum("ngk,ngk->ng", levels, groups) / np.maximum(norms, 1))
        codes.append((levels + zero).astype(np.uint8).reshape(rows.shape))
    return Rounded(np.concatenate(codes), np.concatenate(scales))


def round_with_gptq(weight: Array, inputs: Array, bits: int, group: int, clip: float) -> Rounded:
    """GPTQ on a few hundred `inputs` [tokens, K]."""
    return gptq(weight, inputs.T @ inputs, bits, group, clip, _DAMPING)


def gptq(weight: Array, products: Array, bits: int, group: int, clip: float, damping: float) -> Rounded:
    """Frantar et al., 2023: later columns make up for each one's error. `products` is inputs.T @ inputs."""
    import torch  # here, so that a graph can be written without it

    zero, columns = 1 << (bits - 1), np.ascontiguousarray(weight.T)
    hessian = torch.tensor(products)
    hessian.diagonal().add_(damping * hessian.diagonal().mean() + 1e-12)
    # `cholesky_ex` lets a damaged checkpoint's NaN through, for the self-check to report.
    inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(hessian).L)
    # Row i says how the columns from i on best absorb an error in column i.
    feedback = torch.linalg.cholesky_ex(inverse, upper=True).L.numpy()
    codes, scales = np.empty(columns.shape, np.uint8), []
    for start in range(0, len(columns), group):
        end = start + group
        scales.append(_scales(columns[start:end], zero, clip, axis=0)[0])
        step, errors = np.where(scales[-1] == 0, 1, scales[-1]), np.zeros_like(columns[start:end])
        for i in range(start, end):
            column = columns[i] - feedback[start:i, i] @ errors[: i - start]
            levels = np.rint(column / step).clip(-zero, zero - 1)
            codes[i], errors[i - start] = levels + zero, (column - levels * scales[-1]) / feedback[i, i]
        columns[end:] -= feedback[start:end, end:].T @ errors
    return Rounded(np.ascontiguousarray(codes.T), np.stack(scales, axis=1))


def _scales(groups: Array, zero: int, clip: float, axis: int = -1) -> Array:
    """Each group's signed scale. Its largest magnitude maps to the lowest code, the farthest from zero."""
    farthest = np.take_along_axis(groups, np.abs(groups).argmax(axis=axis, keepdims=True), axis=axis)
    return farthest * (clip / -zero)
