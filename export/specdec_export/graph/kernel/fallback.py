"""Each of specdec's operators as an ONNX function of built-in ones.

With the library registered, ONNX Runtime runs our operator; without it, it inlines the function. What a
function does to its weights is folded into constants at load.
"""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from specdec.backend.kernels import DOMAIN, PANEL
from specdec.model import TOP_CANDIDATES
from specdec_export.graph.attention import AttentionInputs, grouped_query_attention
from specdec_export.graph.builder import CONTRIB, Graph, opsets_of
from specdec_export.graph.kernel.inputs import LinearInputs
from specdec_export.graph.operators import activate, normalize, reduce_logits
from specdec_export.quantize.conditioning import GROUP, rotation


def add_fallbacks(graph: Graph) -> None:
    """Nodes that differ in shape or form get different overloads of their operator's function."""
    proto = graph.proto
    known = {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in proto.initializer}
    for value in (*proto.input, *proto.output):
        tensor = value.type.tensor_type
        known[value.name] = (tensor.elem_type, [dimension.dim_value for dimension in tensor.shape.dim])
    overloads: dict[bytes, str] = {}
    for node in proto.node:
        if node.domain == DOMAIN:
            function = _FunctionBody(node, known).function()
            key = function.SerializeToString()
            if key not in overloads:
                overloads[key] = function.overload = str(len(overloads))
                graph.functions.append(function)
            node.overload = overloads[key]


class _FunctionBody(Graph):
    """The body of the function that replaces one node."""

    def __init__(self, node: onnx.NodeProto, known: dict[str, tuple[int, list[int]]]) -> None:
        super().__init__(io.BytesIO(), "float32")
        self._node = node
        self._parameters = [f"input_{index}" for index in range(len(node.input))]
        pairs = list(zip(self._parameters, node.input, strict=True))
        self.inputs = [parameter if given else "" for parameter, given in pairs]
        self.shapes = {parameter: known[given][1] for parameter, given in pairs if given in known}
        self.types = {
            p: helper.tensor_dtype_to_np_dtype(known[given][0]) for p, given in pairs if given in known
        }
        self.attributes: dict[str, Any] = {a.name: helper.get_attribute_value(a) for a in node.attribute}

    def function(self) -> onnx.FunctionProto:
        results, nodes = _BODIES[self._node.op_type](self), self.proto.node
        return helper.make_function(
            DOMAIN,
            self._node.op_type,
            self._parameters,
            results,
            nodes,
            opsets_of(nodes),
            list(self.attributes),
        )

    def weight(self, name: str, array: NDArray[Any]) -> str:
        return self.op("Constant", value=numpy_helper.from_array(array))

    def widen(self, value: str) -> str:
        return self.cast(value, self.types[value], np.float32)

    def first_columns(self, value: str, count: int, among: int) -> str:
        bounds = (self.constant([number]) for number in (0, count, 1))
        return value if count == among else self.op("Slice", value, *bounds)

    def matrix(self, panels: str) -> str:
        """Floats [panels, K, PANEL] -> [K, N]"""
        return self.reshape(
            self.op("Transpose", self.widen(panels), perm=[1, 0, 2]), self.shapes[panels][1], -1
        )

    def rotate(self, x: str, matrix: NDArray[np.float32], in_features: int) -> str:
        rotated = self.op("MatMul", self.reshape(x, -1, GROUP), self.constant(matrix, np.float32))
        return self.reshape(rotated, -1, in_features)

    def normalize(self, x: str, *weights: str) -> str:
        epsilon, centred = self.attributes["epsilon"], bool(self.attributes["centred"])
        return normalize(self, x, list(filter(None, weights)), epsilon, centred=centred, fused=False)


def _linear(body: _FunctionBody) -> Sequence[str]:
    inputs, attributes = LinearInputs(*body.inputs), body.attributes
    x = body.normalize(inputs.x, inputs.norm_weight, inputs.norm_bias) if inputs.norm_weight else inputs.x
    if missing := -attributes["input_size"] % GROUP:
        x = body.op("Pad", x, body.constant([0, 0, 0, missing]))
    y = (
        _quantized_matmul(body, inputs, x)
        if inputs.scales
        else body.op("MatMul", x, body.matrix(inputs.values))
    )
    if inputs.outliers:
        y = body.op(
            "Gemm", body.op("Gather", x, inputs.outliers, axis=1), body.matrix(inputs.outlier_weights), y
        )
    if inputs.bias:
        y = body.op("Add", y, inputs.bias)

    width, up = body.shapes[inputs.values][0] * PANEL, ""
    if attributes["gated"]:
        width //= 2
        halves = body.split(body.reshape(y, -1, PANEL), PANEL // 2, PANEL // 2)
        y, up = (body.reshape(half, -1, width) for half in halves)
    if "activation" in attributes:
        y = activate(body, attributes["activation"].decode(), y, fused=True)
    y = body.first_columns(body.op("Mul", y, up) if up else y, attributes["output_size"], width)
    return [body.op("Add", y, inputs.residual) if inputs.residual else y]


def _quantized_matmul(body: _FunctionBody, inputs: LinearInputs, x: str) -> str:
    (panels, groups, _), (in_features,) = body.shapes[inputs.scales], body.shapes[inputs.factors]
    bits, matrix = _bits(body, inputs), rotation()
    if bits == 4:  # the kernel packs inputs i and i + 4 in a byte, and MatMulNBits expects i and i + 1
        matrix = matrix.reshape(GROUP, -1, 2, 4).swapaxes(2, 3).reshape(GROUP, GROUP)
    return body.op(
        "MatMulNBits",
        body.rotate(body.op("Mul", x, inputs.factors), matrix, in_features),
        body.reshape(body.op("Transpose", inputs.values, perm=[0, 2, 1, 3]), panels * PANEL, groups, -1),
        body.reshape(body.op("Transpose", body.widen(inputs.scales), perm=[0, 2, 1]), -1, groups),
        domain=CONTRIB,
        N=panels * PANEL,
        K=in_features,
        bits=bits,
        block_size=in_features // groups,
        accuracy_level=4,
    )


def _bits(body: _FunctionBody, inputs: LinearInputs) -> int:
    return 32 * body.shapes[inputs.values][1] // body.shapes[inputs.factors][0]


def _embedding(body: _FunctionBody) -> Sequence[str]:
    inputs, size = LinearInputs(*body.inputs), body.attributes["output_size"]
    ids, in_features = body.cast(inputs.x, np.int32, np.int64), size + -size % GROUP
    panel = body.op("Div", ids, body.constant(PANEL))
    column = body.reshape(body.op("Mod", ids, body.constant(PANEL)), -1, 1)

    def rows(panels: str) -> str:
        """[panels, K, PANEL, ...] -> floats [T, K, ...]"""
        order = [0, 2, 1, 3][: len(body.shapes[panels])]
        by_column = body.op("Transpose", body.op("Gather", panels, panel), perm=order)
        return body.cast(body.op("GatherND", by_column, column, batch_dims=1), body.types[panels], np.float32)

    y = rows(inputs.values)
    if inputs.scales:
        bits, groups = _bits(body, inputs), body.shapes[inputs.scales][1]
        if bits == 4:
            sixteen = body.constant(16, np.float32)
            high = body.op("Floor", body.op("Div", y, sixteen))
            y = body.op("Concat", body.op("Sub", y, body.op("Mul", high, sixteen)), high, axis=-1)
        y = body.op(
            "Sub",
            body.reshape(y, -1, groups, in_features // groups),
            body.constant(1 << bits - 1, np.float32),
        )
        y = body.op("Mul", y, body.reshape(rows(inputs.scales), -1, groups, 1))
        y = body.op("Mul", body.rotate(y, rotation(), in_features), inputs.factors)
    if inputs.outliers:
        places = body.op(
            "Equal", body.reshape(inputs.outliers, -1, 1), body.constant(np.arange(in_features), np.int32)
        )
        y = body.op("Gemm", rows(inputs.outlier_weights), body.cast(places, bool, np.float32), y)
    return [body.first_columns(y, size, in_features)]


def _attention(body: _FunctionBody) -> Sequence[str]:
    inputs, attributes = AttentionInputs(*body.inputs), body.attributes
    cache, (_, kv_heads, _, head_size) = body.types[inputs.past_key], body.shapes[inputs.past_key]
    if inputs.cos:
        cos, sin = (body.cast(table, np.float32, cache) for table in (inputs.cos, inputs.sin))
        inputs = inputs._replace(cos=cos, sin=sin)
    return grouped_query_attention(
        body,
        inputs,
        cache,
        head_size,
        num_heads=attributes["heads"],
        kv_num_heads=kv_heads,
        scale=attributes["scale"],
        local_window_size=attributes.get("window"),
        softcap=attributes.get("softcap"),
    )


def _reduce_logits(body: _FunctionBody) -> Sequence[str]:
    logits, inverse_temperature = body.inputs
    return reduce_logits(body, logits, inverse_temperature, min(TOP_CANDIDATES, body.shapes[logits][1]))


_BODIES: dict[str, Callable[[_FunctionBody], Sequence[str]]] = {
    "Linear": _linear,
    "Embedding": _embedding,
    "Norm": lambda body: [body.normalize(*body.inputs)],
    "Attention": _attention,
    "ReduceLogits": _reduce_logits,
}
