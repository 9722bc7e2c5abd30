"""INT4 and FP8 weights, as a DequantizeLinear before each MatMul.

TensorRT's parser wants no zero point, every scale above zero, and only whole blocks.
"""

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray

from specdec_export.graph.builder import Graph
from specdec_export.graph.weights.floats import FloatWeights, add_bias
from specdec_export.trace.parts import Array, Linear

INT4_BLOCK = 64
_FP8_LARGEST = 448.0
_CLIPS = (1.0, 0.92, 0.84)
"""How much of a block's range the 16 levels may span. Each block takes the one with the least error."""
_ROWS_AT_ONCE = 64  # keeps the temporaries in the processor's cache


class DequantizedWeights(FloatWeights):
    """4 bits mean INT4, and 8 mean FP8. Embeddings and the head stay floats."""

    def __init__(self, graph: Graph, bits: int) -> None:
        super().__init__(graph)
        self._bits = bits

    def linear(self, linear: Linear, x: str) -> str:
        graph, int4 = self._graph, self._bits == 4
        # The LM head's rounding errors would go straight into the logits.
        if linear.role == "head" or (int4 and linear.shape[1] % INT4_BLOCK):
            return super().linear(linear, x)
        weight = self._int4(linear) if int4 else self._fp8(linear)
        return add_bias(graph, linear, graph.op("MatMul", x, weight))

    def _int4(self, linear: Linear) -> str:
        graph = self._graph
        levels, scales = round_to_int4(linear.weight(), graph.dtype)
        nibbles = levels.T.reshape(-1).view(np.uint8) & np.uint8(15)
        codes = graph.weight(f"{linear.name}.codes", nibbles[0::2] | nibbles[1::2] << np.uint8(4))
        stored = graph.proto.initializer[-1]  # NumPy has no type that packs two values into a byte
        stored.data_type, stored.dims[:] = onnx.TensorProto.INT4, levels.T.shape
        steps = graph.weight(f"{linear.name}.scales", scales.T)
        return graph.op("DequantizeLinear", codes, steps, axis=0, block_size=INT4_BLOCK)

    def _fp8(self, linear: Linear) -> str:
        graph, weight = self._graph, linear.weight().T
        scales = _positive(np.abs(weight).max(axis=0) / _FP8_LARGEST, graph.dtype)
        # A scale may have been rounded down, and past its largest value this type has only NaN.
        scaled = (weight / scales.astype(np.float32)).clip(-_FP8_LARGEST, _FP8_LARGEST)
        codes = graph.weight(f"{linear.name}.codes", scaled.astype(ml_dtypes.float8_e4m3fn))
        return graph.op("DequantizeLinear", codes, graph.weight(f"{linear.name}.scales", scales), axis=1)


def round_to_int4(weight: Array, dtype: DTypeLike) -> tuple[NDArray[np.int8], NDArray[np.generic]]:
    """[N, K] -> levels [N, K] from -8 to 7, and positive scales [N, K / INT4_BLOCK] of type `dtype`."""
    levels, scales = [], []
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = weight[start : start + _ROWS_AT_ONCE]
        blocks = rows.reshape(len(rows), -1, INT4_BLOCK)
        widest = np.maximum(blocks.max(axis=-1, keepdims=True) / 7, blocks.min(axis=-1, keepdims=True) / -8)
        steps = np.stack([_positive(widest * clip, dtype).astype(np.float32) for clip in _CLIPS])
        tried = np.rint(blocks / steps).clip(-8, 7)
        best = np.square(tried * steps - blocks).sum(axis=-1, keepdims=True).argmin(axis=0, keepdims=True)
        levels.append(np.take_along_axis(tried, best, axis=0).astype(np.int8).reshape(rows.shape))
        scales.append(np.take_along_axis(steps, best, axis=0)[0, ..., 0].astype(dtype))
    return np.concatenate(levels), np.concatenate(scales)


def _positive(scales: Array, dtype: DTypeLike) -> NDArray[np.generic]:
    """A block of zeros needs a scale too, and a tiny one must not round to zero in fp16."""
    return np.asarray(np.maximum(scales, np.finfo(np.float16).smallest_subnormal), dtype)
