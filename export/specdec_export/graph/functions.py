"""Gives each node of specdec's domain an ONNX function, so that its graph runs without our library.

With the library registered, ONNX Runtime runs our operator; without it, it inlines the function. What a
function does to its weights is folded into constants at load.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from specdec.backend.kernels import DOMAIN
from specdec_export.graph.builder import Graph, opsets_of
from specdec_export.graph.operators import normalize

Known = Mapping[str, tuple[int, list[int]]]
"""The ONNX type and the shape of a graph's weights, inputs and outputs, by name."""


class FunctionBody(Graph):
    """The body of the function that replaces one node. It computes in float32."""

    def __init__(self, node: onnx.NodeProto, known: Known) -> None:
        super().__init__(io.BytesIO(), "float32")
        self.parameters = [f"input_{index}" for index in range(len(node.input))]
        pairs = list(zip(self.parameters, node.input, strict=True))
        self.inputs = [parameter if given else "" for parameter, given in pairs]
        self.shapes = {parameter: known[given][1] for parameter, given in pairs if given in known}
        self.types = {
            p: helper.tensor_dtype_to_np_dtype(known[given][0]) for p, given in pairs if given in known
        }
        self.attributes: dict[str, Any] = {a.name: helper.get_attribute_value(a) for a in node.attribute}

    def weight(self, name: str, array: NDArray[Any]) -> str:
        return self.op("Constant", value=numpy_helper.from_array(array))

    def normalize(self, x: str, weight: str, bias: str = "") -> str:
        """With the node's own `epsilon` and `centred`."""
        epsilon, centred = self.attributes.get("epsilon", 0.0), bool(self.attributes.get("centred"))
        if centred:
            return normalize(self, x, [weight, bias], epsilon, centred=True, fused=False)
        y = normalize(self, x, [weight], epsilon, centred=False, fused=False)
        return self.op("Add", y, bias) if bias else y

    def finish_product(self, y: str, residual: str) -> str:
        """The last steps of a linear layer: its `scale`, and then the residual."""
        if scale := self.attributes.get("scale"):
            y = self.op("Mul", y, self.constant(scale, np.float32))
        return self.op("Add", y, residual) if residual else y


_Body = TypeVar("_Body", bound=FunctionBody)


def add_functions(
    graph: Graph,
    proto: onnx.GraphProto,
    new_body: Callable[[onnx.NodeProto, Known], _Body],
    writers: Mapping[str, Callable[[_Body], Sequence[str]]],
) -> None:
    """Add to `graph` the functions of `proto`'s nodes. `writers` fill a body, by the name of its operator.

    Nodes that differ in shape or form get different overloads of their operator's function.
    """
    known = {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in proto.initializer}
    for value in (*proto.input, *proto.output):
        tensor = value.type.tensor_type
        known[value.name] = (tensor.elem_type, [dimension.dim_value for dimension in tensor.shape.dim])
    overloads: dict[bytes, str] = {}
    for node in proto.node:
        if node.domain != DOMAIN:
            continue
        body = new_body(node, known)
        results, nodes = writers[node.op_type](body), body.proto.node
        function = helper.make_function(
            DOMAIN, node.op_type, body.parameters, results, nodes, opsets_of(nodes), list(body.attributes)
        )
        key = function.SerializeToString()
        if key not in overloads:
            overloads[key] = function.overload = str(len(overloads))
            graph.functions.append(function)
        node.overload = overloads[key]
