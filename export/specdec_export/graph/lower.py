"""Turns the trace into one provider's graph: each placeholder becomes that provider's operators.

Hidden states are [T, hidden size] throughout: the tokens of all sequences, concatenated.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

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
from specdec.model import TOP_CANDIDATES
from specdec_export.graph.assistant import add_assistant_features, lower_assistant
from specdec_export.graph.builder import HEAD_FILE, OPSET, WEIGHTS_FILE, Graph
from specdec_export.graph.cuda_kernel import CudaKernelOperators, can_attend
from specdec_export.graph.head import add_features, lower_head
from specdec_export.graph.kernel.operators import KernelOperators
from specdec_export.graph.operators import BuiltinOperators, Operators
from specdec_export.graph.paged import PagedOperators
from specdec_export.graph.recurrent import state_shape
from specdec_export.graph.tensorrt.operators import TENSORRT_OPSET, TensorRTOperators
from specdec_export.graph.walk import Lowering
from specdec_export.graph.weights.base import Weights
from specdec_export.graph.weights.calibrated import CalibratedWeights
from specdec_export.graph.weights.floats import FloatWeights
from specdec_export.graph.weights.fp8 import Fp8Weights
from specdec_export.plan.builds import Build, FloatName
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.parts import (
    AnyHead,
    Assistant,
    Attention,
    Linear,
    Part,
)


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
        lowering = Lowering(graph, parts, operators)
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
    uneven = each if len(set(each)) > 1 else ()
    latent_size = layers[0].latent.size if layers[0].latent else None
    return CacheShape(len(each), each[0].heads, each[0].head_size, dtype, uneven, state, latent_size)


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
