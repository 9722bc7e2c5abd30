"""Turns the trace into one provider's graph: each placeholder becomes that provider's operators.

Hidden states are [T, hidden size] throughout: the tokens of all sequences, concatenated.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from specdec.bundle import CacheShape, GraphKind
from specdec.errors import BundleError
from specdec.model import TOP_CANDIDATES
from specdec_export.graph.builder import OPSET, WEIGHTS_FILE, Graph
from specdec_export.graph.kernel.operators import KernelOperators
from specdec_export.graph.operators import BuiltinOperators, Operators
from specdec_export.graph.paged import PagedOperators
from specdec_export.graph.tensorrt.operators import TENSORRT_OPSET, TensorRTOperators
from specdec_export.graph.weights.calibrated import CalibratedWeights
from specdec_export.graph.weights.floats import FloatWeights
from specdec_export.plan.builds import Build, FloatName
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.nodes import NO_OPS, data_inputs, live_nodes
from specdec_export.trace.parts import PLACEHOLDER, Attention, Embedding, FeedForward, Linear, Norm, Part

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Tanh"}


def graph_kind(build: Build, parts: dict[str, Part]) -> GraphKind:
    """The provider's usual kind, or the standard graph where its fused attention lacks a needed soft cap."""
    capped = any(isinstance(part, Attention) and part.softcap for part in parts.values())
    return "standard" if capped and not build.abilities.softcap else build.abilities.kind


def write_graph(
    folder: Path,
    traced: onnx.GraphProto,
    parts: dict[str, Part],
    build: Build,
    quantizer: Quantizer,
    on_progress: Callable[[], object],
) -> CacheShape:
    """Write the graph and its weights into `folder`. `on_progress` is called after each part."""
    folder.mkdir(parents=True)
    layers = [part for part in parts.values() if isinstance(part, Attention)]
    cache = quantizer.cache_type(build, layers)
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        graph = Graph(weights, build.dtype)
        operators = _choose_operators(graph, build, quantizer, cache, graph_kind(build, parts))
        logits = _Lowering(graph, parts, operators).run(traced, on_progress)
        vocab_size = next(part.shape[0] for part in parts.values() if isinstance(part, Linear))
        _add_outputs(graph, operators, logits, vocab_size)
        operators.finish()
        graph.save(folder, TENSORRT_OPSET if build.abilities.kind == "in-place" else OPSET)
    return CacheShape(len(layers), layers[0].kv_heads, layers[0].head_size, cache)


def _choose_operators(
    graph: Graph, build: Build, quantizer: Quantizer, cache: FloatName, kind: GraphKind
) -> Operators:
    if build.abilities.kernel:
        return KernelOperators(graph, build, quantizer, cache)
    if kind == "in-place":
        return TensorRTOperators(graph, build)
    weights = (
        CalibratedWeights(graph, build, quantizer.conditioners) if build.quantized else FloatWeights(graph)
    )
    if build.abilities.paged:
        return PagedOperators(graph, weights, cache)
    return BuiltinOperators(graph, weights, cache, fused=kind == "fused", ragged=build.abilities.ragged)


class _Lowering:
    """Walks the trace in order, and adds the graph's nodes for each of its nodes."""

    def __init__(self, graph: Graph, parts: dict[str, Part], operators: Operators) -> None:
        self.graph = graph
        self.parts = parts
        self.operators = operators
        self.dtype = graph.dtype  # of the current value: float32 after the LM head
        self.values: dict[str, str] = {}  # the trace's names -> the graph's

    def run(self, traced: onnx.GraphProto, on_progress: Callable[[], object]) -> str:
        """Returns the name of the logits."""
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
                if result not in values:  # else it is a norm that was fused with the Add before it
                    graph.scope = node.attribute[0].s.decode()
                    values[result] = self._lower(part, values[inputs[0]])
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
        graph, operators, linear = self.graph, self.operators, self.operators.linear
        match part:
            case Embedding():
                x = operators.embedding(part, x)
                return x if part.scale == 1 else graph.op("Mul", x, graph.constant(part.scale, graph.dtype))
            case Norm():
                return operators.normalize(part, x)
            case Attention():
                return linear(part.out, operators.attend(part, linear(part.qkv, x)))
            case FeedForward():
                return linear(part.down, operators.up_projection(part, x))
            case Linear():
                selected = graph.op("Gather", x, graph.input("logit_index", np.int32, ["wanted"]))
                self.dtype = np.dtype(np.float32)
                return graph.cast(linear(part, selected), graph.dtype, np.float32)


def _add_outputs(graph: Graph, operators: Operators, logits: str, vocab_size: int) -> None:
    """Reduce the logits inside the graph, so that a whole row seldom has to be copied from a device."""
    graph.scope = "scores"
    count = min(TOP_CANDIDATES, vocab_size)
    logits = graph.output("logits", logits, np.float32, ["wanted", vocab_size])
    inverse_temperature = graph.input("inverse_temperature", np.float32, ["wanted", 1])
    top, ids, denominator = operators.reduce_logits(logits, inverse_temperature, count)
    graph.output("top_logits", top, np.float32, ["wanted", count])
    graph.output("top_ids", ids, np.int32, ["wanted", count])
    graph.output("mass", denominator, np.float32, ["wanted", 1])
