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
from specdec_export.attention import FusedAttention, StandardAttention
from specdec_export.builds import Build, FloatName
from specdec_export.graph import WEIGHTS_FILE, Graph
from specdec_export.operators import activate, add_and_normalize, normalize
from specdec_export.parts import Attention, Embedding, FeedForward, Norm, Part, Product
from specdec_export.quantize import Quantizer
from specdec_export.trace import PLACEHOLDER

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
        logits = _Lowering(graph, parts, build, quantizer, cache).run(traced, advance)
        vocab_size = next(part.shape[0] for part in parts.values() if isinstance(part, Product))
        _add_outputs(graph, logits, vocab_size)
        graph.save(folder)
    return CacheShape(len(layers), layers[0].kv_heads, layers[0].head_size, cache)


class _Lowering:
    def __init__(
        self, graph: Graph, parts: dict[str, Part], build: Build, quantizer: Quantizer, cache: FloatName
    ) -> None:
        self.graph = graph
        self.parts = parts
        self.weights = quantizer.lowering(graph, build)
        self.fused = graph_kind(build, parts) == "fused"
        ragged = build.abilities.ragged
        self.attend = FusedAttention(graph, cache, ragged=ragged) if self.fused else StandardAttention(graph)
        self.dtype = graph.dtype  # float32 from the head on
        self.values: dict[str, str] = {}  # the trace's names -> the graph's

    def run(self, traced: onnx.GraphProto, advance: Callable[[], object]) -> str:
        graph, values = self.graph, self.values
        nodes = _live_nodes(traced)
        constants = {
            n.output[0]: numpy_helper.to_array(n.attribute[0].t) for n in nodes if n.op_type == "Constant"
        }
        norms = {n.input[0]: (n.output[0], part) for n in nodes if isinstance(part := self._part(n), Norm)}
        for value in traced.input:
            if any(value.name in _data_inputs(node) for node in nodes):
                values[value.name] = graph.reshape(graph.input(value.name, np.int32, [1, "tokens"]), -1)
        for node in nodes:
            result, inputs = node.output[0], _data_inputs(node)
            if part := self._part(node):
                if result not in values:  # else it is a norm that went with its Add
                    graph.scope = node.attribute[0].s.decode()
                    values[result] = self._lower(part, values[inputs[0]])
                advance()
            elif node.op_type in _IDLE and inputs[0] in constants:
                constants[result] = constants[inputs[0]]
            elif node.op_type in _IDLE:
                values[result] = values[inputs[0]]
            elif node.op_type == "Add" and self.fused and result in norms and set(inputs) <= set(values):
                normed, norm = norms[result]
                graph.scope = norm.name
                values[normed], values[result] = add_and_normalize(graph, norm, *(values[x] for x in inputs))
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
        graph, product = self.graph, self.weights.product
        match part:
            case Embedding():
                x = self.weights.embedding(part, x)
                return x if part.scale == 1 else graph.op("Mul", x, graph.constant(part.scale, graph.dtype))
            case Norm():
                return normalize(graph, part, x, fused=self.fused)
            case Attention():
                return product(part.out, self.attend(part, product(part.qkv, x)))
            case FeedForward() if part.gated:
                gate, up = graph.split(product(part.up, x), *[part.down.shape[1]] * 2)
                return product(
                    part.down, graph.op("Mul", activate(graph, part.activation, gate, fused=self.fused), up)
                )
            case FeedForward():
                return product(
                    part.down, activate(graph, part.activation, product(part.up, x), fused=self.fused)
                )
            case Product():
                wanted = graph.op("Gather", x, graph.input("logit_index", np.int32, ["wanted"]))
                self.dtype = np.dtype(np.float32)
                return graph.cast(product(part, wanted), graph.dtype, np.float32)


def _data_inputs(node: onnx.NodeProto) -> list[str]:
    return list(node.input[:1] if node.op_type in _IDLE else node.input)


def _live_nodes(traced: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes whose values reach the logits, in order. That leaves out all arithmetic on shapes."""
    needed, nodes = {traced.output[0].name}, []
    for node in reversed(traced.node):
        if needed.intersection(node.output):
            needed.update(_data_inputs(node))
            nodes.append(node)
    return nodes[::-1]


def _add_outputs(graph: Graph, logits: str, vocab_size: int) -> None:
    """Reduce the logits inside the graph, so that a device seldom has to hand over a whole row."""
    graph.scope = "scores"
    count = min(TOP_CANDIDATES, vocab_size)
    logits = graph.output("logits", logits, np.float32, ["wanted", vocab_size])
    top, ids = graph.ops("TopK", logits, graph.constant([count]), outputs=[True, True], axis=-1)
    top = graph.output("top_logits", top, np.float32, ["wanted", count])
    graph.output("top_ids", graph.cast(ids, np.int64, np.int32), np.int32, ["wanted", count])
    shifted = graph.op("Sub", logits, graph.op("Gather", top, graph.constant([0], np.int32), axis=1))
    scaled = graph.op("Mul", shifted, graph.input("inverse_temperature", np.float32, ["wanted", 1]))
    mass = graph.op("ReduceSum", graph.op("Exp", scaled), graph.constant([1]))
    graph.output("mass", mass, np.float32, ["wanted", 1])
