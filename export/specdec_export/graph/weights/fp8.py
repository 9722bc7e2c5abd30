"""FP8 (E4M3) weights for CUDA's MatMulBlockQuantizedFp8Weight. The activations keep their 16 bits."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from specdec.bundle.outline import FP8_MATMUL
from specdec_export.graph.builder import CONTRIB, Graph
from specdec_export.graph.weights.floats import FloatWeights, stored_bias
from specdec_export.plan.builds import Build
from specdec_export.quantize.fp8 import FP8_LARGEST, own_fp8_scales
from specdec_export.trace.parts import Array, Linear

BLOCK = 128
"""How many inputs share a scale, where the layer and the checkpoint allow that many."""
_BLOCKS_AT_ONCE = 4096  # keeps the temporaries small


class Fp8Weights(FloatWeights):
    """Implements `Weights`. The embedding and the LM head stay floats."""

    def __init__(self, graph: Graph, build: Build) -> None:
        super().__init__(graph, by_rows=True)
        self._build = build
        self._inputs: dict[str, list[str]] = {}

    def linear(self, linear: Linear, x: str) -> str:
        graph, build = self._graph, self._build
        group = build.source.group if build.source and build.keeps_values else 0
        block = math.gcd(BLOCK, linear.shape[1], group)
        # The LM head's rounding errors would go straight into the logits. With a block that is too small,
        # the operator would expand the weight in every pass.
        if linear.role == "head" or block < build.abilities.fp8_block:
            return super().linear(linear, x)
        if linear.name not in self._inputs:
            codes, scales = round_to_fp8(linear.weight(), block, is_fp8=build.keeps_values)
            self._inputs[linear.name] = [
                graph.weight(f"{linear.name}.codes", codes),
                graph.weight(f"{linear.name}.scales", scales),
                "",  # a scale that would round the activations too
                stored_bias(graph, linear),
            ]
        return graph.op(FP8_MATMUL, x, *self._inputs[linear.name], domain=CONTRIB, block_size=block)


def round_to_fp8(weight: Array, block: int, *, is_fp8: bool = False) -> tuple[NDArray[Any], Array]:
    """[N, K] -> codes [N, K] and scales [N, K / block].

    `is_fp8` says that each block is FP8 values times a scale already. They are then kept exactly.
    """
    blocks = weight.reshape(-1, block)
    codes = np.empty(blocks.shape, ml_dtypes.float8_e4m3fn)
    scales = np.empty(len(blocks), np.float32)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        some = slice(start, start + _BLOCKS_AT_ONCE)
        found = own_fp8_scales(blocks[some].T) if is_fp8 else np.abs(blocks[some]).max(axis=1) / FP8_LARGEST
        scales[some] = np.maximum(found, np.finfo(np.float32).tiny)  # a block of zeros needs a scale too
        # The division may round up, and past its largest value this type has only NaN.
        codes[some] = (blocks[some] / scales[some, None]).clip(-FP8_LARGEST, FP8_LARGEST)
    return codes.reshape(weight.shape), scales.reshape(len(weight), -1)


@contextlib.contextmanager
def in_standard_operators(graphs: Iterable[Path]) -> Iterator[None]:
    """Inside this block, those graph files compute their FP8 products in operators that the CPU has.

    They read the same stored weights, so a self-check needs no GPU. The files are put back afterwards.
    """
    originals = {path: path.read_bytes() for path in graphs}
    try:
        for path, content in originals.items():
            model = onnx.load_model_from_string(content)
            _expand_products(model.graph)
            path.write_bytes(model.SerializeToString())
        yield
    finally:
        for path, content in originals.items():
            path.write_bytes(content)


def _expand_products(graph: onnx.GraphProto) -> None:
    weights = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {name: np.array(tensor.dims, np.int64) for name, tensor in weights.items()}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.op_type != FP8_MATMUL:
            nodes.append(node)
            continue
        x, codes, scales = node.input[:3]
        bias = node.input[4:]
        # In this opset DequantizeLinear takes one scale for each row, so each block becomes a row.
        block_count = int(shapes[scales].prod())
        weights[codes].dims[:] = block_count, helper.get_node_attr_value(node, "block_size")
        weights[scales].dims[:] = [block_count]
        shape, blocks, weight, wide_x, product, narrow = (f"{node.name}/step:{n}" for n in range(6))
        nodes += [
            helper.make_node("Constant", [], [shape], value=numpy_helper.from_array(shapes[codes])),
            helper.make_node("DequantizeLinear", [codes, scales], [blocks], axis=0),
            helper.make_node("Reshape", [blocks, shape], [weight]),
            helper.make_node("Cast", [x], [wide_x], to=TensorProto.FLOAT),
            helper.make_node("Gemm", [wide_x, weight], [product], transB=1),
            helper.make_node("CastLike", [product, x], [narrow]),
            helper.make_node("Add" if bias else "Identity", [narrow, *bias], node.output),
        ]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
