"""A matrix of weights, as a linear layer and an embedding take it."""

from typing import NamedTuple

from specdec.backend.kernels.cuda.call import FLOAT_TYPES, Tensor, checked, require

_BLOCKS = (32, 64, 128, 256)


class Matrix(NamedTuple):
    values: int
    scales: int
    """The two addresses. Floats have no scales."""
    dtype: str
    rows: int
    bits: int
    block: int
    """The columns that share a scale."""

    @property
    def format(self) -> str:
        """As a kernel's first template arguments."""
        return f"{FLOAT_TYPES[self.dtype]}, {self.bits}, {self.block}"


def read_matrix(values: Tensor | None, scales: Tensor | None, columns: int) -> Matrix:
    """Floats of [rows, columns], or codes and scales in the layout of ONNX Runtime's MatMulNBits."""
    floats = scales or values
    dtype = floats.dtype if floats else ""
    require(dtype in FLOAT_TYPES, "the weights or their scales are not floats of 16 bits")
    if scales is None:
        values = checked(values, "values", dtype, None, columns)
        return Matrix(values.address, 0, dtype, values.shape[0], 16, 0)
    values = checked(values, "values", "uint8", None, None, None)
    rows, blocks, block_bytes = values.shape
    block = columns // blocks
    require(block in _BLOCKS and block * blocks == columns, "the blocks do not fit the inputs")
    require(block_bytes in (block, block // 2), "the codes have neither 8 bits nor 4")
    require(rows * blocks < 1 << 32, "there are too many scales")
    scales = checked(scales, "scales", dtype, rows, blocks)
    return Matrix(values.address, scales.address, dtype, rows, 8 * block_bytes // block, block)
