"""Turns the trace into one provider's graph: each placeholder becomes that provider's operators.

Hidden states are [T, hidden size] throughout: the tokens of all rows, end to end.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from specdec.bundle import CacheShape, GraphKind
from specdec.errors import BundleError
from specdec.model import TOP_CANDIDATES
from specdec_export.builds import Build
from specdec_export.graph import OPSET, WEIGHTS_FILE, Graph
from specdec_export.kernel import KernelOperators
from specdec_export.operators import Operators, StockOperators
from specdec_export.paged import PagedOperators
from specdec_export.parts import PLACEHOLDER, Attention, Embedding, FeedForward, Norm, Part, Product
from specdec_export.quantize import Quantizer
from specdec_export.tensorrt import TENSORRT_OPSET, TensorRTOperators

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Tanh"}
# Between the parts, these only restate the shape or the type that a value already has.
_IDLE = {"Cast", "Identity", "Reshape"}


def graph_kind(build: Build, parts: dict[str, Part]) -> GraphKind:
    capped = any(isinstance(part, Attention) and part.softcap for part in parts.values())
    return "standard" if capped and not build.abilities.softcap else build.abilities.kind


def write_graph(
    folder: Path,
    traced: onnx.GraphProto,
    parts: dict[str, Part],
    build: Build,
    quantizer: Quantizer,
    advance: Callable[[], object],
) -> CacheShape:
    """Write the graph and its weights into `folder`. `advance` is called after each part."""
    folder.mkdir(parents=True)
    layers = [part for part in parts.values() if isinstance(part, Attention)]
    cache = quantizer.cache_type(build, layers)
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        graph = Graph(weights, build.dtype)
        operators: Operators
        in_place = build.abilities.kind == "in-place"
        if build.abilities.kernel:
            operators = KernelOperators(graph, build, quantizer, cache)
        elif in_place:
            operators = TensorRTOperators(graph, build)
        elif build.abilities.paged:
            operators = PagedOperators(graph, quantizer.lowering(graph, build), cache)
        else:
            fused, ragged = graph_kind(build, parts) == "fused", build.abilities.ragged
            operators = StockOperators(
                graph, quantizer.lowering(graph, build), cache, fused=fused, ragged=ragged
            )
        logits = _Lowering(graph, parts, operators).run(traced, advance)
        vocab_size = next(part.shape[0] for part in parts.values() if isinstance(part, Product))
        _add_outputs(graph, operators, logits, vocab_size)
        operators.finish()
        graph.save(folder, TENSORRT_OPSET if in_place else OPSET)
    return CacheShape(len(layers), layers[0].kv_heads, layers[0].head_size, cache)


class _Lowering:
    def __init__(self, graph: Graph, parts: dict[str, Part], operators: Operators) -> None:
        self.graph = graph
        self.parts = parts
        self.operators = operators
        self.dtype = graph.dtype  # float32 from the head on
        self.values: dict[str, str] = {}  # the trace's names -> the graph's

    def run(self, traced: onnx.GraphProto, advance: Callable[[], object]) -> str:
        graph, values = self.graph, self.values
        nodes = live_nodes(traced)
        constants = {
            n.output[0]: numpy_helper.to_array(n.attribute[0].t) for n in nodes if n.op_type == "Constant"
        }
        norms = {n.input[0]: (n.output[0], part) for n in nodes if isinstance(part := self._part(n), Norm)}
        for value in traced.input:
            if any(value.name in data_inputs(node) for node in nodes):
                values[value.name] = graph.reshape(graph.input(value.name, np.int32, [1, "tokens"]), -1)
        for node in nodes:
            result, inputs = node.output[0], data_inputs(node)
            if part := self._part(node):
                if result not in values:  # else it is a norm that went with its Add
                    graph.scope = node.attribute[0].s.decode()
                    values[result] = self._lower(part, values[inputs[0]])
                advance()
            elif node.op_type in _IDLE and inputs[0] in constants:
                constants[result] = constants[inputs[0]]
            elif node.op_type in _IDLE:
                values[result] = values[inputs[0]]
            elif node.op_type == "Add" and result in norms and set(inputs) <= set(values):
                normed, norm = norms[result]
                graph.scope = norm.name
                terms = [values[x] for x in inputs]
                values[normed], values[result] = self.operators.add_and_normalize(norm, *terms)
            elif node.op_type in _ELEMENTWISE:
                operands = [values.get(x) or graph.constant(constants[x], self.dtype) for x in inputs]
                values[result] = graph.op(node.op_type, *operands)
            elif node.op_type != "Constant":
                raise BundleError(
                    f"The model's trace has a {node.op_type} node, which has no fused form. "
                    "Install the transformers release that the `export` extra names."
                )
        return values[traced.output[0].name]

    def _part(self, node: onnx.NodeProto) -> Part | None:
        return self.parts[node.attribute[0].s.decode()] if node.op_type == PLACEHOLDER else None

    def _lower(self, part: Part, x: str) -> str:
        graph, operators, product = self.graph, self.operators, self.operators.product
        match part:
            case Embedding():
                x = operators.embedding(part, x)
                return x if part.scale == 1 else graph.op("Mul", x, graph.constant(part.scale, graph.dtype))
            case Norm():
                return operators.normalize(part, x)
            case Attention():
                return product(part.out, operators.attend(part, product(part.qkv, x)))
            case FeedForward():
                return product(part.down, operators.activated(part, x))
            case Product():
                wanted = graph.op("Gather", x, graph.input("logit_index", np.int32, ["wanted"]))
                self.dtype = np.dtype(np.float32)
                return graph.cast(product(part, wanted), graph.dtype, np.float32)


def data_inputs(node: onnx.NodeProto) -> list[str]:
    return list(node.input[:1] if node.op_type in _IDLE else node.input)


def live_nodes(traced: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes whose values reach the logits, in order. That leaves out all arithmetic on shapes."""
    needed, nodes = {traced.output[0].name}, []
    for node in reversed(traced.node):
        if needed.intersection(node.output):
            needed.update(data_inputs(node))
            nodes.append(node)
    return nodes[::-1]


def _add_outputs(graph: Graph, operators: Operators, logits: str, vocab_size: int) -> None:
    """Reduce the logits inside the graph, so that a device seldom has to hand over a whole row."""
    graph.scope = "scores"
    count = min(TOP_CANDIDATES, vocab_size)
    logits = graph.output("logits", logits, np.float32, ["wanted", vocab_size])
    inverse_temperature = graph.input("inverse_temperature", np.float32, ["wanted", 1])
    top, ids, mass = operators.reduce_logits(logits, inverse_temperature, count)
    graph.output("top_logits", top, np.float32, ["wanted", count])
    graph.output("top_ids", ids, np.int32, ["wanted", count])
    graph.output("mass", mass, np.float32, ["wanted", 1])
