"""Turns the trace into one provider's graph: each placeholder becomes that provider's operators.

Hidden states are [T, hidden size] throughout: the tokens of all sequences, concatenated.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from specdec.bundle import (
    KERNEL_GRAPH,
    KERNEL_HEAD_GRAPH,
    PAGED_GRAPH,
    PAGED_HEAD_GRAPH,
    CacheLayer,
    CacheShape,
    GraphKind,
    StateShape,
)
from specdec.errors import BundleError
from specdec.model import TOP_CANDIDATES
from specdec_export.graph.assistant import add_assistant_features, lower_assistant
from specdec_export.graph.builder import HEAD_FILE, OPSET, WEIGHTS_FILE, Graph
from specdec_export.graph.cuda_kernel import CudaKernelOperators, can_attend
from specdec_export.graph.head import add_features, lower_head
from specdec_export.graph.kernel.operators import KernelOperators
from specdec_export.graph.operators import BuiltinOperators, Operators, activate
from specdec_export.graph.paged import PagedOperators
from specdec_export.graph.parts import lower_part
from specdec_export.graph.recurrent import state_shape
from specdec_export.graph.tensorrt.operators import TENSORRT_OPSET, TensorRTOperators
from specdec_export.graph.weights.base import Weights
from specdec_export.graph.weights.calibrated import CalibratedWeights
from specdec_export.graph.weights.floats import FloatWeights
from specdec_export.graph.weights.fp8 import Fp8Weights
from specdec_export.plan.builds import Build, FloatName
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.nodes import NO_OPS, data_inputs, live_nodes
from specdec_export.trace.parts import (
    PLACEHOLDER,
    Activation,
    AnyHead,
    Assistant,
    Attention,
    Linear,
    Norm,
    Part,
)

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Tanh"}


class _ExtraFiles(NamedTuple):
    """The names of CUDA's further graphs over the same weights. None is one that is not written."""

    paged: str | None
    kernel: str | None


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
    head: AnyHead | None = None,
) -> CacheShape:
    """Write the graph and its weights into `folder`, and any head's graph beside it.

    `on_progress` is called after each part.
    """
    folder.mkdir(parents=True)
    layers = [part for part in parts.values() if isinstance(part, Attention)]
    cache = quantizer.cache_type(build, layers)
    head_layers = [layer.attention for layer in head.layers] if head else []
    # PagedAttention takes no mask, so it cannot attend within chunks, as Llama 4 does.
    paged = build.abilities.paged and not any(layer.chunk for layer in layers + head_layers)
    kernel = paged and all(can_attend(layer) for layer in layers + head_layers)
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        graph = Graph(weights, build.dtype)
        files = _ExtraFiles(PAGED_GRAPH if paged else None, KERNEL_GRAPH if kernel else None)
        operators = _choose_operators(graph, build, quantizer, cache, parts, files)
        lowering = _Lowering(graph, parts, operators)
        logits = lowering.run(traced, on_progress)
        vocab_size = next(part.shape[0] for part in parts.values() if isinstance(part, Linear))
        _add_outputs(graph, operators, logits, vocab_size)
        if head:
            taps = [lowering.input_of(path) for path in head.taps]
            if isinstance(head, Assistant):
                add_assistant_features(graph, head, taps)
            else:
                add_features(graph, operators, head, taps)
        operators.finish()
        graph.save(folder, TENSORRT_OPSET if build.abilities.kind == "in-place" else OPSET)
        if head:
            graph = Graph(weights, build.dtype, lender=graph)
            # GroupQueryAttention takes several sequences of different lengths only if it is causal.
            ragged = all(layer.causal for layer in head_layers)
            files = _ExtraFiles(PAGED_HEAD_GRAPH if paged else None, KERNEL_HEAD_GRAPH if kernel else None)
            operators = _choose_operators(graph, build, quantizer, build.float_type, parts, files, ragged)
            if isinstance(head, Assistant):
                logits = lower_assistant(graph, operators, head)
            else:
                logits = lower_head(graph, operators, head)
            _add_outputs(graph, operators, logits, head.lm_head.shape[0], head.target_ids)
            operators.finish()
            graph.save(folder, name=HEAD_FILE)
    return _cache_shape(layers, cache, state_shape(parts.values(), build.dtype))


def head_cache(head: AnyHead, build: Build) -> CacheShape:
    return _cache_shape([layer.attention for layer in head.layers], build.float_type, None)


def _cache_shape(layers: Sequence[Attention], dtype: FloatName, state: StateShape | None) -> CacheShape:
    each = tuple(CacheLayer(layer.kv_heads, layer.head_size, layer.shares) for layer in layers)
    return CacheShape(
        len(each), each[0].heads, each[0].head_size, dtype, each if len(set(each)) > 1 else (), state
    )


def _choose_operators(
    graph: Graph,
    build: Build,
    quantizer: Quantizer,
    cache: FloatName,
    parts: dict[str, Part],
    files: _ExtraFiles,
    ragged: bool = True,
) -> Operators:
    kind = graph_kind(build, parts)
    if build.abilities.kernel:
        return KernelOperators(graph, build, quantizer, cache)
    if kind == "in-place":
        return TensorRTOperators(graph, build)
    weights: Weights
    if build.precision == "fp8":
        weights = Fp8Weights(graph, build)
    elif build.quantized:
        weights = CalibratedWeights(graph, build, quantizer.conditioners)
    else:
        weights = FloatWeights(graph, by_rows=build.provider == "cuda")
    if files.paged and files.kernel:
        return CudaKernelOperators(graph, build, weights, cache, files.paged, files.kernel, ragged=ragged)
    if files.paged:
        return PagedOperators(graph, build, weights, cache, files.paged, ragged=ragged)
    return BuiltinOperators(
        graph, build, weights, cache, fused=kind == "fused", ragged=ragged and build.abilities.ragged
    )


class _Lowering:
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
        """Returns the name of the logits."""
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
            if any(value.name in data_inputs(node) for node in nodes):
                values[value.name] = graph.reshape(graph.input(value.name, np.int32, [1, "tokens"]), -1)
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
                    "Install the transformers release that the exporter's extra names."
                )
        return values[traced.output[0].name]

    def _part(self, node: onnx.NodeProto) -> Part | None:
        return self.parts[node.attribute[0].s.decode()] if node.op_type == PLACEHOLDER else None

    def _split(self, value: str, count: int) -> list[str]:
        """A value that holds a vector for each layer, of which each layer picks its own."""
        if value not in self._pieces:
            self._pieces[value] = self.graph.ops(
                "Split", value, outputs=[True] * count, axis=-1, num_outputs=count
            )
        return self._pieces[value]


def _add_outputs(
    graph: Graph,
    operators: Operators,
    logits: str,
    vocab_size: int,
    token_ids: NDArray[np.int32] | None = None,
) -> None:
    """Reduce the logits inside the graph, so that a whole row seldom has to be copied from a device.

    `token_ids` gives the token of each logit, if that is not its index.
    """
    graph.scope = "scores"
    count = min(TOP_CANDIDATES, vocab_size)
    logits = graph.output("logits", logits, np.float32, ["wanted", vocab_size])
    inverse_temperature = graph.input("inverse_temperature", np.float32, ["wanted", 1])
    top, ids, denominator = operators.reduce_logits(logits, inverse_temperature, vocab_size)
    if token_ids is not None:
        ids = graph.op("Gather", graph.weight("token_ids", token_ids), ids)
    graph.output("top_logits", top, np.float32, ["wanted", count])
    graph.output("top_ids", ids, np.int32, ["wanted", count])
    graph.output("mass", denominator, np.float32, ["wanted", 1])
