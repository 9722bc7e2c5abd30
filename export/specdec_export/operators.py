"""Norms and activations: as ONNX Runtime's fused operators, or spelled out for the standard graph."""

import numpy as np

from specdec_export.graph import CONTRIB, Graph
from specdec_export.parts import Activation, Norm


def normalize(graph: Graph, norm: Norm, x: str, *, fused: bool) -> str:
    weights = _weights(graph, norm)
    if norm.centred or fused:
        kind = "LayerNormalization" if norm.centred else "SimplifiedLayerNormalization"
        return graph.op(kind, x, *weights, axis=-1, epsilon=norm.epsilon, stash_type=1)
    x = graph.cast(x, graph.dtype, np.float32)  # squares overflow fp16
    mean = graph.op("ReduceMean", graph.op("Mul", x, x), graph.constant([-1]))
    root = graph.op("Sqrt", graph.op("Add", mean, graph.constant(norm.epsilon, np.float32)))
    return graph.op("Mul", graph.cast(graph.op("Div", x, root), np.float32, graph.dtype), *weights)


def add_and_normalize(graph: Graph, norm: Norm, x: str, skip: str) -> list[str]:
    """norm(x + skip) and x + skip, from one node."""
    kind = "SkipLayerNormalization" if norm.centred else "SkipSimplifiedLayerNormalization"
    outputs = [True, False, False, True]
    return graph.ops(
        kind, x, skip, *_weights(graph, norm), outputs=outputs, domain=CONTRIB, epsilon=norm.epsilon
    )


def activate(graph: Graph, activation: Activation, x: str, *, fused: bool) -> str:
    match activation:
        case "silu" if fused:
            return graph.op("QuickGelu", x, domain=CONTRIB, alpha=1.0)  # x * sigmoid(alpha * x)
        case "silu":
            return graph.op("Mul", x, graph.op("Sigmoid", x))
        case "gelu":
            return graph.op("Gelu", x, domain=CONTRIB if fused else "")
        case "gelu_tanh" if fused:
            return graph.op("FastGelu", x, domain=CONTRIB)
        case "gelu_tanh":
            return graph.op("Gelu", x, approximate="tanh")
        case "relu":
            return graph.op("Relu", x)


def _weights(graph: Graph, norm: Norm) -> list[str]:
    readers = {"weight": norm.weight, "bias": norm.bias}
    return [
        graph.weight(f"{norm.name}.{kind}", read().astype(graph.dtype))
        for kind, read in readers.items()
        if read
    ]
