"""Each of our CUDA operators as an ONNX function of standard ones.

They state what the kernels compute, for a runtime that lacks them. They are not written for speed: attention
scores every cell of the cache, and masks those that a token does not see.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from specdec.bundle import BLOCK_SIZE
from specdec_export.graph.builder import Graph
from specdec_export.graph.functions import FunctionBody, Known, add_functions
from specdec_export.graph.kernel.inputs import LinearInputs
from specdec_export.graph.operators import activate, reduce_logits

_LEAST_SCORE = float(np.finfo(np.float32).min)
_UNSEEN = (1 << 31) - 1
"""The position of a cell that is not on a token's path."""


def add_fallbacks(graph: Graph, proto: onnx.GraphProto) -> None:
    """`proto` is the one of `graph`'s graphs that has our operators."""
    add_functions(graph, proto, partial(_Body, graph.dtype), _BODIES)


class _Body(FunctionBody):
    def __init__(self, activations: np.dtype[Any], node: onnx.NodeProto, known: Known) -> None:
        super().__init__(node, known)
        self._activations = activations

    def widen(self, value: str) -> str:
        """An input that was left out stays so."""
        return value and self.op("Cast", value, to=TensorProto.FLOAT)

    def narrow(self, value: str) -> str:
        return self.cast(value, np.float32, self._activations)

    def number(self, value: float) -> str:
        return self.constant(value, np.float32)

    def index(self, value: str, *shape: int) -> str:
        return self.reshape(self.op("Cast", value, to=TensorProto.INT64), *shape)

    def count_up(self, value: str) -> str:
        """0, 1, 2 and so on, for each row of `value`."""
        length = self.reshape(self.op("Shape", value, end=1))
        return self.op("Range", self.constant(0), length, self.constant(1))

    def no_scratch(self) -> str:
        return self.constant([], np.uint8)

    def dequantize(self, codes: str, scales: str, stored: list[int], columns: int) -> str:
        """Rows of codes and scales in MatMulNBits' layout, to floats. `stored` is the shape of all codes."""
        _, blocks, block_bytes = stored
        integers, bits = self.widen(codes), 8 * blocks * block_bytes // columns
        if bits == 4:
            pairs = self.reshape(integers, -1, 1)
            high = self.op("Floor", self.op("Div", pairs, self.number(16)))
            low = self.op("Sub", pairs, self.op("Mul", high, self.number(16)))
            integers = self.op("Concat", low, high, axis=1)
        centred = self.op("Sub", self.reshape(integers, -1, columns // blocks), self.number(1 << bits - 1))
        return self.reshape(self.op("Mul", centred, self.reshape(self.widen(scales), -1, 1)), -1, columns)


def _product(body: _Body) -> str:
    inputs, attributes = LinearInputs(*body.inputs), body.attributes
    outputs, gated = attributes["output_size"], attributes.get("gated")
    x, weights = body.widen(inputs.x), body.widen(inputs.values)
    if inputs.norm_weight:
        x = body.normalize(x, body.widen(inputs.norm_weight))
    if inputs.scales:
        stored = body.shapes[inputs.values]
        weights = body.dequantize(inputs.values, inputs.scales, stored, attributes["input_size"])
    weights = body.slice(weights, 0, 2 * outputs if gated else outputs, axis=0)
    scaled = body.op("Mul", x, body.widen(inputs.factors)) if inputs.factors else x
    y = body.op("Gemm", scaled, weights, body.widen(inputs.bias), transB=1)
    if inputs.outliers:
        y = body.op(
            "Gemm", body.op("Gather", x, inputs.outliers, axis=1), body.widen(inputs.outlier_weights), y
        )
    y, up = body.split(y, outputs, outputs) if gated else (y, "")
    if attributes.get("activation"):
        y = activate(body, attributes["activation"].decode(), y, fused=False)
    return body.finish_product(body.op("Mul", y, up) if up else y, body.widen(inputs.residual))


def _embedding(body: _Body) -> Sequence[str]:
    ids, values, *scales = body.inputs
    rows = body.op("Gather", values, ids)
    if not scales:
        return [rows]
    row_scales = body.op("Gather", scales[0], ids)
    return [
        body.narrow(body.dequantize(rows, row_scales, body.shapes[values], body.attributes["output_size"]))
    ]


def _reduce_logits(body: _Body) -> Sequence[str]:
    logits, inverse_temperature = body.inputs
    return [*reduce_logits(body, logits, inverse_temperature, body.shapes[logits][1]), body.no_scratch()]


class _AttentionInputs(NamedTuple):
    qkv: str
    keys: str
    values: str
    positions: str
    cells: str
    parents: str
    runs: str
    block_table: str
    cos: str = ""
    sin: str = ""
    sinks: str = ""
    query_norm: str = ""
    key_norm: str = ""


def _attention(body: _Body) -> Sequence[str]:
    inputs, attributes = _AttentionInputs(*body.inputs), body.attributes
    heads, (_, _, kv_heads, size) = attributes["heads"], body.shapes[inputs.keys]
    group = heads // kv_heads
    parts = body.split(body.widen(inputs.qkv), heads * size, kv_heads * size, kv_heads * size)
    queries, keys, values = (body.reshape(part, 0, -1, size) for part in parts)
    if inputs.query_norm:
        queries = body.normalize(queries, body.widen(inputs.query_norm))
        keys = body.normalize(keys, body.widen(inputs.key_norm))
    if inputs.cos:
        queries, keys = (_rotate(body, inputs, x, size) for x in (queries, keys))

    def stored(cache: str, new: str) -> str:
        cells = body.reshape(cache, -1, kv_heads, size)
        return body.op("ScatterND", cells, body.index(inputs.cells, -1, 1), body.narrow(new))

    keys, values = stored(inputs.keys, keys), stored(inputs.values, values)
    present = [body.reshape(cells, -1, BLOCK_SIZE, kv_heads, size) for cells in (keys, values)]

    grouped = body.reshape(queries, -1, kv_heads, group, size)
    scores = body.op("Einsum", grouped, body.widen(keys), equation="tkgd,ckd->kgtc")
    scores = body.op("Mul", scores, body.number(attributes["scale"]))
    if cap := attributes.get("softcap"):
        scores = body.op("Mul", body.op("Tanh", body.op("Div", scores, body.number(cap))), body.number(cap))
    scores = body.op("Where", _seen_cells(body, inputs, keys), scores, body.number(_LEAST_SCORE))
    largest = body.op("ReduceMax", scores, body.constant([-1]))
    weights = body.op("Exp", body.op("Sub", scores, largest))
    total = body.op("ReduceSum", weights, body.constant([-1]))
    if inputs.sinks:
        sinks = body.reshape(body.widen(inputs.sinks), kv_heads, group, 1, 1)
        total = body.op("Add", total, body.op("Exp", body.op("Sub", sinks, largest)))
    # A cell that is not in use may hold anything, and 0 times NaN would not be 0.
    values = body.widen(values)
    is_finite = body.op("Less", body.op("Abs", values), body.number(np.inf))
    values = body.op("Where", is_finite, values, body.number(0))
    attended = body.op("Einsum", body.op("Div", weights, total), values, equation="kgtc,ckd->tkgd")
    return [body.narrow(body.reshape(attended, -1, heads * size)), *present, body.no_scratch()]


def _rotate(body: _Body, inputs: _AttentionInputs, x: str, size: int) -> str:
    half, positions = body.shapes[inputs.cos][1], body.index(inputs.positions, -1, 1)
    cos, sin = (body.widen(body.op("Gather", table, positions)) for table in (inputs.cos, inputs.sin))
    first, second, rest = body.split(x, half, half, size - 2 * half)
    return body.op(
        "Concat",
        body.op("Sub", body.op("Mul", first, cos), body.op("Mul", second, sin)),
        body.op("Add", body.op("Mul", second, cos), body.op("Mul", first, sin)),
        rest,
        axis=-1,
    )


def _seen_cells(body: _Body, inputs: _AttentionInputs, cells: str) -> str:
    """[tokens, cells]: whether each token attends to each cell of the cache."""
    op, one, unseen = body.op, body.constant(1), body.constant(_UNSEEN)
    own = body.index(inputs.positions, -1, 1)
    tokens = body.reshape(body.count_up(own), -1, 1)
    first, count, row, fork = body.split(_run_of_each(body, inputs, tokens), 1, 1, 1, 1)
    last = own
    if body.attributes.get("bidirectional"):
        last = op("Add", own, op("Sub", op("Add", first, count), op("Add", tokens, one)))

    # Before its run's fork, a token's path is in the block table.
    blocks = body.index(op("Gather", inputs.block_table, row), 0, -1, 1)
    starts = op("Mul", blocks, body.constant(BLOCK_SIZE))
    chain_cells = body.reshape(op("Add", starts, body.constant(np.arange(BLOCK_SIZE))), 0, -1)
    chain = body.count_up(op("Transpose", chain_cells))
    chain = op("Where", op("Less", chain, fork), chain, unseen)
    # From there on, it is the token's ancestors in this pass.
    others = body.reshape(own, 1, -1)
    on_branch = op("And", _ancestors(body, inputs, tokens), op("GreaterOrEqual", others, fork))
    branch = op("Where", on_branch, others, unseen)
    branch_cells = op("Expand", body.index(inputs.cells, 1, -1), op("Shape", branch))

    # A table's unused entries may name any block, so of a cell's positions the least counts.
    shape = op("Concat", op("Shape", own, end=1), op("Shape", cells, end=1), axis=0)
    places = op("Concat", chain_cells, branch_cells, axis=1)
    positions = op("Concat", chain, branch, axis=1)
    positions = op("ScatterElements", op("Expand", unseen, shape), places, positions, axis=1, reduction="min")
    seen = op("LessOrEqual", positions, last)
    if window := body.attributes.get("window"):
        seen = op("And", seen, op("Greater", positions, op("Sub", own, body.constant(window))))
    return seen


def _run_of_each(body: _Body, inputs: _AttentionInputs, tokens: str) -> str:
    """[tokens, 4]: the first run that holds each token, since a later one may be stale."""
    op, runs = body.op, body.index(inputs.runs, -1, 4)
    first, count = (body.reshape(body.slice(runs, index, index + 1), 1, -1) for index in (0, 1))
    holds = op("And", op("GreaterOrEqual", tokens, first), op("Less", tokens, op("Add", first, count)))
    return op("Gather", runs, op("ArgMax", body.widen(holds), axis=1, keepdims=0))


def _ancestors(body: _Body, inputs: _AttentionInputs, tokens: str) -> str:
    """[tokens, tokens]: whether the second is the first, or an ancestor of it."""
    op, others = body.op, body.reshape(tokens, 1, -1)
    is_parent = op("Equal", body.index(inputs.parents, -1, 1), others)
    reach = body.widen(op("Or", is_parent, op("Equal", tokens, others)))
    for _ in range((BLOCK_SIZE - 1).bit_length()):  # each step doubles the reach, and a branch fits a block
        reach = op("Sign", op("MatMul", reach, reach))
    return op("Greater", reach, body.number(0))


_BODIES: dict[str, Callable[[_Body], Sequence[str]]] = {
    "Linear": lambda body: [body.narrow(_product(body)), body.no_scratch()],
    "Logits": lambda body: [_product(body), body.no_scratch()],
    "Embedding": _embedding,
    "Norm": lambda body: [body.narrow(body.normalize(*map(body.widen, body.inputs)))],
    "Attention": _attention,
    "ReduceLogits": _reduce_logits,
}
