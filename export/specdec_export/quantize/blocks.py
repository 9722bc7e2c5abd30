"""Rounds weights into the layout of ONNX Runtime's MatMulNBits: blocks of inputs that share a scale."""

import numpy as np
from numpy.typing import NDArray

from specdec_export.checkpoint.integers import Integers
from specdec_export.plan.builds import Build
from specdec_export.quantize.conditioning import pad_columns
from specdec_export.quantize.rounding import round_to_nearest
from specdec_export.trace.parts import Array, Linear

BLOCK = 32
"""The default block size, and the smallest."""


def largest_block(columns: int, limit: int) -> int:
    """The largest size up to `limit` that the kernels support and that divides `columns`, else BLOCK."""
    return next((block for block in (256, 128, 64) if block <= limit and columns % block == 0), BLOCK)


def round_to_blocks(weight: Array, bits: int, block: int) -> tuple[NDArray[np.uint8], Array]:
    """[N, K] -> codes [N, blocks, block * bits / 8] and scales [N, blocks]. Code 2 ** (bits - 1) is zero."""
    codes, scales = round_to_nearest(pad_columns(weight, block), bits, block)
    return pack(codes.reshape(len(codes), -1, block), bits), scales


def pack(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack the last axis into bytes. Of two 4-bit codes, the first takes the low half."""
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = np.concatenate([codes, np.zeros_like(codes[..., :1])], axis=-1)
    return codes[..., 0::2] | codes[..., 1::2] << np.uint8(4)


def kept_integers(linear: Linear, build: Build) -> Integers | None:
    """The checkpoint's own integers, in 4 or 8 bits and in blocks that the provider takes, if they fit."""
    integers = linear.integers() if linear.integers and build.keeps_values else None
    if integers is None:
        return None
    block = next((block for block in build.abilities.blocks if integers.group % block == 0), None)
    bits = max(build.bits, 4 if integers.bits <= 4 else 8)
    return integers.regrouped(block).widened(bits) if block else None
