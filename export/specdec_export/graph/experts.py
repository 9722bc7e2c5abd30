"""A mixture of experts in ONNX Runtime's MoE or QMoE operator, for CUDA."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from specdec.errors import BundleError
from specdec_export.checkpoint.integers import Integers
from specdec_export.graph.builder import CONTRIB, Graph
from specdec_export.plan.builds import Build
from specdec_export.quantize.blocks import BLOCK, kept_integers, pack
from specdec_export.quantize.conditioning import pad_columns
from specdec_export.quantize.rounding import round_to_nearest
from specdec_export.trace.parts import ExpertGroups, Experts, Linear

log = logging.getLogger("specdec.export")

_TILE = 64
"""CUDA interleaves the weights of this many inputs, so both of an expert's sizes are padded to a multiple."""
_ACTIVATIONS = {"silu": "swiglu", "gelu_tanh": "geglu"}
_EXCLUDED = -1e30


class Router(NamedTuple):
    """The fields of `Experts` that choose and weigh experts, with arrays as values of the graph."""

    experts: int
    top_k: int
    sigmoid: bool
    normalized: bool
    choice_bias: str
    factors: str
    groups: ExpertGroups | None
    margin: float | None


def route(graph: Graph, router: Router, logits: str) -> tuple[str, str]:
    """float32 logits [T, experts] -> the chosen experts and their weights, both [T, top_k]."""
    if router.sigmoid:  # the CPU's Sigmoid is exact only to 6e-8, which is all of a small weight
        exponential = graph.op("Exp", graph.op("Neg", logits))
        scores = graph.op("Reciprocal", graph.op("Add", exponential, graph.constant(1, np.float32)))
    else:
        scores = graph.op("Softmax", logits)
    ranks = graph.op("Add", scores, router.choice_bias) if router.choice_bias else logits
    if router.groups:
        ranks = _in_best_groups(graph, router.groups, router.experts, ranks if router.choice_bias else scores)
    _, chosen = _top(graph, ranks, router.top_k)
    if router.margin is None:
        weights = graph.op("GatherElements", scores, chosen, axis=1)
    else:
        weights = _sparsemixer(graph, router, router.margin, logits)
    if router.normalized:
        total = graph.op("ReduceSum", weights, graph.constant([1]))
        weights = graph.op("Div", weights, graph.op("Add", total, graph.constant(1e-20, np.float32)))
    if router.factors:
        weights = graph.op("Mul", weights, graph.op("Gather", router.factors, chosen))
    return chosen, weights


def _top(graph: Graph, values: str, count: int) -> list[str]:
    return graph.ops("TopK", values, graph.constant([count]), outputs=[True, True], axis=-1)


def _in_best_groups(graph: Graph, groups: ExpertGroups, count: int, ranks: str) -> str:
    """The ranks [T, experts], with those outside each token's best groups far below all others."""
    grouped = graph.reshape(ranks, -1, groups.count, count // groups.count)
    totals = graph.op("ReduceSum", _top(graph, grouped, groups.scored_by)[0], graph.constant([2]), keepdims=0)
    _, best = _top(graph, totals, groups.chosen)
    one_hot = graph.op("Gather", graph.constant(np.eye(groups.count), np.float32), best)
    is_kept = graph.reshape(graph.op("ReduceSum", one_hot, graph.constant([1])), -1, groups.count, 1)
    is_kept = graph.op("Greater", is_kept, graph.constant(0, np.float32))
    return graph.reshape(
        graph.op("Where", is_kept, grouped, graph.constant(_EXCLUDED, np.float32)), -1, count
    )


def _sparsemixer(graph: Graph, router: Router, margin: float, logits: str) -> str:
    """The weights [T, top_k]: each chosen expert's softmax among itself and the near ones below it."""
    others = graph.reshape(_top(graph, logits, router.experts)[0], -1, 1, router.experts)
    chosen = graph.reshape(_top(graph, logits, router.top_k)[0], -1, router.top_k, 1)
    gaps = graph.op("Sub", chosen, others)
    relative = graph.op("Div", gaps, graph.op("Max", chosen, graph.op("Abs", others)))
    is_far = graph.op("Greater", relative, graph.constant(margin, np.float32))
    is_above = graph.constant(np.tri(router.top_k, router.experts, -1), bool)
    terms = graph.op("Exp", graph.op("Neg", gaps))
    terms = graph.op("Where", graph.op("Or", is_far, is_above), graph.constant(0, np.float32), terms)
    return graph.op("Reciprocal", graph.op("ReduceSum", terms, graph.constant([2]), keepdims=0))


def builtin_experts(graph: Graph, build: Build, part: Experts, x: str, router_logits: str) -> str:
    # The CPU's QMoE, on which a graph is checked where there is no GPU, normalises whatever it is told.
    plain_softmax = part.scoring == "softmax" and (part.normalized or not build.quantized)
    if plain_softmax and not (part.choice_bias or part.weighs_input or part.groups) and part.margin is None:
        return _mixture(graph, build, part, x, router_logits, part.top_k, normalized=part.normalized)

    # The operator knows only a softmax, and CUDA ignores its `router_weights`. So the graph routes, and gives
    # each choice a row of its own, whose one-hot logits leave the operator one expert with a weight of 1.
    count, size, top_k = len(part.experts), part.experts[0].down.shape[0], part.top_k
    bias, factors = (
        graph.constant(read(), np.float32) if read else ""
        for read in (part.choice_bias, part.factors if part.weighs_input else None)
    )
    router = Router(
        count, top_k, part.scoring == "sigmoid", part.normalized, bias, factors, part.groups, part.margin
    )
    chosen, weights = route(graph, router, graph.cast(router_logits, graph.dtype, np.float32))
    one_hot = graph.op("Gather", graph.constant(np.eye(count), graph.dtype), graph.reshape(chosen, -1))
    weights = graph.cast(weights, np.float32, graph.dtype)
    ones = graph.constant(np.ones((1, top_k)), graph.dtype) if top_k > 1 else ""
    if part.weighs_input:
        copies, mixing = graph.reshape(weights, -1, top_k, 1), ones
    else:
        copies, mixing = ones and graph.reshape(ones, top_k, 1), graph.reshape(weights, -1, 1, top_k)
    if copies:
        x = graph.reshape(graph.op("Mul", graph.reshape(x, -1, 1, size), copies), -1, size)
    y = _mixture(graph, build, part, x, one_hot, 1, normalized=True)
    if mixing:
        y = graph.reshape(graph.op("MatMul", mixing, graph.reshape(y, -1, top_k, size)), -1, size)
    return y


def runs_only_on_cuda(graph: onnx.GraphProto) -> bool:
    """The CPU's MoE and QMoE lack GEGLU."""
    return any(attribute.s == b"geglu" for node in graph.node for attribute in node.attribute)


class _Projection(NamedTuple):
    """One projection of all experts, as values of the graph. "" is an input left out."""

    weights: str
    bias: str
    scales: str = ""


def _mixture(
    graph: Graph, build: Build, part: Experts, x: str, logits: str, top_k: int, *, normalized: bool
) -> str:
    first, (alpha, limit) = part.experts[0], part.clamp or (1.0, None)
    if not part.clamp and first.activation not in _ACTIVATIONS:
        raise BundleError(f"CUDA has no kernel for experts with {first.activation}. Pass --provider cpu.")
    attributes: dict[str, Any] = {
        "k": top_k,
        "normalize_routing_weights": int(normalized),
        "activation_type": "swiglu" if part.clamp else _ACTIVATIONS[first.activation],
        "swiglu_fusion": 1,
        "activation_alpha": float(alpha),
        "activation_beta": float(bool(part.clamp)),
        "swiglu_limit": limit and float(limit),
    }
    ones = np.ones(len(part.experts), np.float32)
    factors = part.factors() if part.factors and not part.weighs_input else ones
    store = _Store(graph, build, part)
    up = store.projection("up", [expert.up for expert in part.experts], ones)
    down = store.projection("down", [expert.down for expert in part.experts], factors)

    size = first.down.shape[0]
    if missing := -size % _TILE:
        x = graph.op("Pad", x, graph.constant([0, 0, 0, missing]))
    if build.quantized:
        inputs = [up.weights, up.scales, up.bias, down.weights, down.scales, down.bias, "", "", ""]
        # Unpacked weights are what the CPU's kernel reads too. CUDA packs them as it loads.
        attributes |= {"expert_weight_bits": store.bits, "block_size": store.block, "weights_prepacked": 0}
        y = graph.op("QMoE", x, logits, *inputs, *store.zero_points(), domain=CONTRIB, **attributes)
    else:
        inputs = [up.weights, up.bias, down.weights, down.bias]
        y = graph.op("MoE", x, logits, *inputs, domain=CONTRIB, **attributes)
    return graph.op("Slice", y, *(graph.constant([n]) for n in (0, size, 1))) if missing else y


class _Store:
    """Writes one layer's experts, one at a time."""

    def __init__(self, graph: Graph, build: Build, part: Experts) -> None:
        self._graph, self._build, self._name = graph, build, part.name
        self._zeros: dict[str, list[NDArray[np.uint8]]] = {}
        self.bits, self.block = build.bits, BLOCK
        """All of a layer's weights have as many bits, and as many of them share a scale."""
        if not build.keeps_values:
            return
        up, down = map(self._own_integers, (part.experts[0].up, part.experts[0].down))
        if up and down:
            self.block = min(up.group, down.group)
        else:
            self.bits = 8  # a second rounding to 4 bits would double the error
            log.info("The %s graph cannot keep the integers of %s. They get 8 bits.", build.name, part.name)

    def projection(self, side: str, linears: Sequence[Linear], factors: NDArray[np.float32]) -> _Projection:
        """Each expert's outputs are multiplied by its factor."""
        graph, bits, name = self._graph, self.bits, f"{self._name}.{side}"
        scales, zeros = [], self._zeros.setdefault(f"{name}.zeros", [])

        def in_order(rows: NDArray[Any], fill: int = 0) -> NDArray[Any]:
            """Pads the outputs. Each gate comes just before the output that it gates."""
            halves = rows.reshape(2 if side == "up" else 1, -1, *rows.shape[1:])
            padding = [(0, 0), (0, -halves.shape[1] % _TILE)] + [(0, 0)] * (rows.ndim - 1)
            return np.pad(halves, padding, constant_values=fill).swapaxes(0, 1).reshape(-1, *rows.shape[1:])

        def weights() -> Iterator[NDArray[Any]]:
            for linear, factor in zip(linears, factors, strict=True):
                if not self._build.quantized:
                    yield in_order(pad_columns(linear.weight() * factor, _TILE)).astype(graph.dtype)[None]
                    continue
                integers = self._integers(linear)
                scales.append(in_order(integers.scales * factor).astype(graph.dtype))
                zeros.append(in_order(integers.zeros, 1 << bits - 1))
                yield pack(in_order(integers.codes), bits)[None]

        stored = _Projection(graph.weight_in_pieces(f"{name}.weights", weights()), "")
        if biases := [in_order(linear.bias()) for linear in linears if linear.bias]:
            bias = (np.stack(biases) * factors[:, None]).astype(graph.dtype)
            stored = stored._replace(bias=graph.weight(f"{name}.bias", bias))
        if scales:
            stored = stored._replace(scales=graph.weight(f"{name}.scales", np.stack(scales)))
        return stored

    def zero_points(self) -> list[str]:
        """Those of both projections, or none: CUDA's fastest kernel is for symmetric weights."""
        bits = self.bits
        if all((own == 1 << bits - 1).all() for zeros in self._zeros.values() for own in zeros):
            return []
        return [self._graph.weight(name, pack(np.stack(zeros), bits)) for name, zeros in self._zeros.items()]

    def _integers(self, linear: Linear) -> Integers:
        """The weight in this layer's bits and blocks, with its inputs padded."""
        bits, block, own = self.bits, self.block, self._own_integers(linear)
        if own and not own.group % block:
            return own.regrouped(block).widened(bits)
        codes, scales = round_to_nearest(pad_columns(linear.weight(), _TILE), bits, block)
        return Integers(codes, scales, np.full(scales.shape, 1 << bits - 1, np.uint8), bits)

    def _own_integers(self, linear: Linear) -> Integers | None:
        """The checkpoint's integers, if QMoE can hold them. It cannot reorder each expert's inputs."""
        own = None if linear.shape[1] % _TILE else kept_integers(linear, self._build)
        return own if own and own.inputs is None and own.bits <= self.bits and own.group >= BLOCK else None
