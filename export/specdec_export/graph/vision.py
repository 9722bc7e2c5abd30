"""Writes a vision encoder's graph: patches [N, pixels] -> vectors [N / patches of a token, size]."""

import dataclasses
import math
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx

from specdec.backend.graph import COORDINATES, PATCHES
from specdec.bundle.vision import ImageProcessor
from specdec_export.graph.builder import CONTRIB, WEIGHTS_FILE, Graph
from specdec_export.graph.kernel.operators import KernelOperators
from specdec_export.graph.operators import BuiltinOperators, Operators, activate
from specdec_export.graph.walk import Lowering
from specdec_export.graph.weights.floats import FloatWeights
from specdec_export.plan.builds import Build
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.images import HIDDEN
from specdec_export.trace.parts import Attention, FeedForward, Linear, Norm
from specdec_export.trace.vision_parts import (
    Activate,
    Affine,
    AxialRotary,
    Merge,
    Positions,
    Step,
    VisionEncoderParts,
)


def write_encoder(
    folder: Path,
    encoder: VisionEncoderParts,
    traced: onnx.GraphProto | None,
    processor: ImageProcessor,
    build: Build,
    quantizer: Quantizer,
) -> None:
    """`traced` is the encoder's layers, if it has any. Only those are quantised: the rest is small."""
    folder.mkdir(parents=True)
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        graph = Graph(weights, build.dtype)
        in_floats = dataclasses.replace(build, precision="fp16") if build.quantized else build
        steps = _Steps(graph, _operators(graph, in_floats, quantizer))
        patches = graph.input(PATCHES, np.float32, ["patches", 3 * processor.patch_size**2])
        x = steps.run(encoder.front, graph.cast(patches, np.float32, graph.dtype))
        tapped = []
        if traced:
            operators = _LayerOperators(graph, _operators(graph, build, quantizer), encoder)
            lowering = Lowering(graph, dict(encoder.parts), cast(Operators, operators))
            lowering.values[HIDDEN] = x
            x = lowering.run(traced, lambda: None)
            outputs = [*map(lowering.input_of, encoder.layers[1:]), x]
            tapped = [steps.run(own, outputs[layer]) for layer, own in encoder.taps]
        vectors = graph.op("Concat", steps.run(encoder.back, x), *tapped, axis=1)
        graph.output("vectors", graph.cast(vectors, graph.dtype, np.float32), np.float32, ["tokens", "size"])
        steps.operators.finish()
        graph.save(folder)


def _operators(graph: Graph, build: Build, quantizer: Quantizer) -> Operators:
    if build.abilities.kernel:
        return KernelOperators(graph, build, quantizer, "float32")
    return BuiltinOperators(graph, build, FloatWeights(graph), build.dtype, fused=True, ragged=False)


def _coordinates(graph: Graph) -> str:
    return graph.input(COORDINATES, np.int32, ["patches", 2])


class _Steps:
    """Lowers what comes before and after the layers."""

    def __init__(self, graph: Graph, operators: Operators) -> None:
        self.operators = operators
        self._graph = graph

    def run(self, steps: tuple[Step, ...], x: str) -> str:
        for step in steps:
            self._graph.scope = getattr(step, "name", self._graph.scope)
            x = self._lower(step, x)
        return x

    def _lower(self, step: Step, x: str) -> str:
        graph = self._graph
        match step:
            case Linear():
                return self.operators.linear(step, x)
            case Norm():
                return self.operators.normalize(step, x)
            case Activate():
                return activate(graph, step.activation, x, fused=True)
            case Merge(kind="concatenate"):
                return graph.reshape(x, -1, step.count * step.size)
            case Merge():
                patches = graph.reshape(x, -1, step.count, step.size)
                return graph.op("ReduceMean", patches, graph.constant([1]), keepdims=0)
            case Affine():
                scaled = graph.op("Mul", x, graph.weight_once(f"{step.name}.scale", step.scale))
                return graph.op("Add", scaled, graph.weight_once(f"{step.name}.shift", step.shift))
            case Positions():
                return graph.op("Add", x, self._positions(step))

    def _positions(self, step: Positions) -> str:
        graph, table = self._graph, step.table().astype(self._graph.dtype)
        places = graph.cast(_coordinates(graph), np.int32, np.int64)
        if step.kind == "axes":  # the table has the columns first
            by_axis = graph.weight(step.name, table.reshape(-1, table.shape[-1]))
            both = graph.op("Gather", by_axis, graph.op("Add", places, graph.constant([table.shape[1], 0])))
            return graph.op("ReduceSum", both, graph.constant([1]), keepdims=0)
        side, size = math.isqrt(len(table)), table.shape[1]
        if step.kind == "square":
            return graph.op("GatherND", graph.weight(step.name, table.reshape(side, side, size)), places)
        last = graph.op("ReduceMax", places, graph.constant([0]), keepdims=0)
        shape = graph.op(
            "Concat", graph.constant([1, size]), graph.op("Add", last, graph.constant(1)), axis=0
        )
        planes = graph.weight(step.name, table.T.reshape(1, size, side, side))
        stretched = graph.op(
            "Resize", planes, "", "", shape, mode="linear", coordinate_transformation_mode="align_corners"
        )
        grid = graph.op("Transpose", graph.op("Squeeze", stretched, graph.constant([0])), perm=[1, 2, 0])
        return graph.op("GatherND", grid, places)


class _LayerOperators:
    """A provider's `Operators`, with attention over all patches and with Gemma 4's clipped linear layers."""

    def __init__(self, graph: Graph, inner: Operators, encoder: VisionEncoderParts) -> None:
        self._graph, self._inner, self._encoder = graph, inner, encoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def linear(self, linear: Linear, x: str) -> str:
        if linear.name not in self._encoder.clipped:
            return self._inner.linear(linear, x)
        return self._graph.op("Concat", *self._clipped(linear, x), axis=1)

    def up_projection(self, part: FeedForward, x: str) -> str:
        if part.up.name not in self._encoder.clipped:
            return self._inner.up_projection(part, x)
        gate, up = self._clipped(part.up, x)
        return self._graph.op("Mul", activate(self._graph, part.activation, gate, fused=True), up)

    def attend(self, part: Attention, qkv: str) -> str:
        graph, rotary = self._graph, self._encoder.rotary
        query, key, value = (
            self._prepared(part, x, norm, turns)
            for x, norm, turns in zip(
                graph.split(qkv, *part.sizes),
                (part.query_norm, part.key_norm, part.value_norm),
                (rotary, rotary, None),
                strict=True,
            )
        )
        attended = graph.op(
            "MultiHeadAttention", query, key, value, domain=CONTRIB, num_heads=part.heads, scale=part.scale
        )
        return graph.reshape(attended, -1, part.sizes[0])

    def _clipped(self, linear: Linear, x: str) -> list[str]:
        graph, results = self._graph, []
        for piece in self._encoder.clipped[linear.name]:
            bounds = [graph.constant(bound, graph.dtype) for bound in piece.bounds()]
            y = self._inner.linear(piece.linear, graph.op("Clip", x, *bounds[:2]))
            results.append(graph.op("Clip", y, *bounds[2:]))
        return results

    def _prepared(self, part: Attention, x: str, norm: Norm | None, rotary: AxialRotary | None) -> str:
        """[N, heads * size] -> [1, N, heads * size]"""
        graph = self._graph
        if norm:
            x = self._inner.normalize(norm, graph.reshape(x, -1, part.head_size))
        if rotary and rotary.order is not None:  # a score is the same in any order of the channels
            x = graph.op("Gather", graph.reshape(x, -1, part.head_size), graph.constant(rotary.order), axis=1)
        x = graph.reshape(x, 1, -1, part.sizes[0])
        if not rotary:
            return x
        # The tables have a row for each patch, so the positions count from 0.
        sizes = {"num_heads": part.heads, "rotary_embedding_dim": part.head_size}
        return graph.op("RotaryEmbedding", x, graph.constant([0]), *self._angles, domain=CONTRIB, **sizes)

    @cached_property
    def _angles(self) -> list[str]:
        """Cosines and sines, each [N, head size / 2]."""
        graph, rotary = self._graph, self._encoder.rotary
        assert rotary
        places = graph.cast(_coordinates(graph), np.int32, np.float32)
        by_pair = graph.op("Gather", places, graph.constant(rotary.axes), axis=1)
        angles = graph.op("Mul", by_pair, graph.constant(rotary.frequencies, np.float32))
        return [graph.cast(graph.op(kind, angles), np.float32, graph.dtype) for kind in ("Cos", "Sin")]
