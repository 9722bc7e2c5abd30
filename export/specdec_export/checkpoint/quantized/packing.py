"""The steps of decoding that several formats share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec_export.checkpoint.integers import Integers

_TWICE_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12])
_FP4_CODES = (128 + np.concatenate([_TWICE_FP4, -_TWICE_FP4])).astype(np.uint8)


def unpack(words: Any, bits: int) -> NDArray[np.uint8]:
    """A tensor whose rows are streams of bits, the lowest first -> a byte for each value."""
    stream = np.ascontiguousarray(words.numpy()).view(np.uint8)
    if 8 % bits:  # values straddle bytes
        single = np.unpackbits(stream, axis=1, bitorder="little").reshape(len(stream), -1, bits)
        return np.packbits(single, axis=2, bitorder="little")[..., 0]
    fields = [stream >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=2).reshape(len(stream), -1)


def group_size(length: int, count: int, sizes: Iterable[int]) -> int:
    """The size of `count` groups that cover `length`. If it is one of `sizes`, the last may be short."""
    size = next((size for size in sizes if size > 0 and -(-length // size) == count), None)
    if size is None and length % count:
        raise ValueError(f"{count} scales do not cover {length} weights")
    return size or length // count


def in_groups(
    codes: NDArray[np.uint8], scales: Any, zeros: NDArray[np.uint8], bits: int, groups: NDArray[Any]
) -> Integers:
    """`groups` [K] gives each input's column in the tensor `scales` [N, G] and in `zeros` [N, G]."""
    if scales.shape != zeros.shape or codes.shape != (len(scales), len(groups)) or groups.min() < 0:
        raise ValueError("its codes, scales and zero points do not fit each other")
    order = None
    if (np.diff(groups) < 0).any():
        order = np.argsort(groups, kind="stable")
        codes, groups = codes.take(order, axis=1), groups[order]
    columns = groups[:: np.gcd.reduce(np.bincount(groups))]  # uneven groups are cut into equal ones
    scales, zeros = scales.float().numpy().take(columns, axis=1), zeros.take(columns, axis=1)
    return Integers(np.ascontiguousarray(codes), scales, zeros, bits, order)


def scaled(values: Any, scales: Any, blocks: Sequence[tuple[int, int]]) -> Any:
    """An FP8 matrix in float32. It has one scale, one for each row, or one for each of its `blocks`."""
    if not values.is_floating_point() or values.element_size() > 1:
        raise ValueError(f"it is {values.dtype}, not FP8")
    rows, columns = values.shape
    if scales.ndim < 2:  # a grid with one row or one column may have been squeezed
        grids = [(-(-rows // height), -(-columns // width)) for height, width in blocks]
        scales = scales.reshape(next((g for g in grids if g[0] * g[1] == scales.numel()), (-1, 1)))
    height = group_size(rows, scales.shape[0], (block[0] for block in blocks))
    width = group_size(columns, scales.shape[1], (block[1] for block in blocks))
    by_row, weight = as_floats(scales).repeat_interleave(height, dim=0)[:rows], values.float()
    for i, block in enumerate(weight.split(width, dim=1)):
        block *= by_row[:, i, None]
    return weight


def int8_by_output(values: Any, scales: Any, zeros: Any | None) -> Integers:
    """Signed bytes [N, K] with one scale, or one for each output, and as many zero points if any."""
    rows, columns = values.shape
    zeros = values.new_zeros(1) if zeros is None else zeros
    scales, zeros = (tensor.reshape(-1, 1).expand(rows, 1) for tensor in (scales, zeros))
    return in_groups(unsigned(values, 8), scales, unsigned(zeros, 8), 8, np.zeros(columns, np.intp))


def unsigned(values: Any, bits: int) -> NDArray[np.uint8]:
    """A tensor of signed integers as codes, in which 2 ** (bits - 1) stands for zero."""
    return np.asarray((values.short() + (1 << bits - 1)).byte().numpy())


def as_floats(scales: Any) -> Any:
    """Scales in float32. A byte is a microscaling (MX) exponent, with a bias of 127."""
    return scales.float() if scales.is_floating_point() else (scales.float() - 127).exp2()


def fp4_integers(packed: Any, scales: Any) -> Integers:
    """FP4 (E2M1) values [N, K / 2] and their float scales [N, G]. Twice such a value is a small integer."""
    codes = _FP4_CODES[unpack(packed, 4)]
    groups = np.arange(codes.shape[1]) // group_size(codes.shape[1], scales.shape[1], ())
    return in_groups(codes, scales / 2, np.full(scales.shape, 128, np.uint8), 8, groups)
