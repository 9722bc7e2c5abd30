"""FP8 with a scale for each tensor or for each block, as DeepSeek, Qwen and Mistral publish it."""

from typing import Any

from specdec_export.checkpoint.quantized.base import Format, Pieces, Unreadable
from specdec_export.checkpoint.quantized.packing import scaled
from specdec_export.plan.builds import Quantization


class Fp8(Format):
    """Values and their scales. In spite of its name, `_scale_inv` multiplies, as `_scale` does.

    Only GPTQModel's divides, and its `weight_scale_semantics` says so.
    """

    codes = ("",)
    extras = ("_scale_inv", "_scale")

    def __init__(self, config: dict[str, Any], model_type: str) -> None:
        block = config.get("weight_block_size")
        if block and (len(block) != 2 or min(block) < 1):
            raise Unreadable(f"has FP8 blocks of the shape {block!r:.40}")
        semantics = config.get("weight_scale_semantics")
        if semantics not in (None, "inverse"):
            raise Unreadable(f"has FP8 scales with the weight_scale_semantics {semantics!r:.40}")
        self._divides = semantics == "inverse"
        self._blocks = [(int(block[0]), int(block[1]))] if block else []
        self.quantization = Quantization("FP8", 8, integers=False, group=self._blocks[0][1] if block else 0)

    def decode(self, pieces: Pieces) -> Any:
        scales = pieces["_scale_inv" if "_scale_inv" in pieces else "_scale"]
        return scaled(pieces[""], 1 / scales.float() if self._divides else scales, self._blocks)


def fbgemm_fp8(config: dict[str, Any], model_type: str) -> Fp8:
    """Meta's FP8, with a scale for each output."""
    if model_type.startswith("llama4"):
        raise Unreadable("has FBGEMM's layout for stacked experts")
    return Fp8(config, model_type)
