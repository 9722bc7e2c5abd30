"""GPTQ, as AutoGPTQ, GPTQModel and Optimum save it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.quantized.base import Format, Pieces, Unreadable, values_of
from specdec_export.checkpoint.quantized.packing import group_size, in_groups, unpack
from specdec_export.plan.builds import Quantization

_BITS = (2, 3, 4, 8)


class Gptq(Format):
    """Codes [K * bits / 32, N], zero points [G, N * bits / 32], scales [G, N], and each input's group [K]."""

    codes = (".qweight",)
    extras = (".qzeros", ".scales", ".g_idx")
    float_ending = ".weight"

    def __init__(self, config: dict[str, Any], model_type: str) -> None:
        layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        if config.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            raise Unreadable(f"has GPTQ's {layout!r} packing, not 'gptq' or 'gptq_v2'")
        if (words := config.get("pack_dtype") or "int32") != "int32":
            raise Unreadable(f"has GPTQ's codes in {words!r}, not 'int32'")
        if config.get("adapter"):
            raise Unreadable("has an adapter (EoRA) beside its GPTQ weights")
        for width in values_of(config, "bits", None):
            if width not in _BITS:
                raise Unreadable(f"has GPTQ weights of {width!r:.20} bits, not 2, 3, 4 or 8")
        self._is_v1 = layout == "gptq"
        self._has_conv1d = model_type == "gpt2"
        self._groups = [int(group) for group in values_of(config, "group_size", -1)]
        self.quantization = Quantization("GPTQ", int(config["bits"]), group=max(self._groups[0], 0))

    def is_transposed(self, key: str) -> bool:
        return self._has_conv1d and not key.startswith("lm_head")

    def decode(self, pieces: Pieces) -> Integers:
        scales = pieces[".scales"].T
        bits = 32 * pieces[".qzeros"].shape[1] // len(scales)  # a layer may differ from config.json's
        if bits not in _BITS:
            raise ValueError("its zero points do not fit its scales")
        codes = unpack(pieces[".qweight"].T, bits)
        if ".g_idx" in pieces:
            groups = pieces[".g_idx"].numpy()
        else:
            groups = np.arange(codes.shape[1]) // group_size(codes.shape[1], scales.shape[1], self._groups)
        return in_groups(codes, scales, self._zeros(pieces[".qzeros"], bits).T, bits, groups)

    def _zeros(self, words: Any, bits: int) -> NDArray[np.uint8]:
        """Version 1 stores each zero point less one."""
        if not self._is_v1:
            return unpack(words, bits)
        if bits == 3:
            return (unpack(words, bits) + np.uint8(1)) & np.uint8(7)
        # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        return unpack((words.long() + ones).to(torch.int32), bits)
