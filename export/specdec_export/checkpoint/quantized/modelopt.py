"""NVIDIA's ModelOpt, in its checkpoints for Hugging Face."""

from collections.abc import Collection
from typing import Any

import torch

from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.quantized.base import Format, Pieces, Unreadable
from specdec_export.checkpoint.quantized.packing import fp4_integers, int8_by_output, scaled
from specdec_export.plan.builds import Quantization

_FP8 = Quantization("FP8", 8, integers=False)
_NVFP4 = Quantization("NVFP4", 8, group=16, stored_bits=4)
_ALGORITHMS = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "MXFP8": Quantization("FP8", 8, integers=False, group=32),
    "W8A16": Quantization("INT8", 8),
}
"""By `quant_algo`. Of several in one checkpoint, the first here describes it."""


class ModelOpt(Format):
    """Values and their scales. NVFP4 has a second scale, for the whole tensor, which multiplies too."""

    codes = ("",)
    extras = ("_scale", "_scale_2")

    def __init__(self, config: dict[str, Any], model_type: str) -> None:
        fields = config.get("quantization") or config  # hf_quant_config.json nests them
        general = fields.get("quant_algo")  # None if only the KV cache is quantised
        used = {general} if general else set()
        if used == {"MIXED_PRECISION"}:
            used = {layer["quant_algo"] for layer in fields["quantized_layers"].values()}
        used = {str(algorithm).upper() for algorithm in used}
        if unknown := used - _ALGORITHMS.keys():
            raise Unreadable(f"has ModelOpt's {min(unknown)!r:.40}, not one of {', '.join(_ALGORITHMS)}")
        self.quantization = next((_ALGORITHMS[name] for name in _ALGORITHMS if name in used), None)

    def weights(self, keys: Collection[str]) -> dict[str, dict[str, str]]:
        if any(key.endswith("_proj_weight_scale") for key in keys):
            raise Unreadable("has ModelOpt's layout for stacked experts")
        return super().weights(keys)

    def decode(self, pieces: Pieces) -> Integers | Any:
        values, scales = pieces[""], pieces["_scale"]
        if values.dtype == torch.uint8:
            return fp4_integers(values, scales.float() * pieces["_scale_2"])
        if values.dtype == torch.int8:
            return int8_by_output(values, scales, None)
        return scaled(values, scales, ())
