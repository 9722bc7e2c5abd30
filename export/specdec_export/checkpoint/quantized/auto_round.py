"""Intel's AutoRound, which stores its weights in another format and names that in `packing_format`."""

import re
from typing import Any

from specdec_export.checkpoint.quantized.awq import Awq
from specdec_export.checkpoint.quantized.base import Format, Unreadable
from specdec_export.checkpoint.quantized.compressed_tensors import CompressedTensors
from specdec_export.checkpoint.quantized.gptq import Gptq

_MICROSCALING = re.compile(r"nv_fp4?(_with_static_gs)?|mx_fp(4|8)?(e2m1|e4m3)?(_rceil)?")
"""The float types whose tensors are those of compressed-tensors."""


def auto_round(config: dict[str, Any], model_type: str) -> Format:
    """The format that the checkpoint's tensors are in. `extra_config` has the layers that differ."""
    packing = _packing(config)
    general: dict[str, Any] = {"bits": 4, "group_size": 128, "data_type": "int"} | config
    layers = [general]
    for own in (config.get("extra_config") or {}).values():
        layers.append(general | {key: value for key, value in own.items() if value is not None})
    schemes = [layer for layer in layers if layer["bits"] < 16]
    if not schemes:
        raise ValueError("it quantises no layer")
    if packing == "llm_compressor":
        return _microscaling(schemes, model_type)
    for scheme in schemes:
        if scheme["data_type"] not in ("int", "int_sym", "int_asym"):
            raise Unreadable(f"has AutoRound's data_type {scheme['data_type']!r:.40} in an integer packing")
        if (scheme.get("act_bits") or 16) <= 8:
            raise Unreadable("has AutoRound's packing for integer activations")
    first, *others = ({key: scheme[key] for key in ("bits", "group_size")} for scheme in schemes)
    fields = first | {"provider": "auto-round", "dynamic": dict(enumerate(others))}
    if packing == "awq":
        return Awq(fields, model_type)
    return Gptq(fields | {"checkpoint_format": packing}, model_type)


def _packing(config: dict[str, Any]) -> str:
    """The layout of the tensors. Early releases named it in `backend`, where "auto" is the default."""
    written = str(config.get("packing_format") or config.get("backend") or "auto")
    words = set(written.lower().split(":"))
    if "marlin" not in words:
        if words & {"auto", "auto_gptq", "gptq"}:
            return "gptq"
        if words & {"auto_awq", "awq"}:
            return "awq"
        if "gptqmodel" in words or (words == {"auto_round"} and config.get("packing_format")):
            return "gptq_v2"  # these two store each zero point as it is
        if "llm_compressor" in words:
            return "llm_compressor"
    raise Unreadable(f"has AutoRound's packing {written!r:.60}")


def _microscaling(schemes: list[dict[str, Any]], model_type: str) -> Format:
    groups = {}
    for index, scheme in enumerate(schemes):
        if not _MICROSCALING.fullmatch(scheme["data_type"]):
            raise Unreadable(f"has AutoRound's data_type {scheme['data_type']!r:.40}")
        weights = {"type": "float", "num_bits": scheme["bits"], "group_size": scheme["group_size"]}
        groups[index] = {"weights": weights}
    return CompressedTensors({"format": "mixed-precision", "config_groups": groups}, model_type)
