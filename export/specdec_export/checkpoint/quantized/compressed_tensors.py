"""compressed-tensors, the format of LLM Compressor and vLLM."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.quantized.base import Format, Pieces, Unreadable
from specdec_export.checkpoint.quantized.packing import (
    as_floats,
    fp4_integers,
    group_size,
    in_groups,
    scaled,
    unpack,
    unsigned,
)
from specdec_export.plan.builds import Quantization

_LAYOUTS = {
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
}
_TYPES = {("int", 2), ("int", 4), ("int", 8), ("float", 4), ("float", 8)}


class CompressedTensors(Format):
    """Layers may differ in their scheme. The types and shapes of a layer's tensors tell which it has."""

    codes = ("_packed", "")
    extras = ("_scale", "_global_scale", "_zero_point", "_shape", "_g_idx")

    def __init__(self, config: dict[str, Any], model_type: str) -> None:
        if config.get("transform_config"):
            raise Unreadable("has transforms (SpinQuant, QuIP), which add rotations to the model")
        if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise Unreadable(f"has sparse weights in the format {sparse!r}")
        groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
        schemes = [group["weights"] for group in groups]
        for group in groups:
            if (layout := group.get("format") or config.get("format")) not in _LAYOUTS:
                raise Unreadable(f"has compressed-tensors' format {layout!r}")
        kinds = [(scheme.get("type", "int"), scheme.get("num_bits", 8)) for scheme in schemes]
        for (kind, bits), scheme in zip(kinds, schemes, strict=True):
            if (kind, bits) not in _TYPES:
                raise Unreadable(f"has {kind} weights of {bits} bits")
            if kind == "float" and not scheme.get("symmetric", True):
                raise Unreadable("has float weights with zero points")
        self._int_bits = sorted({bits for kind, bits in kinds if kind == "int"})
        self._blocks = [(int(b[0]), int(b[1])) for s in schemes if (b := s.get("block_structure"))]
        self._groups = [int(scheme["group_size"]) for scheme in schemes if scheme.get("group_size")]
        self.quantization = _describe(min(schemes, key=lambda s: s.get("num_bits", 8))) if schemes else None

    def decode(self, pieces: Pieces) -> Integers | Any:
        values, scales = pieces["_packed" if "_packed" in pieces else ""], pieces["_scale"]
        if values.dtype == torch.uint8:
            return fp4_integers(values, as_floats(scales) / pieces.get("_global_scale", 1))
        if values.is_floating_point():
            return scaled(values, scales, self._blocks)
        if "_packed" in pieces:
            columns = int(pieces["_shape"][-1])
            bits = min(self._int_bits, key=lambda bits: abs(columns * bits / 32 - values.shape[1]))
            codes = unpack(values, bits)[:, :columns]
        else:
            bits = self._int_bits[-1]
            codes = unsigned(values, bits)
        rows, columns = codes.shape
        scales = scales.reshape(-1, scales.shape[1] if scales.ndim == 2 else 1)
        zeros = _zeros(pieces.get("_zero_point"), scales.shape, bits)
        by_row = np.arange(rows) // group_size(rows, len(scales), (block[0] for block in self._blocks))
        if "_g_idx" in pieces and pieces["_g_idx"].min() >= 0:  # -1 stands for no reordering
            groups = pieces["_g_idx"].numpy()
        else:
            sizes = [*self._groups, *(block[1] for block in self._blocks)]
            groups = np.arange(columns) // group_size(columns, scales.shape[1], sizes)
        return in_groups(codes, scales[by_row], zeros[by_row], bits, groups)


def _describe(scheme: dict[str, Any]) -> Quantization:
    bits, group = scheme.get("num_bits", 8), scheme.get("group_size") or 0
    group = max(int((scheme.get("block_structure") or [group])[-1]), 0)
    if scheme.get("type", "int") == "int":
        return Quantization(f"INT{bits}", bits, group=group)
    if bits == 8:
        return Quantization("FP8", 8, integers=False, group=group)
    return Quantization("NVFP4" if group == 16 else "MXFP4", 8, group=group, stored_bits=4)


def _zeros(stored: Any, shape: tuple[int, int], bits: int) -> NDArray[np.uint8]:
    if stored is None:
        return np.full(shape, 1 << bits - 1, np.uint8)
    if stored.dtype == torch.int32:  # packed along the outputs
        return unpack(stored.T, bits).T[: shape[0]]
    return unsigned(stored, bits).reshape(shape)
