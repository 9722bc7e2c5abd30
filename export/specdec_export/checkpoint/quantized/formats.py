"""Finds a checkpoint's format in its settings, or refuses it before any weight is fetched."""

from collections.abc import Callable
from typing import Any

from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec_export.checkpoint.quantized.auto_round import auto_round
from specdec_export.checkpoint.quantized.awq import Awq
from specdec_export.checkpoint.quantized.base import Format, Unreadable
from specdec_export.checkpoint.quantized.compressed_tensors import CompressedTensors
from specdec_export.checkpoint.quantized.fp8 import Fp8, fbgemm_fp8
from specdec_export.checkpoint.quantized.gptq import Gptq
from specdec_export.checkpoint.quantized.modelopt import ModelOpt
from specdec_export.checkpoint.quantized.mxfp4 import Mxfp4
from specdec_export.checkpoint.quantized.quark import Quark
from specdec_export.checkpoint.source import Source
from specdec_export.plan.builds import Quantization

FORMATS: dict[str, Callable[[dict[str, Any], str], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "auto-round": auto_round,
    "fbgemm_fp8": fbgemm_fp8,
    "modelopt": ModelOpt,
    "quark": Quark,
}
"""By `quant_method`."""

_OTHER_LABELS = {"intel/auto-round": "auto-round", "auto_round": "auto-round"}
_OLDER_FIELDS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_TELLING_FIELDS = {
    "bitsandbytes": ("load_in_8bit", "load_in_4bit"),
    "modelopt": ("quant_algo", "quantization"),
    "awq": ("w_bit", "q_group_size"),
    "gptq": ("desc_act", "damp_percent", "true_sequential"),
}
"""The fields that show the method where an early release of its tool wrote no `quant_method`."""
_ROTATIONS = ("rotation", "rotation_config", "spinquant_config", "hadamard_config")
"""With these, GPTQModel and AutoRound rotate some layers' inputs as the model runs."""

_SIDE_FILES = (
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
)
"""Where some tools describe the quantisation, and leave config.json as it was."""


def find_format(source: Source) -> Format | None:
    """None for a checkpoint in floats."""
    fields = read_config(source.folder / "config.json")
    try:
        config = _quantization_config(source, fields)
        if not config:
            return None
        method = _method(config)
        if method not in FORMATS:
            raise Unreadable(f"has the method {method!r:.40}" if method else "names no quant_method")
        if rotation := next(filter(config.get, _ROTATIONS), None):
            raise Unreadable(f"sets {rotation}, which adds rotations to the model")
        config = {_OLDER_FIELDS.get(key, key): value for key, value in config.items()}
        return FORMATS[method](config, str(fields.get("model_type")))
    except Unreadable as error:
        raise refusal(source.name, error) from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise BundleError(
            f"The quantization_config of {source.name!r} is not valid: {error!r:.120}. Mend it."
        ) from error


def stored_bytes(source: Source, quantization: Quantization, quantized: int, floats: int) -> int:
    """The size of the weight files: by their index, or else from these counts of parameters."""
    metadata = read_config(source.folder / "model.safetensors.index.json").get("metadata")
    if isinstance(metadata, dict) and isinstance(total := metadata.get("total_size"), int):
        return total
    scale_bits = 20 / quantization.group if quantization.group else 0  # with a zero point
    return int(quantized * ((quantization.stored_bits or quantization.bits) + scale_bits) / 8 + 2 * floats)


def refusal(name: str, reason: Unreadable) -> BundleError:
    return BundleError(
        f"{name!r} is already quantised in a way that cannot be read: it {reason}. Export the original "
        f"checkpoint with --precision int8 or int4, or take one in another format ({', '.join(FORMATS)})."
    )


def _method(config: dict[str, Any]) -> str | None:
    if label := config.get("quant_method") or config.get("method"):
        return _OTHER_LABELS.get(label.lower(), str(label).lower())
    return next((method for method, own in _TELLING_FIELDS.items() if config.keys() & own), None)


def _quantization_config(source: Source, fields: dict[str, Any]) -> Any:
    if fields.get("quantization"):
        raise Unreadable("is in MLX's format")
    text = fields["text_config"] if isinstance(fields.get("text_config"), dict) else {}
    for config in (fields, text):
        if found := config.get("quantization_config") or config.get("compression_config"):
            return found
    for name in _SIDE_FILES if fields else ():
        if (source.folder / name).is_file():
            side = read_config(source.folder / name)
            if not _method(side):
                raise Unreadable(f"has {name}, which names no quant_method")
            return side
    return None
