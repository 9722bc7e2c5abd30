"""A recorded model, given random weights: all that the exporter's lowering needs."""

import dataclasses
import functools
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from specdec.bundle import MAX_STEP
from specdec_export.trace import parts
from specdec_export.trace.parts import PLACEHOLDER, Array, Embedding, Head, Linear, Norm, Part, Rotary

from .shapes import HEADS, MODELS

FILE = Path(__file__).with_name("blueprints.json")
SHARED = "shared."
"""Begins the name of a weight that is stored once for all layers."""

_LOGIT_SPREAD = 6.0  # about as peaked as a language model: the top 64 of 128,000 hold most of the probability
_POOL = 1_048_573  # a prime, so that no two rows of a weight are alike


@dataclasses.dataclass(frozen=True)
class Blueprint:
    family: str
    trace: onnx.GraphProto
    parts: dict[str, Part]
    context_length: int
    head: Head | None = None
    drafting: tuple[int, int, int] = (0, 1, 0)
    """The head's block size, its draft tokens in a pass, and its mask token."""


@functools.cache
def recorded() -> dict[str, Any]:
    return dict(json.loads(FILE.read_bytes()))


def families() -> list[str]:
    return [name for name, (family, _) in MODELS.items() if name == family]


def has_experts(name: str) -> bool:
    return any("Experts" in part for part in recorded()[name].get("parts", {}).values())


def blueprint(name: str, *, share_layers: bool = False) -> Blueprint:
    """With `share_layers`, all layers have the same matrices, which then are made and rounded only once."""
    model = recorded()[name]
    if name in HEADS:
        target = blueprint(model["target"], share_layers=share_layers)
        head = _part(model["head"], False, target.context_length)
        return dataclasses.replace(target, head=head, drafting=tuple(model["drafting"]))
    nodes = [_node(*fields) for fields in model["nodes"]]
    inputs, output = ("input_ids", "position_ids"), nodes[-1].output[0]
    declare = helper.make_empty_tensor_value_info
    trace = helper.make_graph(nodes, name, [declare(value) for value in inputs], [declare(output)])
    context = MODELS[name][1]["max_position_embeddings"]
    with_weights = {path: _part(part, share_layers, context) for path, part in model["parts"].items()}
    return Blueprint(model["family"], trace, with_weights, context)


def _node(kind: str, inputs: list[str], output: str, detail: Any) -> onnx.NodeProto:
    if kind == "Constant":
        return helper.make_node(kind, inputs, [output], value=numpy_helper.from_array(np.array(detail)))
    return helper.make_node(kind, inputs, [output], path=detail if kind == PLACEHOLDER else None)


def _part(plain: Any, share_layers: bool, context: int) -> Any:
    if isinstance(plain, list):
        return tuple(_part(item, share_layers, context) for item in plain)
    if not isinstance(plain, dict):
        return plain
    ((kind, fields),) = plain.items()
    part = getattr(parts, kind)(*(_part(field, share_layers, context) for field in fields))
    match part:
        case Linear(name, role, layer, (rows, columns)):
            name = SHARED + role if share_layers and layer is not None else name
            spread = _LOGIT_SPREAD if role == "head" else 1.0
            weight = functools.partial(_random, name, part.shape, spread * columns**-0.5)
            bias = part.bias and functools.partial(_random, f"{name}.bias", (rows,), 0.1)
            return dataclasses.replace(part, name=name, weight=weight, bias=bias)
        case Embedding(name, shape, _, tied_to):
            return dataclasses.replace(
                part, weight=tied_to.weight if tied_to else lambda: _random(name, shape, 1)
            )
        case Norm(name, size):
            bias = part.bias and functools.partial(_random, f"{name}.bias", (size,), 0.1)
            return dataclasses.replace(part, weight=lambda: 1 + _random(name, (size,), 0.1), bias=bias)
        case Rotary(name, size):
            return dataclasses.replace(part, tables=functools.partial(_angles, name, size, context))
        case parts.Attention(heads=heads):
            sinks = part.sinks and functools.partial(_random, "sinks", (heads,), 1)
            scales = part.query_scales and (lambda: 1 + _random("scales", (context + MAX_STEP, 1), 0.1))
            return dataclasses.replace(part, sinks=sinks, query_scales=scales)
        case parts.Experts(name, _, experts):
            bias = part.choice_bias and functools.partial(_random, name, (len(experts),), 0.1)
            factors = part.factors and (lambda: 1 + _random(f"{name}.factors", (len(experts),), 0.1))
            return dataclasses.replace(part, choice_bias=bias, factors=factors)
        case parts.Convolution(name, shape):
            bias = part.bias and functools.partial(_random, f"{name}.bias", shape[:1], 0.1)
            return dataclasses.replace(part, weight=functools.partial(_random, name, shape, 0.5), bias=bias)
        case parts.DeltaNet(value_heads=heads):
            a_log, dt_bias = (functools.partial(_random, name, (heads,), 0.5) for name in ("a", "dt"))
            return dataclasses.replace(part, a_log=a_log, dt_bias=lambda: dt_bias() - 3)  # a slow decay
        case Head() if part.target_ids is not None:
            return dataclasses.replace(part, target_ids=np.arange(part.lm_head.shape[0], dtype=np.int32))
    return part


def _random(name: str, shape: tuple[int, ...], spread: float) -> Array:
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    pool = generator.standard_normal(min(_POOL, int(np.prod(shape))), np.float32)
    return np.resize(pool * np.float32(spread), shape)


def _angles(name: str, size: int, context: int) -> tuple[Array, Array]:
    base = 10_000 + zlib.crc32(name.encode()) % 10_000  # a model with two tables has two bases
    angles = np.outer(np.arange(context + MAX_STEP), base ** -(np.arange(0, size, 2) / size))
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
