"""Each of the CPU kernel's operators as an ONNX function of built-in ones."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from specdec.backend.kernels import PANEL
from specdec_export.graph.attention import AttentionInputs, grouped_query_attention
from specdec_export.graph.builder import CONTRIB, Graph
from specdec_export.graph.experts import Router, route
from specdec_export.graph.functions import FunctionBody, add_functions
from specdec_export.graph.kernel.inputs import XIELU_ATTRIBUTES, ExpertsInputs, LinearInputs
from specdec_export.graph.latent import standard_latent_attention
from specdec_export.graph.operators import activate, reduce_logits
from specdec_export.graph.recurrent import Rule, Run, convolve, delta_net, mamba
from specdec_export.quantize.conditioning import GROUP, rotation
from specdec_export.trace.parts import ExpertGroups


def add_fallbacks(graph: Graph) -> None:
    add_functions(graph, graph.proto, _FunctionBody, _BODIES)


class _FunctionBody(FunctionBody):
    """Knows the panels in which the CPU kernel's weights lie."""

    def widen(self, value: str) -> str:
        return self.cast(value, self.types[value], np.float32)

    def activate(self, x: str) -> str:
        """With the node's own `activation`."""
        coefficients = [self.attributes[name] for name in XIELU_ATTRIBUTES if name in self.attributes]
        return activate(
            self, self.attributes["activation"].decode(), x, fused=True, coefficients=coefficients
        )

    def first_columns(self, value: str, count: int, among: int) -> str:
        bounds = (self.constant([number]) for number in (0, count, 1))
        return value if count == among else self.op("Slice", value, *bounds)

    def matrix(self, panels: str) -> str:
        """Floats [panels, K, PANEL] -> [K, N]"""
        return self.reshape(
            self.op("Transpose", self.widen(panels), perm=[1, 0, 2]), self.shapes[panels][1], -1
        )

    def rotate(self, x: str, matrix: NDArray[np.float32], in_features: int) -> str:
        rotated = self.op("MatMul", self.reshape(x, -1, GROUP), self.constant(matrix, np.float32))
        return self.reshape(rotated, -1, in_features)


def _linear(body: _FunctionBody) -> Sequence[str]:
    inputs, attributes = LinearInputs(*body.inputs), body.attributes
    y = _product(body, inputs, attributes["input_size"])
    if inputs.bias:
        y = body.op("Add", y, inputs.bias)
    width = body.shapes[inputs.values][0] * PANEL
    if attributes["gated"]:
        width //= 2
        y = _gate(body, y, width)
    elif "activation" in attributes:
        y = body.activate(y)
    return [body.finish_product(body.first_columns(y, attributes["output_size"], width), inputs.residual)]


def _product(body: _FunctionBody, inputs: LinearInputs, size: int) -> str:
    """norm(x) @ weights, for rows of `size` inputs."""
    x = body.normalize(inputs.x, inputs.norm_weight, inputs.norm_bias) if inputs.norm_weight else inputs.x
    ordered = body.op("Gather", x, inputs.order, axis=1) if inputs.order else x
    if missing := -size % GROUP:
        ordered = body.op("Pad", ordered, body.constant([0, 0, 0, missing]))
    y = (
        _quantized_matmul(body, inputs, ordered)
        if inputs.scales
        else body.op("MatMul", ordered, body.matrix(inputs.values))
    )
    if inputs.outliers:
        y = body.op(
            "Gemm", body.op("Gather", x, inputs.outliers, axis=1), body.matrix(inputs.outlier_weights), y
        )
    return y


def _gate(body: _FunctionBody, y: str, width: int) -> str:
    """Gated panels -> rows of `width` outputs."""
    halves = body.split(body.reshape(y, -1, PANEL), PANEL // 2, PANEL // 2)
    (gate, up), attributes = (body.reshape(half, -1, width) for half in halves), body.attributes
    if limit := attributes.get("limit"):
        low, high, one = (body.constant(number, np.float32) for number in (-limit, limit, 1))
        gate = body.op("QuickGelu", body.op("Min", gate, high), domain=CONTRIB, alpha=attributes["alpha"])
        up = body.op("Add", body.op("Clip", up, low, high), one)
    elif "activation" in attributes:
        gate = body.activate(gate)
    return body.op("Mul", gate, up)


def _experts(body: _FunctionBody) -> Sequence[str]:
    """All experts as one wide MLP, in which those that a token did not choose have a weight of 0."""
    inputs, attributes = ExpertsInputs(*body.inputs), body.attributes
    size, inner = attributes["input_size"], attributes["inner_size"]
    count, down_panels = body.shapes[inputs.down_values][:2]
    halves = 1 if attributes.get("ungated") else 2
    width, depth = body.shapes[inputs.up_values][0] // count * PANEL // halves, inner + -inner % GROUP

    groups = [attributes[name] for name in ("groups", "chosen_groups", "scored_by") if name in attributes]
    router = Router(
        experts=count,
        top_k=attributes["top_k"],
        sigmoid=bool(attributes["sigmoid"]),
        normalized=bool(attributes["normalized"]),
        choice_bias=inputs.choice_bias,
        factors=inputs.factors,
        groups=ExpertGroups(*groups) if groups else None,
        margin=attributes["margin"] if attributes.get("sparsemixer") else None,
    )
    chosen, weights = route(body, router, inputs.logits)
    zeros = body.op("ConstantOfShape", body.op("Shape", inputs.logits))
    shares = weights = body.op("ScatterElements", zeros, chosen, weights, axis=1)

    up = LinearInputs(inputs.x, *inputs[2:7], inputs.norm_weight, inputs.norm_bias, zeros=inputs.up_zeros)
    y = body.reshape(_product(body, up, size), -1, count, halves * width)
    if attributes["weighs_input"]:
        y = body.op("Mul", y, body.reshape(weights, -1, count, 1))
        ones = body.cast(body.op("GreaterOrEqual", chosen, body.constant(0)), bool, np.float32)
        shares = body.op("ScatterElements", zeros, chosen, ones, axis=1)
    if inputs.up_bias:
        y = body.op("Add", y, inputs.up_bias)
    y = _gate(body, y, width) if halves == 2 else body.activate(body.reshape(y, -1, width))
    y = body.op("Mul", y, body.reshape(shares, -1, 1))
    y = body.op("Pad", y, body.constant([0, 0, 0, depth - width])) if depth > width else y

    down = _side_by_side(body, inputs, body.reshape(y, -1, count * depth), depth)
    y = _product(body, down, count * depth)
    if inputs.down_bias:
        y = body.op("Gemm", shares, inputs.down_bias, y)
    return [body.finish_product(body.first_columns(y, size, down_panels * PANEL), inputs.residual)]


def _side_by_side(body: _FunctionBody, inputs: ExpertsInputs, x: str, depth: int) -> LinearInputs:
    """The experts' down projections as one matrix, with the inputs of one after those of another."""

    def joined(panels: str) -> str:
        if not panels:
            return ""
        count, first, second, *rest = body.shapes[panels]
        order, shape = [1, 0, *range(2, 3 + len(rest))], [first, count * second, *rest]
        result = body.reshape(body.op("Transpose", panels, perm=order), *shape)
        body.shapes[result], body.types[result] = shape, body.types[panels]
        return result

    down, count = LinearInputs(x, joined(inputs.down_values)), body.shapes[inputs.down_values][0]
    if inputs.down_scales:
        down = down._replace(scales=joined(inputs.down_scales), factors=body.reshape(inputs.down_factors, -1))
        down = down._replace(zeros=joined(inputs.down_zeros))
        body.shapes[down.factors] = [count * depth]
    if inputs.down_outliers:
        starts = body.constant(depth * np.arange(count)[:, None], np.int32)
        outliers = body.reshape(body.op("Add", inputs.down_outliers, starts), -1)
        down = down._replace(outliers=outliers, outlier_weights=joined(inputs.down_outlier_weights))
    return down


def _quantized_matmul(body: _FunctionBody, inputs: LinearInputs, x: str) -> str:
    (panels, groups, _), (in_features,) = body.shapes[inputs.scales], body.shapes[inputs.factors]
    bits, x = _bits(body, inputs), body.op("Mul", x, inputs.factors)
    # In 4 bits the kernel packs inputs i and i + 4 in a byte, and MatMulNBits expects i and i + 1.
    if not inputs.zeros:
        matrix = rotation()
        if bits == 4:
            matrix = matrix.reshape(GROUP, -1, 2, 4).swapaxes(2, 3).reshape(GROUP, GROUP)
        x = body.rotate(x, matrix, in_features)
    elif bits == 4:
        x = body.reshape(body.op("Transpose", body.reshape(x, -1, 2, 4), perm=[0, 2, 1]), -1, in_features)
    return body.op(
        "MatMulNBits",
        x,
        body.reshape(body.op("Transpose", inputs.values, perm=[0, 2, 1, 3]), panels * PANEL, groups, -1),
        body.reshape(body.op("Transpose", body.widen(inputs.scales), perm=[0, 2, 1]), -1, groups),
        _zero_points(body, inputs.zeros, bits) if inputs.zeros else "",
        domain=CONTRIB,
        N=panels * PANEL,
        K=in_features,
        bits=bits,
        block_size=in_features // groups,
        accuracy_level=4,
    )


def _zero_points(body: _FunctionBody, panels: str, bits: int) -> str:
    """[panels, groups, PANEL] -> a row for each output. In 4 bits, two groups share a byte."""
    groups = body.shapes[panels][1]
    rows = body.reshape(body.op("Transpose", panels, perm=[0, 2, 1]), -1, groups)
    if bits == 8:
        return rows
    padded = body.op("Pad", body.cast(rows, np.uint8, np.float32), body.constant([0, 0, 0, groups % 2]))
    pairs = body.reshape(padded, 0, -1, 2)
    return body.cast(body.op("MatMul", pairs, body.constant([1, 16], np.float32)), np.float32, np.uint8)


def _bits(body: _FunctionBody, inputs: LinearInputs) -> int:
    return 32 * body.shapes[inputs.values][1] // body.shapes[inputs.factors][0]


def _embedding(body: _FunctionBody) -> Sequence[str]:
    inputs, size = LinearInputs(*body.inputs), body.attributes["output_size"]
    ids, in_features = body.cast(inputs.x, np.int32, np.int64), size + -size % GROUP
    panel = body.op("Div", ids, body.constant(PANEL))
    column = body.reshape(body.op("Mod", ids, body.constant(PANEL)), -1, 1)

    def rows(panels: str) -> str:
        """[panels, K, PANEL, ...] -> floats [T, K, ...]"""
        order = [0, 2, 1, 3][: len(body.shapes[panels])]
        by_column = body.op("Transpose", body.op("Gather", panels, panel), perm=order)
        return body.cast(body.op("GatherND", by_column, column, batch_dims=1), body.types[panels], np.float32)

    y = rows(inputs.values)
    if inputs.scales:
        bits, groups = _bits(body, inputs), body.shapes[inputs.scales][1]
        if bits == 4:
            sixteen = body.constant(16, np.float32)
            high = body.op("Floor", body.op("Div", y, sixteen))
            y = body.op("Concat", body.op("Sub", y, body.op("Mul", high, sixteen)), high, axis=-1)
        y = body.op(
            "Sub",
            body.reshape(y, -1, groups, in_features // groups),
            body.constant(1 << bits - 1, np.float32),
        )
        y = body.op("Mul", y, body.reshape(rows(inputs.scales), -1, groups, 1))
        y = body.op("Mul", body.rotate(y, rotation(), in_features), inputs.factors)
    if inputs.outliers:
        places = body.op(
            "Equal", body.reshape(inputs.outliers, -1, 1), body.constant(np.arange(in_features), np.int32)
        )
        y = body.op("Gemm", rows(inputs.outlier_weights), body.cast(places, bool, np.float32), y)
    return [body.first_columns(y, size, in_features)]


def _attention(body: _FunctionBody) -> Sequence[str]:
    inputs, attributes = AttentionInputs(*body.inputs), body.attributes
    cache, (_, kv_heads, _, head_size) = body.types[inputs.past_key], body.shapes[inputs.past_key]
    if attributes.get("latent"):
        sizes = (head_size, body.shapes[inputs.past_value][3])
        return standard_latent_attention(body, inputs, cache, attributes["heads"], sizes, attributes["scale"])
    if inputs.cos:
        cos, sin = (body.cast(table, np.float32, cache) for table in (inputs.cos, inputs.sin))
        inputs = inputs._replace(cos=cos, sin=sin)
    if inputs.sinks:
        inputs = inputs._replace(sinks=body.cast(inputs.sinks, np.float32, cache))
    return grouped_query_attention(
        body,
        inputs,
        cache,
        head_size,
        attributes.get("chunk"),
        num_heads=attributes["heads"],
        kv_num_heads=kv_heads,
        scale=attributes["scale"],
        local_window_size=attributes.get("window"),
        softcap=attributes.get("softcap"),
        causal=0 if attributes.get("bidirectional") else None,
    )


def _head_linear(body: _FunctionBody) -> Sequence[str]:
    x, weights = body.inputs
    heads, inputs, outputs = body.shapes[weights]
    by_head = body.op("Transpose", body.reshape(x, -1, heads, inputs), perm=[1, 0, 2])
    y = body.op("Transpose", body.op("MatMul", by_head, body.widen(weights)), perm=[1, 0, 2])
    return [body.reshape(y, -1, heads * outputs)]


def _reduce_logits(body: _FunctionBody) -> Sequence[str]:
    logits, inverse_temperature = body.inputs
    return reduce_logits(body, logits, inverse_temperature, body.shapes[logits][1])


def _convolve(body: _FunctionBody) -> Sequence[str]:
    run = Run(*body.inputs[:-1])
    taps, channels = body.shapes[run.weight]
    return convolve(body, run, body.inputs[-1], channels, taps)


def _delta_net(body: _FunctionBody) -> Sequence[str]:
    run, rule = Run(*body.inputs[: len(Run._fields)]), Rule(*body.inputs[len(Run._fields) :])
    taps, channels = body.shapes[run.weight]
    return delta_net(body, run, rule, channels, taps, body.shapes[rule.matrix][1:])


def _mamba(body: _FunctionBody) -> Sequence[str]:
    *inputs, skip, step_limits = body.inputs
    run, rule = Run(*inputs[: len(Run._fields)]), Rule(*inputs[len(Run._fields) :])
    taps, channels = body.shapes[run.weight]
    return mamba(body, run, rule, skip, step_limits, channels, taps, body.shapes[rule.matrix][1:])


_BODIES: dict[str, Callable[[_FunctionBody], Sequence[str]]] = {
    "Linear": _linear,
    "Experts": _experts,
    "Embedding": _embedding,
    "Norm": lambda body: [body.normalize(*body.inputs)],
    "Attention": _attention,
    "ReduceLogits": _reduce_logits,
    "Sigmoid": lambda body: [body.op("Sigmoid", *body.inputs)],
    "Convolve": _convolve,
    "DeltaNet": _delta_net,
    "Mamba": _mamba,
    "HeadLinear": _head_linear,
}
