"""AWQ, in the GEMM layout of AutoAWQ."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec_export.checkpoint.integers import Integers
from specdec_export.checkpoint.quantized.base import Format, Pieces, Unreadable, values_of
from specdec_export.checkpoint.quantized.packing import group_size, in_groups, unpack
from specdec_export.plan.builds import Quantization

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where each of eight consecutive outputs lies in their word."""
_SCALED_ACTIVATION = {"bloom", "falcon", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2"}
"""In these models AWQ divides the MLP's activation by scales, a step that the float model lacks."""
_ADDS_A_STEP = "is an AWQ model with scales inside its activation function"


class Awq(Format):
    """Codes [K, N / 8], zero points [G, N / 8] and scales [G, N]."""

    codes = (".qweight",)
    extras = (".qzeros", ".scales")
    float_ending = ".weight"

    def __init__(self, config: dict[str, Any], model_type: str) -> None:
        layout = config.get("version") or config.get("checkpoint_format") or config.get("format") or "gemm"
        if config.get("backend") == "llm-awq":
            layout = "llm-awq"
        if layout.lower() != "gemm":
            raise Unreadable(f"has AWQ's {layout!r} packing, not 'gemm'")
        # AutoRound and GPTQModel store zero points even for symmetric weights.
        is_auto_round = config.get("provider") == "auto-round"
        is_gptqmodel = "gptqmodel" in str((config.get("meta") or {}).get("quantizer"))
        has_zeros = config.get("zero_point", True) or is_auto_round or is_gptqmodel
        if set(values_of(config, "bits", 4)) != {4} or not has_zeros:
            raise Unreadable("has a kind of AWQ other than 4 bits with zero points")
        if model_type in _SCALED_ACTIVATION and not is_auto_round:  # which takes only the packing from AWQ
            raise Unreadable(_ADDS_A_STEP)
        self._has_conv1d = model_type == "gpt2"
        self._groups = [int(group) for group in values_of(config, "group_size", 128)]
        self.quantization = Quantization("AWQ", 4, group=max(self._groups[0], 0))

    def is_transposed(self, key: str) -> bool:
        return self._has_conv1d and not key.startswith("lm_head")

    def weights(self, keys: Collection[str]) -> dict[str, dict[str, str]]:
        if any(key.endswith((".act.scales", ".act_fn.scales", ".gelu_impl.scales")) for key in keys):
            raise Unreadable(_ADDS_A_STEP)
        return super().weights(keys)

    def decode(self, pieces: Pieces) -> Integers:
        return awq_integers(pieces[".qweight"], pieces[".qzeros"], pieces[".scales"], self._groups)


def awq_integers(code_words: Any, zero_words: Any, scales: Any, group_sizes: Iterable[int]) -> Integers:
    """A weight from the three tensors of this layout."""
    codes = _by_output(code_words)
    groups = np.arange(codes.shape[1]) // group_size(codes.shape[1], len(scales), group_sizes)
    return in_groups(codes, scales.T, _by_output(zero_words), 4, groups)


def _by_output(words: Any) -> NDArray[np.uint8]:
    """[rows, N / 8] -> [N, rows]"""
    return unpack(words, 4).reshape(len(words), -1, 8).take(_NIBBLES, axis=2).reshape(len(words), -1).T
