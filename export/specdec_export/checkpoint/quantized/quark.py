"""AMD's Quark, in its own format. Its exports for AutoAWQ and for FP8 carry those labels instead."""

from typing import Any

import numpy as np
import torch

from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.quantized.awq import awq_integers
from specdec_export.checkpoint.quantized.base import Format, Pieces, Unreadable
from specdec_export.checkpoint.quantized.packing import as_floats, fp4_integers, int8_by_output, scaled
from specdec_export.plan.builds import Quantization

_SCHEMES = {
    "uint4": ("per_group",),
    "int4": ("per_group",),
    "fp4": ("per_group",),
    "int8": ("per_tensor", "per_channel"),
    "fp8_e4m3": ("per_tensor", "per_channel", "per_block"),
    "fp8_e5m2": ("per_tensor", "per_channel", "per_block"),
}
"""The `qscheme`s that are read, by `dtype`. Of several types in one checkpoint, the first describes it."""
_AXES = {"per_channel": (0, None), "per_group": (1, -1, None)}
"""The values of `ch_axis` that give a scale to each output, or to each group of its inputs."""


class Quark(Format):
    """Layers may differ in their scheme, and the type of a layer's values tells which it has.

    Integers of 4 bits lie as AWQ's do, in two's complement if their `dtype` is signed.
    """

    codes = ("",)
    extras = ("_scale", "_zero_point")

    def __init__(self, config: dict[str, Any], model_type: str) -> None:
        export = config["export"]
        if (stored := export.get("weight_format", "real_quantized")) != "real_quantized":
            raise Unreadable(f"has Quark's weight_format {stored!r:.40}, not 'real_quantized'")
        if any(step.get("name") in ("rotation", "quarot") for step in config.get("algo_config") or ()):
            raise Unreadable("was rotated by Quark, which can add rotations to the model")
        layers = [config["global_quant_config"]]
        for key in ("layer_quant_config", "layer_type_quant_config"):
            layers += (config.get(key) or {}).values()
        if any(layer.get("bias") for layer in layers):
            raise Unreadable("has biases that Quark has quantised")
        schemes = [_checked(layer["weight"]) for layer in layers if layer.get("weight")]
        types = {scheme["dtype"] for scheme in schemes}
        if types >= {"int4", "uint4"}:
            raise Unreadable("has both int4 and uint4, which Quark's tensors do not tell apart")
        if types & {"int4", "uint4"} and (order := export.get("pack_method", "reorder")) != "reorder":
            raise Unreadable(f"has Quark's pack_method {order!r:.40}, not 'reorder'")
        self._sign_bit = np.uint8(8 if "int4" in types else 0)
        self._groups = [int(scheme["group_size"]) for scheme in schemes if scheme.get("group_size")]
        self._blocks = [(int(b[0]), int(b[1])) for scheme in schemes if (b := scheme.get("block_size"))]
        schemes.sort(key=lambda scheme: list(_SCHEMES).index(scheme["dtype"]))
        self.quantization = _describe(schemes[0]) if schemes else None

    def decode(self, pieces: Pieces) -> Integers | Any:
        values, scales = pieces[""], pieces["_scale"]
        if values.dtype == torch.int32:
            stored = awq_integers(values, pieces["_zero_point"], scales, self._groups)
            return stored._replace(codes=stored.codes ^ self._sign_bit, zeros=stored.zeros ^ self._sign_bit)
        if values.dtype == torch.uint8:
            return fp4_integers(values, as_floats(scales))
        if values.dtype == torch.int8:
            return int8_by_output(values, scales, pieces.get("_zero_point"))
        return scaled(values, scales, self._blocks)


def _checked(scheme: Any) -> dict[str, Any]:
    if not isinstance(scheme, dict):
        raise Unreadable("has weights that Quark has quantised in two stages")
    kind, grouping = scheme.get("dtype"), scheme.get("qscheme")
    if grouping not in _SCHEMES.get(str(kind), ()):
        raise Unreadable(f"has Quark's {kind!r:.20} weights with {grouping!r:.20} scales")
    if grouping in _AXES and scheme.get("ch_axis") not in _AXES[grouping]:
        raise Unreadable(f"has Quark's {grouping} scales along the axis {scheme['ch_axis']!r:.20}")
    if kind == "fp4" and scheme.get("scale_format") != "e8m0":
        raise Unreadable(f"has Quark's fp4 weights with scales in {scheme.get('scale_format')!r:.20}")
    if scheme.get("zero_point_type") not in (None, "int32"):
        raise Unreadable("has zero points that are not integers")
    return scheme


def _describe(scheme: dict[str, Any]) -> Quantization:
    group = max(int((scheme.get("block_size") or [scheme.get("group_size") or 0])[-1]), 0)
    if scheme["dtype"] == "fp4":
        return Quantization("MXFP4", 8, group=group, stored_bits=4)
    if scheme["dtype"].startswith("fp8"):
        return Quantization("FP8", 8, integers=False, group=group)
    bits = 8 if scheme["dtype"] == "int8" else 4
    return Quantization(f"INT{bits}", bits, group=group)
