"""The recurrent layers of hybrids, from their input projection [T, ...] up to their output projection.

A layer keeps a history of its last inputs. The runtime's indices, which docs/bundle.md describes, lay each
slot's history and new tokens end to end as one run, and say which of its positions the state takes in.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from specdec.backend.kernels import DOMAIN
from specdec.bundle import StateShape
from specdec.errors import BundleError
from specdec_export.graph.attention import Normalize, normalize_heads
from specdec_export.graph.builder import CONTRIB, Graph
from specdec_export.plan.builds import FloatName
from specdec_export.trace.parts import DeltaNet, Mamba, Part, Recurrent, ShortConvolution, WithMatrix

WINDOW = 15
"""How many positions can be taken back. With one more, a captured pass of 16 tokens would have room for 32
positions, and from there on CUDA's GatedDeltaNet works in chunks, which round differently."""

_NEUTRAL = -30000.0  # as a, b and dt: no decay and no update, exactly
_L2_EPSILON = 1e-6  # transformers'. GatedDeltaNet's own normalisation has 1e-12.


class Run(NamedTuple):
    """The inputs that every kind of layer starts with, in the order of kernels/cpu/operators/recurrent.c."""

    x: str
    history: str
    weight: str
    """[taps, channels]"""
    bias: str
    history_index: str
    run_index: str
    run_offsets: str


class Rule(NamedTuple):
    """The inputs that a `DeltaNet` or a `Mamba` goes on with."""

    matrix: str
    a_log: str
    dt_bias: str
    settled_index: str
    settled_offsets: str
    open_index: str
    open_offsets: str
    result_index: str


def state_shape(parts: Iterable[Part], dtype: FloatName) -> StateShape | None:
    """For the manifest. None for a model that is no hybrid."""
    layers = [part for part in parts if isinstance(part, Recurrent)]
    shapes = {
        StateShape(len(layers), *_sizes(part), WINDOW, dtype, _matrix(part), isinstance(part, Mamba))
        for part in layers
    }
    if len(shapes) > 1:
        raise BundleError("The model's recurrent layers differ in shape, which a bundle cannot describe.")
    return shapes.pop() if shapes else None


class RecurrentLayers:
    """Implements `Operators.recur`: in ONNX Runtime's operators, or with `kernel` in specdec's own."""

    def __init__(self, graph: Graph, normalize: Normalize, *, kernel: bool = False) -> None:
        self._graph, self._normalize, self._kernel = graph, normalize, kernel

    def __call__(self, part: Recurrent, projected: str) -> str:
        if isinstance(part, ShortConvolution):
            return self._short_convolution(part, projected)
        if isinstance(part, Mamba):
            return self._mamba(part, projected)
        return self._delta_net(part, projected)

    def _short_convolution(self, part: ShortConvolution, projected: str) -> str:
        graph = self._graph
        b, c, x = graph.split(projected, *[part.convolution.shape[0]] * 3)
        run, places = self._run(part, graph.op("Mul", b, x)), self._index("token_index", "tokens")
        if self._kernel:
            y, history = graph.ops("Convolve", *run, places, outputs=[True] * 2, domain=DOMAIN)
        else:
            y, history = convolve(graph, run, places, *part.convolution.shape)
        graph.output(f"present_state.{part.layer}.history", history, graph.dtype, _history_shape(part))
        return graph.op("Mul", c, y)

    def _delta_net(self, part: DeltaNet, projected: str) -> str:
        graph, run, rule = self._graph, self._run(part, projected), self._rule(part)
        if self._kernel:
            y, gate, *state = graph.ops("DeltaNet", *run, *rule, outputs=[True] * 4, domain=DOMAIN)
        else:
            y, gate, *state = delta_net(graph, run, rule, *part.convolution.shape, _matrix_shape(part))
        self._present(part, *state)
        gated = graph.op("Mul", self._normalize(part.norm, y), gate)
        return graph.reshape(gated, -1, part.value_heads * part.value_size)

    def _mamba(self, part: Mamba, projected: str) -> str:
        graph, run, rule = self._graph, self._run(part, projected), self._rule(part)
        skip = graph.weight(f"{part.convolution.name}.skip", part.skip().astype(np.float32))
        own = (skip, graph.constant(part.step_limits, np.float32))
        if self._kernel:
            y, gate, *state = graph.ops("Mamba", *run, *rule, *own, outputs=[True] * 4, domain=DOMAIN)
        else:
            y, gate, *state = mamba(graph, run, rule, *own, *part.convolution.shape, _matrix_shape(part))
        self._present(part, *state)
        if part.norm and part.norm_before_gate:
            y = graph.reshape(normalize_heads(graph, self._normalize, part.norm, y), -1, part.value_size)
        y = graph.op("Mul", y, gate)
        if part.norm and not part.norm_before_gate:
            y = normalize_heads(graph, self._normalize, part.norm, y)
        return graph.reshape(y, -1, part.value_heads * part.value_size)

    def _present(self, part: WithMatrix, history: str, matrix: str) -> None:
        graph = self._graph
        graph.output(f"present_state.{part.layer}.history", history, graph.dtype, _history_shape(part))
        graph.output(
            f"present_state.{part.layer}.matrix", matrix, np.float32, ["slots", *_matrix_shape(part)]
        )

    def _rule(self, part: WithMatrix) -> Rule:
        graph = self._graph
        return Rule(
            graph.input(f"past_state.{part.layer}.matrix", np.float32, ["slots", *_matrix_shape(part)]),
            graph.weight(f"{part.convolution.name}.a_log", part.a_log().astype(np.float32)),
            graph.weight(f"{part.convolution.name}.dt_bias", part.dt_bias().astype(np.float32)),
            self._index("settled_index", "settled"),
            self._index("settled_offsets", "slots + 1"),
            self._index("open_index", "open"),
            self._index("open_offsets", "slots + 1"),
            self._index("result_index", "tokens"),
        )

    def _run(self, part: Recurrent, x: str) -> Run:
        graph, convolution, shape = self._graph, part.convolution, _history_shape(part)
        weight = convolution.weight().reshape(convolution.shape).T
        bias = convolution.bias() if convolution.bias else np.zeros(convolution.shape[0])
        return Run(
            x,
            graph.input(f"past_state.{part.layer}.history", graph.dtype, shape),
            graph.weight(f"{convolution.name}.weight", weight.astype(graph.dtype)),
            graph.weight(f"{convolution.name}.bias", bias.astype(graph.dtype)),
            self._index("history_index", *shape[:2]),
            self._index("run_index", "run"),
            self._index("run_offsets", 2),
        )

    def _index(self, name: str, *shape: int | str) -> str:
        return self._graph.input(name, np.int32, shape)


def convolve(graph: Graph, run: Run, token_index: str, channels: int, taps: int) -> list[str]:
    """The convolution [T, channels], and the history after the pass."""
    rows, history = _lay_out(graph, run, np.zeros(channels))
    return [graph.op("Gather", _convolution(graph, run, rows, channels, taps, "none"), token_index), history]


def delta_net(
    graph: Graph, run: Run, rule: Rule, channels: int, taps: int, matrix: Sequence[int]
) -> list[str]:
    """What is attended and its gate, each [T * heads, value size], and the history and the matrix after."""
    heads, value_size, key_size = matrix
    values = heads * value_size
    sizes = (channels, values, 2 * heads)
    rows, history = _lay_out(graph, run, np.repeat([0, 0, _NEUTRAL], sizes))
    qkv, _, rates = graph.split(rows, *sizes)
    qk, value = graph.split(_convolution(graph, run, qkv, channels, taps, "silu"), channels - values, values)
    qk = graph.op(
        "SimplifiedLayerNormalization",
        graph.reshape(qk, -1, key_size),
        graph.constant(np.full(key_size, key_size**-0.5), graph.dtype),
        axis=-1,
        epsilon=_L2_EPSILON / key_size,
        stash_type=1,
    )
    prepared = graph.op("Concat", graph.reshape(qk, -1, channels - values), value, rates, axis=-1)

    def advance(index: str, offsets: str, state: str, outputs: int) -> list[str]:
        packed, b, a = graph.split(graph.op("Gather", prepared, index), channels, heads, heads)
        return graph.ops(
            "GatedDeltaNet",
            *(packed, "", "", offsets, a, b, state, rule.a_log, rule.dt_bias),
            outputs=[True] * outputs,
            domain=CONTRIB,
            gate_activation="softplus",
            beta_activation="sigmoid",
        )

    y, state = _settled_and_open(graph, rule, advance)
    gate = graph.op("QuickGelu", graph.split(run.x, *sizes)[1], domain=CONTRIB, alpha=1.0)  # SiLU
    return [graph.reshape(y, -1, value_size), graph.reshape(gate, -1, value_size), history, state]


def mamba(
    graph: Graph,
    run: Run,
    rule: Rule,
    skip: str,
    step_limits: str,
    channels: int,
    taps: int,
    matrix: Sequence[int],
) -> list[str]:
    """The same four for Mamba-2. Its keys have any length, so the products are taken in float32."""
    heads, value_size, _ = matrix
    values = heads * value_size
    sizes = (channels, values, heads)
    rows, history = _lay_out(graph, run, np.repeat([0, 0, _NEUTRAL], sizes))
    qkv, _, dt = graph.split(rows, *sizes)
    qkv = graph.cast(_convolution(graph, run, qkv, channels, taps, "silu"), graph.dtype, np.float32)
    qk, value = graph.split(qkv, channels - values, values)
    value = graph.reshape(value, -1, heads, value_size)
    steps = _time_steps(graph, graph.cast(dt, graph.dtype, np.float32), rule.dt_bias, step_limits)
    added = graph.reshape(graph.op("Mul", value, graph.reshape(steps, -1, heads, 1)), -1, values)
    packed = graph.op("Concat", qk, added, axis=-1)
    decays = graph.op("Mul", steps, graph.op("Neg", graph.op("Exp", rule.a_log)))  # as logarithms
    skipped = graph.op("Mul", value, graph.reshape(skip, heads, 1))

    def advance(index: str, offsets: str, state: str, outputs: int) -> list[str]:
        attended, *after = graph.ops(
            "GatedDeltaNet",
            *(
                graph.op("Gather", packed, index),
                "",
                "",
                offsets,
                graph.op("Gather", decays, index),
                "",
                state,
            ),
            outputs=[True] * outputs,
            domain=CONTRIB,
            update_rule="gated",
            scale=1.0,
        )
        return [graph.op("Add", attended, graph.op("Gather", skipped, index)), *after]

    y, state = _settled_and_open(graph, rule, advance)
    y = graph.cast(y, np.float32, graph.dtype)
    gate = graph.op("QuickGelu", graph.split(run.x, *sizes)[1], domain=CONTRIB, alpha=1.0)  # SiLU
    return [graph.reshape(y, -1, value_size), graph.reshape(gate, -1, value_size), history, state]


def _time_steps(graph: Graph, dt: str, bias: str, limits: str) -> str:
    """Padding must leave the state as it is, so its step is 0 even where that is below the lower limit."""
    low, high = graph.split(limits, 1, 1)
    steps = graph.op("Min", graph.op("Max", graph.op("Softplus", graph.op("Add", dt, bias)), low), high)
    is_padding = graph.op("Less", dt, graph.constant(_NEUTRAL / 2, np.float32))
    return graph.op("Where", is_padding, graph.constant(0, np.float32), steps)


def _settled_and_open(
    graph: Graph, rule: Rule, advance: Callable[[str, str, str, int], list[str]]
) -> tuple[str, str]:
    """Each token's result, and the matrix after the settled positions alone."""
    settled, state = advance(rule.settled_index, rule.settled_offsets, rule.matrix, 2)
    (still_open,) = advance(rule.open_index, rule.open_offsets, state, 1)
    return graph.op("Gather", graph.op("Concat", settled, still_open, axis=0), rule.result_index), state


def _lay_out(graph: Graph, run: Run, neutral: np.ndarray) -> tuple[str, str]:
    """The run's rows, and the history after the pass. Both read a copy, so a history is written in place."""
    history = graph.reshape(run.history, -1, len(neutral))
    rows = graph.op("Concat", history, run.x, graph.constant([neutral], graph.dtype), axis=0)
    return graph.op("Gather", rows, run.run_index), graph.op("Gather", rows, run.history_index)


def _convolution(graph: Graph, run: Run, rows: str, channels: int, taps: int, activation: str) -> str:
    """The run is one sequence to the operator, since each slot's part opens with the rows before it."""
    weight = graph.reshape(graph.op("Transpose", run.weight, perm=[1, 0]), channels, 1, taps)
    nothing = graph.constant(np.zeros((1, channels, taps - 1)), graph.dtype)
    inputs = (rows, weight, run.run_offsets, run.bias, nothing)
    return graph.ops(
        "VarlenCausalConvWithState", *inputs, outputs=[True] * 2, domain=CONTRIB, activation=activation
    )[0]


def _sizes(part: Recurrent) -> tuple[int, int]:
    """The channels of its history, and its taps."""
    channels, taps = part.convolution.shape
    return part.projection.shape[0] if isinstance(part, WithMatrix) else channels, taps


def _history_shape(part: Recurrent) -> list[int | str]:
    channels, taps = _sizes(part)
    return ["slots", WINDOW + taps - 1, channels]


def _matrix(part: Recurrent) -> tuple[int, int, int] | None:
    return _matrix_shape(part) if isinstance(part, WithMatrix) else None


def _matrix_shape(part: WithMatrix) -> tuple[int, int, int]:
    return part.value_heads, part.value_size, part.key_size
