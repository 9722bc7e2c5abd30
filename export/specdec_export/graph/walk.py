"""Walks a trace, and adds one provider's operators for each of its nodes."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import numpy_helper

from specdec.errors import BundleError
from specdec.installing import export_extra, extra_hint
from specdec_export.graph.builder import Graph
from specdec_export.graph.operators import Operators, activate
from specdec_export.graph.parts import lower_part
from specdec_export.trace.nodes import NO_OPS, data_inputs, live_nodes
from specdec_export.trace.parts import PLACEHOLDER, Activation, Linear, Norm, Part

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Tanh"}


class Lowering:
    """Walks the trace in order, and adds the graph's nodes for each of its nodes."""

    def __init__(self, graph: Graph, parts: dict[str, Part], operators: Operators) -> None:
        self.graph = graph
        self.parts = parts
        self.operators = operators
        self.values: dict[str, str] = {}  # the trace's names -> the graph's
        self._pieces: dict[str, list[str]] = {}
        self._inputs: dict[str, str] = {}  # of each part, in the order in which they run

    def input_of(self, module: str) -> str:
        """The hidden state that goes into a module, which is what goes into its first part."""
        return next(value for path, value in self._inputs.items() if f"{path}.".startswith(f"{module}."))

    def run(self, traced: onnx.GraphProto, on_progress: Callable[[], object]) -> str:
        """Returns the name of the trace's result. An input that is in `values` is not declared."""
        graph, values = self.graph, self.values
        nodes = live_nodes(traced)
        constants = {
            n.output[0]: numpy_helper.to_array(n.attribute[0].t) for n in nodes if n.op_type == "Constant"
        }
        norms = {
            n.input[0]: (n.output[0], part)
            for n in nodes
            if isinstance(part := self._part(n), Norm) and part.groups == 1
        }
        dtype = graph.dtype
        for value in traced.input:
            if value.name not in values and any(value.name in data_inputs(node) for node in nodes):
                values[value.name] = self._input(value)
        for node in nodes:
            result, inputs = node.output[0], data_inputs(node)
            if part := self._part(node):
                self._inputs[node.attribute[0].s.decode()] = values[inputs[0]]
                if result not in values:  # else it is a norm that was fused with the Add before it
                    graph.scope = node.attribute[0].s.decode()
                    values[result] = lower_part(graph, self.operators, part, *(values[x] for x in inputs))
                if isinstance(part, Linear) and part.role == "head":
                    dtype = np.dtype(np.float32)
                on_progress()
            elif node.op_type in NO_OPS and inputs[0] in constants:
                constants[result] = constants[inputs[0]]
            elif node.op_type in NO_OPS:
                values[result] = values[inputs[0]]
            elif node.op_type == "Add" and result in norms and set(inputs) <= set(values):
                normed, norm = norms[result]
                graph.scope = norm.name
                terms = [values[x] for x in inputs]
                values[normed], values[result] = self.operators.add_and_normalize(norm, *terms)
            elif node.op_type in _ELEMENTWISE:
                operands = [values.get(x) or graph.constant(constants[x], dtype) for x in inputs]
                values[result] = graph.op(node.op_type, *operands)
            elif node.op_type == "Gelu":
                kind: Activation = "gelu_tanh" if any(a.s == b"tanh" for a in node.attribute) else "gelu"
                values[result] = activate(graph, kind, values[inputs[0]], fused=True)
            elif node.op_type == "Gather" and inputs[1] in constants:
                count = sum(other.op_type == "Gather" and other.input[0] == inputs[0] for other in nodes)
                values[result] = self._split(values[inputs[0]], count)[constants[inputs[1]].item()]
            elif node.op_type != "Constant":
                raise BundleError(
                    f"The model's trace has a {node.op_type} node, which has no fused form. "
                    f"The exporter needs its own release of transformers. {extra_hint(export_extra())}"
                )
        return values[traced.output[0].name]

    def _input(self, value: onnx.ValueInfoProto) -> str:
        """An id or a position for each token, or else a vector."""
        graph, declared = self.graph, value.type.tensor_type
        if declared.elem_type == onnx.TensorProto.FLOAT:
            return graph.input(value.name, graph.dtype, ["tokens", declared.shape.dim[-1].dim_value])
        return graph.reshape(graph.input(value.name, np.int32, [1, "tokens"]), -1)

    def _part(self, node: onnx.NodeProto) -> Part | None:
        return self.parts[node.attribute[0].s.decode()] if node.op_type == PLACEHOLDER else None

    def _split(self, value: str, count: int) -> list[str]:
        """A value that holds a vector for each layer, of which each layer picks its own."""
        if value not in self._pieces:
            self._pieces[value] = self.graph.ops(
                "Split", value, outputs=[True] * count, axis=-1, num_outputs=count
            )
        return self._pieces[value]
