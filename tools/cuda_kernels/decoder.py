"""The launches of a pass of a Llama with random weights, as the exporter's graph has them."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from specdec.backend.kernels.cuda import attention, tiles
from specdec.backend.kernels.cuda.call import Call, Launch, Operator, Tensor
from specdec.backend.kernels.cuda.linear import LINEAR, LOGITS
from specdec.backend.kernels.cuda.logits import REDUCE_LOGITS
from specdec.backend.kernels.cuda.rows import NORM
from specdec.bundle import BLOCK_SIZE, MAX_STEP

from .rig import Rig

LONGEST_CONTEXT = 8192
LAYER = ("qkv", "attention", "out", "up", "down")
"""The nodes of a layer. After the last layer come "head" and "reduce"."""
QUANTIZED_BLOCK = 32
_HALF = "float16"
_SCRATCH_BYTES = 1 << 27


class Sizes(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int

    def matrix(self, node: str) -> tuple[int, int]:
        """The rows and the inputs of a node's weights."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            "out": (self.hidden, self.heads * self.head_size),
            "up": (2 * self.inner, self.hidden),
            "down": (self.hidden, self.inner),
            "head": (self.vocab, self.hidden),
        }[node]


MODELS = {
    "8B": Sizes(32, 4096, 14336, 32, 8, 128, 128256),
    "1B": Sizes(16, 2048, 8192, 32, 8, 64, 128256),
    "135M": Sizes(30, 576, 1536, 9, 3, 64, 49152),
    "tiny": Sizes(2, 64, 128, 2, 1, 32, 256),
}
"""The shapes of Llama 3.1 8B, Llama 3.2 1B and SmolLM2-135M, and one that an emulated card can run."""


class Pass(NamedTuple):
    tokens: int
    """Of one sequence."""
    past: int


Schedules = Mapping[str, tiles.Schedule | attention.Schedule]
"""By node. One that is not listed gets the planner's own choice."""


class Decoder:
    def __init__(self, rig: Rig, sizes: Sizes, bits: int) -> None:
        self.rig = rig
        self.sizes = sizes
        self.bits = bits
        self.weight_bytes = 0
        self._weights = [
            {node: self._matrix(node) for node in LAYER if node != "attention"} for _ in range(sizes.layers)
        ]
        self._head = self._matrix("head")
        self._norm = rig.upload(np.ones(sizes.hidden, _HALF))
        blocks = LONGEST_CONTEXT // BLOCK_SIZE
        cache = (blocks, BLOCK_SIZE, sizes.kv_heads, sizes.head_size)
        self._caches = [(rig.random(cache, _HALF), rig.random(cache, _HALF)) for _ in range(sizes.layers)]
        self._table = rig.upload(np.arange(blocks, dtype=np.int32)[None])
        self._angles = rig.random((LONGEST_CONTEXT, sizes.head_size // 2), _HALF, 0.7)
        widths = {
            "embedded": sizes.hidden,
            "qkv": sizes.matrix("qkv")[0],
            "attention": sizes.heads * sizes.head_size,
            "out": sizes.hidden,
            "up": sizes.inner,
            "down": sizes.hidden,
            "normed": sizes.hidden,
        }
        self._values = {name: rig.random((MAX_STEP, width), _HALF) for name, width in widths.items()}
        self._values["head"] = rig.random((MAX_STEP, sizes.vocab), "float32")
        self._scratch = rig.empty((_SCRATCH_BYTES,), "uint8")
        self._candidates = [rig.empty((MAX_STEP, 64), dtype) for dtype in ("float32", "int32", "float32")]
        self._temperatures = rig.upload(np.ones((MAX_STEP, 1), np.float32))
        self._indices: dict[Pass, dict[str, Tensor]] = {}
        self._planned: dict[object, list[Launch]] = {}

    def layers(self, step: Pass, schedules: Schedules, count: int, without: str = "") -> list[Launch]:
        nodes = [(node, layer) for layer in range(count) for node in LAYER if node != without]
        return [launch for node, layer in nodes for launch in self.node(node, layer, step, schedules)]

    def whole(self, step: Pass, schedules: Schedules) -> list[Launch]:
        """A prefill scores one token, and any other pass all."""
        scored = step._replace(tokens=1) if step.tokens > 64 else step
        ending = [
            launch
            for node in ("normed", "head", "reduce")
            for launch in self.node(node, 0, scored, schedules)
        ]
        return self.layers(step, schedules, self.sizes.layers) + ending

    def node(self, node: str, layer: int, step: Pass, schedules: Schedules) -> list[Launch]:
        schedule = schedules.get(node)
        key = node, layer, step, schedule
        if key not in self._planned:
            planner = attention if node == "attention" else tiles
            forced = mock.patch.object(planner, "choose_schedule", lambda *_: schedule)
            with forced if schedule else contextlib.nullcontext():
                self._planned[key] = self._plan(node, layer, step)
        return self._planned[key]

    def value(self, name: str, tokens: int) -> Tensor:
        """The output of a node."""
        tensor = self._values[name]
        return tensor._replace(shape=(tokens, tensor.shape[1]))

    def _matrix(self, node: str) -> dict[str, Tensor]:
        rig, (rows, inputs) = self.rig, self.sizes.matrix(node)
        if self.bits == 16:
            matrix = {"values": rig.random((rows, inputs), _HALF, inputs**-0.5)}
        else:
            blocks = inputs // QUANTIZED_BLOCK
            matrix = {
                "values": rig.random((rows, blocks, QUANTIZED_BLOCK * self.bits // 8), "uint8"),
                "scales": rig.random((rows, blocks), _HALF, inputs**-0.5 * 2 ** (1 - self.bits)),
            }
        self.weight_bytes += sum(math.prod(t.shape) * np.dtype(t.dtype).itemsize for t in matrix.values())
        return matrix

    def _plan(self, node: str, layer: int, step: Pass) -> list[Launch]:
        values = {name: self.value(name, step.tokens) for name in self._values}
        hidden = values["down" if layer else "embedded"]
        norm = {"norm_weight": self._norm, "epsilon": 1e-5, "largest_norm_weight": 1.0}
        if node == "attention":
            keys, cached = self._caches[layer]
            given = {"qkv": values["qkv"], "keys": keys, "values": cached, "block_table": self._table}
            rotary = {"cos": self._angles, "sin": self._angles}
            sizes = {"heads": self.sizes.heads, "scale": self.sizes.head_size**-0.5}
            outputs = [values[node], keys, cached]
            return self._call(
                attention.ATTENTION, outputs, **given, **rotary, **self._indices_of(step), **sizes
            )
        if node == "normed":
            return self._call(NORM, [values[node]], x=values["down"], weight=self._norm, epsilon=1e-5)
        if node == "reduce":
            temperatures = self._temperatures._replace(shape=(step.tokens, 1))
            return self._call(
                REDUCE_LOGITS, self._candidates, logits=values["head"], inverse_temperature=temperatures
            )
        options: dict[str, dict[str, Any]] = {
            "qkv": {"x": hidden, **norm},
            "out": {"x": values["attention"], "residual": hidden},
            "up": {"x": values["out"], "gated": 1, "activation": "silu", **norm},
            "down": {"x": values["up"], "residual": values["out"]},
            "head": {"x": values["normed"]},
        }
        operator, weights = (LOGITS, self._head) if node == "head" else (LINEAR, self._weights[layer][node])
        return self._call(
            operator, [values[node]], output_size=values[node].shape[1], **weights, **options[node]
        )

    def _indices_of(self, step: Pass) -> dict[str, Tensor]:
        if step not in self._indices:
            positions = np.arange(step.past, step.past + step.tokens)
            arrays = {
                "position_ids": positions[None],
                "cells": positions,
                "parents": np.arange(step.tokens) - 1,
                "runs": np.array([[0, step.tokens, 0, 2**31 - 1], [0] * 4]),
            }
            self._indices[step] = {
                name: self.rig.upload(each.astype(np.int32)) for name, each in arrays.items()
            }
        return self._indices[step]

    def _call(self, operator: Operator, outputs: list[Tensor], **given: Any) -> list[Launch]:
        """`given` has the inputs and the attributes by name. An output past `outputs` is scratch memory."""

        def output(index: int, shape: tuple[int, ...]) -> Tensor:
            if index == len(outputs) and shape[0] > _SCRATCH_BYTES:
                raise ValueError(f"{operator.name} asks for {shape[0]} bytes of scratch memory")
            return [*outputs, self._scratch][index]._replace(shape=shape)

        attributes = {name: given.get(name, default) for name, default in operator.attributes.items()}
        inputs = [given.get(name) for name in operator.inputs]
        return operator.plan(Call(inputs, attributes, output, self.rig.launcher.card))
