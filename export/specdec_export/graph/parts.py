"""Each kind of part, put together from one provider's operators."""

import numpy as np

from specdec_export.graph.builder import Graph
from specdec_export.graph.operators import Operators
from specdec_export.trace.parts import (
    Attention,
    DeltaNet,
    Embedding,
    Experts,
    FeedForward,
    Linear,
    Mamba,
    Norm,
    Part,
    ShortConvolution,
)


def lower_part(graph: Graph, operators: Operators, part: Part, x: str, router_input: str = "") -> str:
    """[T, ...] -> [T, ...]. The LM head gives float32, and only for the positions that are scored."""
    linear = operators.linear
    match part:
        case Embedding():
            x = operators.embedding(part, x)
            return x if part.scale == 1 else graph.op("Mul", x, graph.constant(part.scale, graph.dtype))
        case Norm(groups=1):
            return operators.normalize(part, x)
        case Norm():
            normed = operators.normalize(part, graph.reshape(x, -1, part.size))
            return graph.reshape(normed, -1, part.groups * part.size)
        case Attention(gated=True):
            qkv, gate = graph.split(linear(part.qkv, x), sum(part.sizes), part.sizes[0])
            return linear(part.out, _gate(graph, operators.attend(part, qkv), gate))
        case Attention():
            qkv = graph.projections[part.layer] = linear(part.qkv, x)
            return linear(part.out, operators.attend(part, qkv))
        case FeedForward():
            return linear(part.down, operators.up_projection(part, x))
        case Experts():
            routed = operators.experts(part, x, linear(part.router, router_input or x))
            if part.shared is None:
                return routed
            shared = lower_part(graph, operators, part.shared, x)
            if part.shared_gate:
                shared = _gate(graph, shared, linear(part.shared_gate, x))
            return graph.op("Add", routed, shared)
        case ShortConvolution() | DeltaNet() | Mamba():
            return linear(part.out, operators.recur(part, linear(part.projection, x)))
        case Linear(role="head"):
            return operators.logits(part, x, graph.input("logit_index", np.int32, ["wanted"]))
        case Linear():
            return linear(part, x)


def _gate(graph: Graph, x: str, gate: str) -> str:
    return graph.op("Mul", x, graph.op("Sigmoid", gate))
