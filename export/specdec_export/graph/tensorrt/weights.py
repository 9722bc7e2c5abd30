"""INT4 and FP8 weights, as a DequantizeLinear before each MatMul.

TensorRT's parser wants no zero point, every scale above zero, and only whole blocks.
"""

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray

from specdec_export.checkpoint.integers import Integers
from specdec_export.graph.builder import Graph
from specdec_export.graph.weights.floats import FloatWeights, add_bias
from specdec_export.plan.builds import Build
from specdec_export.quantize.blocks import kept_integers, pack
from specdec_export.quantize.fp8 import FP8_LARGEST, own_fp8_scales
from specdec_export.trace.parts import Array, Linear

INT4_BLOCK = 64
_CLIPS = (1.0, 0.92, 0.84)
"""How much of a block's range the 16 levels may span. Each block takes the one with the least error."""
_ROWS_AT_ONCE = 64  # keeps the temporaries in the processor's cache


class DequantizedWeights(FloatWeights):
    """4 bits mean INT4, and 8 mean FP8. Embeddings and the head stay floats."""

    def __init__(self, graph: Graph, build: Build) -> None:
        super().__init__(graph)
        self._build = build

    def linear(self, linear: Linear, x: str) -> str:
        graph, int4 = self._graph, self._build.bits == 4
        if int4 and self._build.keeps_values:
            integers = kept_integers(linear, self._build)
            if integers is None or integers.bits > 4:  # floats lose nothing
                return super().linear(linear, x)
            return add_bias(graph, linear, self._kept(linear.name, integers, x))
        # The LM head's rounding errors would go straight into the logits.
        if linear.role == "head" or (int4 and linear.shape[1] % INT4_BLOCK):
            return super().linear(linear, x)
        weight = (
            self._int4(linear.name, *round_to_int4(linear.weight(), graph.dtype))
            if int4
            else self._fp8(linear)
        )
        return add_bias(graph, linear, graph.op("MatMul", x, weight))

    def _kept(self, name: str, integers: Integers, x: str) -> str:
        """A checkpoint's own integers. Zero points become a second, small product with each block's mean."""
        graph, (codes, scales, zeros, _, inputs), block = self._graph, integers, integers.group
        if inputs is not None:
            x = graph.op("Gather", x, graph.weight(f"{name}.inputs", inputs.astype(np.int32)), axis=1)
        if (negative := scales < 0).any():  # mirror those blocks, to make their scales positive
            codes = np.where(negative.repeat(block, axis=1), 15 - codes, codes)
            zeros = np.where(negative, 15 - zeros, zeros)
        steps = _positive(np.abs(scales), graph.dtype)
        y = graph.op("MatMul", x, self._int4(name, codes.astype(np.int8) - np.int8(8), steps))
        if (zeros == 8).all():
            return y
        offsets = (8 - zeros.astype(np.float32)) * steps.astype(np.float32) * block
        # In fp32, since a block's sum could overflow fp16.
        blocks = graph.reshape(graph.cast(x, graph.dtype, np.float32), -1, scales.shape[1], block)
        means = graph.op("ReduceMean", blocks, graph.constant([2]), keepdims=0)
        shift = graph.op("MatMul", means, graph.weight(f"{name}.offsets", offsets.T))
        return graph.op("Add", y, graph.cast(shift, np.float32, graph.dtype))

    def _int4(self, name: str, levels: NDArray[np.int8], scales: NDArray[np.generic]) -> str:
        graph, block = self._graph, levels.shape[1] // scales.shape[1]
        codes = graph.weight(f"{name}.codes", pack(levels.T.reshape(-1).view(np.uint8) & np.uint8(15), 4))
        stored = graph.proto.initializer[-1]  # NumPy has no type that packs two values into a byte
        stored.data_type, stored.dims[:] = onnx.TensorProto.INT4, levels.T.shape
        steps = graph.weight(f"{name}.scales", scales.T)
        return graph.op("DequantizeLinear", codes, steps, axis=0, block_size=block)

    def _fp8(self, linear: Linear) -> str:
        graph, weight = self._graph, linear.weight().T
        exact = own_fp8_scales(weight) if self._build.keeps_values else None
        scales = _positive(np.abs(weight).max(axis=0) / FP8_LARGEST if exact is None else exact, graph.dtype)
        # A scale may have been rounded down, and past its largest value this type has only NaN.
        scaled = (weight / scales.astype(np.float32)).clip(-FP8_LARGEST, FP8_LARGEST)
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
