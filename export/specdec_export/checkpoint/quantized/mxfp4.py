"""MXFP4, as gpt-oss stores its stacked experts."""

from typing import Any

from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.quantized.base import Format, Pieces
from specdec_export.checkpoint.quantized.packing import as_floats, fp4_integers
from specdec_export.plan.builds import Quantization


class Mxfp4(Format):
    """For each expert, blocks of 32 values [N, G, 16] and their exponents [N, G]."""

    codes = ("_blocks",)
    extras = ("_scales",)

    def __init__(self, config: dict[str, Any], model_type: str) -> None:
        self.quantization = Quantization("MXFP4", 8, group=32, stored_bits=4)

    def is_transposed(self, key: str) -> bool:
        return True

    def decode(self, pieces: Pieces) -> Integers:
        return fp4_integers(pieces["_blocks"].flatten(1), as_floats(pieces["_scales"]))
