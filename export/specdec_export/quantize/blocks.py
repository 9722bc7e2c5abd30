"""Rounds weights into the layout of ONNX Runtime's MatMulNBits: blocks of inputs that share a scale."""

import numpy as np
from numpy.typing import NDArray

from specdec_export.quantize.conditioning import pad_columns
from specdec_export.quantize.rounding import round_to_nearest
from specdec_export.trace.parts import Array

BLOCK = 32
"""The default block size, and the smallest."""


def largest_block(columns: int, limit: int) -> int:
    """The largest size up to `limit` that the kernels support and that divides `columns`, else BLOCK."""
    return next((block for block in (256, 128, 64) if block <= limit and columns % block == 0), BLOCK)


def round_to_blocks(weight: Array, bits: int, block: int) -> tuple[NDArray[np.uint8], Array]:
    """[N, K] -> codes [N, blocks, block * bits / 8] and scales [N, blocks]. Code 2 ** (bits - 1) is zero."""
    codes, scales = round_to_nearest(pad_columns(weight, block), bits, block)
    codes = codes.reshape(len(codes), -1, block)
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << np.uint8(4), scales
