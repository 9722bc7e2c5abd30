"""Reads config.json, and refuses at once what cannot be decoded speculatively."""

import math
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, __version__

from specdec.bundle.context import UNSTATED_CONTEXT, rope_type, rotary_switch, stated_context
from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec.installing import extra_hint
from specdec_export.checkpoint.source import Source
from specdec_export.plan.extras import has_transformers_5
from specdec_export.plan.families import SAME_AS, TEXT_MODELS, WITHOUT_IMAGES

_ORIGINAL = "original_max_position_embeddings"


def load_config(source: Source) -> Any:
    fields = read_config(source.folder / "config.json")
    if not fields:
        raise BundleError(
            f"{source.name!r} has no config.json. Give a checkpoint as transformers saves it, not GGUF; "
            "for an ONNX decoder, use `specdec pack`."
        )
    if str(fields.get("model_type")) in TEXT_MODELS:
        fields = _text_model(fields)
    return make_config(source.name, fields)


def with_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers 5 writes {"__float__": "Infinity"}."""
    match value:
        case {"__float__": "Infinity" | "-Infinity" | "NaN" as text}:
            return float(text)
        case dict():
            return {key: with_floats(item) for key, item in value.items()}
        case list():
            return list(map(with_floats, value))
    return value


def make_config(name: str, fields: dict[str, Any]) -> Any:
    """transformers' configuration, from the fields of the config.json of the model `name`."""
    if alike := SAME_AS.get(str(fields.get("model_type"))):
        fields = {key: value for key, value in fields.items() if key != "auto_map"} | {"model_type": alike}
    _refuse_unknown(name, fields)
    fields.pop("quantization_config", None)  # `Tensors` gives transformers floats
    fields = with_floats(fields)
    if fields["model_type"] == "qwen3_moe" and "num_local_experts" in fields:  # as transformers 5 saves it
        fields.setdefault("num_experts", fields.pop("num_local_experts"))
    try:
        if has_transformers_5() or not fields.get("rope_parameters"):
            config = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
        else:
            config = _from_transformers_5(name, fields)
    except BundleError:
        raise
    except Exception as error:  # each configuration class has its own ways to fail
        raise BundleError(f"config.json of {name!r} is not valid: {str(error)[:200]!r}. Mend it.") from error
    if not has_transformers_5() and (setting := _lost_in_transformers_4(config)):
        raise BundleError(
            f"In config.json of {name!r}, {setting}, which transformers {__version__} would leave out. "
            + extra_hint("export-latest")
        )
    if config.is_encoder_decoder:
        raise BundleError(f"{name!r} is an encoder-decoder model. Give a decoder-only language model.")
    for field in ("num_hidden_layers", "vocab_size", "max_position_embeddings"):
        size = getattr(config, field, 1)
        is_derived = isinstance(getattr(type(config), field, None), property)  # XLNet's -1 is for no limit
        if not is_derived and (type(size) is not int or size < 1):
            raise BundleError(f"In config.json of {name!r}, {field} is {size!r:.40}. Make it 1 or more.")
    has_other_model = any(
        fields.get(n) for n in (*config.sub_configs, "image_token_id") if n != "text_config"
    )
    if "text_config" in fields and (has_other_model or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise BundleError(
            f"{name!r} ({config.model_type}) is multimodal, and a text model is taken only out of these: "
            f"{', '.join(TEXT_MODELS)}. Save its language model by itself, and export that."
        )
    is_encoder = any(str(kind).endswith("ForMaskedLM") for kind in config.architectures or ())
    if (
        type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        or is_encoder
        or getattr(config, "use_bidirectional_attention", False) in (True, "all")
    ):
        raise BundleError(
            f"{name!r} ({config.model_type}) does not generate text from left to right. "
            "Give a decoder-only language model."
        )
    return config


def context_length(config: Any, limit: int | None) -> int:
    """The model's own limit, or the user's if that is lower. Only the user's passes LongRoPE's switch."""
    own = stated_context(config.to_dict()) or limit or UNSTATED_CONTEXT
    scaling = getattr(config, "rope_scaling", None) or {}
    if rope_type(scaling) == "yarn" and _ORIGINAL in scaling:
        # Qwen's way to lengthen a context adds the scaling and leaves the limit as it was.
        own = max(own, int(scaling[_ORIGINAL] * scaling.get("factor", 1)))
    return int(min(own, limit or switch_in_context(config) or own))


def switch_in_context(config: Any) -> int | None:
    """The length at which the rotary frequencies change, if the model's own limit lies beyond it.

    A fused graph has one set of frequencies: that of its context length.
    """
    fields = config.to_dict()
    switch = rotary_switch(fields)
    return switch if switch and switch < (stated_context(fields) or 0) else None


def check_long_rope(name: str, config: Any, context: int, long_rope: bool) -> None:
    """A target's context passes LongRoPE's switch only if the user accepts what that does to short texts."""
    switch = switch_in_context(config)
    passes_switch = switch is not None and context > switch
    if passes_switch and not long_rope:
        raise BundleError(
            f"{name!r} changes its rotary frequencies past {switch} tokens, and a cache cannot follow that. "
            f"Lower --max-context to {switch}. Or pass --long-rope to take the long frequencies at every "
            "length, with which a shorter text differs from transformers'."
        )
    if long_rope and not passes_switch:
        raise BundleError(
            f"--long-rope needs a --max-context above {switch}, where {name!r} takes its long frequencies."
            if switch
            else f"{name!r} has one set of rotary frequencies. Leave --long-rope out."
        )


def _text_model(whole: dict[str, Any]) -> dict[str, Any]:
    """The configuration of the text model inside a multimodal one."""
    own = whole.get("text_config")
    shared = ("dtype", "torch_dtype", "tie_word_embeddings")
    text = {name: whole[name] for name in shared if name in whole} | {
        name: value
        for name, value in (own.items() if isinstance(own, dict) else ())
        if value is not None or name not in shared
    }
    if whole.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    text = {"model_type": TEXT_MODELS[whole["model_type"]]} | text
    if alike := WITHOUT_IMAGES.get(str(text["model_type"])):
        text["model_type"] = alike
        for name in ("rope_scaling", "rope_parameters"):
            if isinstance(rope := text.get(name), dict):
                text[name] = {key: value for key, value in rope.items() if not key.startswith("mrope_")}
    return text


def _refuse_unknown(name: str, fields: dict[str, Any]) -> None:
    kind = fields.get("model_type")
    if isinstance(kind, str) and kind in CONFIG_MAPPING:
        return
    reason = f"The architecture {kind!r} of {name!r} is unknown to transformers {__version__}"
    if "auto_map" in fields:
        reason += ", and a checkpoint's code of its own is never run"
    if has_transformers_5() or not isinstance(kind, str):
        raise BundleError(f"{reason}. Export it to ONNX by other means, and use `specdec pack`.")
    raise BundleError(f"{reason}. A newer model needs transformers 5. {extra_hint('export-latest')}")


def _lost_in_transformers_4(config: Any) -> str | None:
    """A setting that changes the model's output, and that only transformers 5 reads."""
    if config.model_type == "deepseek_v2":  # it scales its attention's scores for YaRN, as V3 does
        scaling = config.rope_scaling or {}
        if scaling.get("mscale_all_dim") and scaling.get("factor", 1) > 1:
            return "rope_scaling has 'mscale_all_dim'"
    if config.model_type == "gpt_oss" and getattr(config, "swiglu_limit", 7) != 7:
        return "swiglu_limit has another value than 7"
    return None


def _from_transformers_5(name: str, fields: dict[str, Any]) -> Any:
    """transformers 5 gathers the rotary settings in `rope_parameters`, which 4 would silently ignore."""
    fields = dict(fields)
    rope = dict(fields.pop("rope_parameters"))
    if "sliding_attention" in rope or "full_attention" in rope:
        _check_layer_types(name, fields["model_type"], rope)
        if local := rope.get("sliding_attention"):
            fields["rope_local_base_freq"] = local["rope_theta"]
        rope = dict(rope.get("full_attention") or {})
    older_names = {
        "rope_theta": ("rope_theta", "rotary_emb_base"),
        "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
    }
    for newer, older in older_names.items():
        if (value := rope.pop(newer, None)) is not None:
            fields |= dict.fromkeys(older, value)
    make = CONFIG_MAPPING[fields["model_type"]].from_dict
    if rope_type(rope) == "default":
        return make({"rope_scaling": None} | fields)  # left out, it would be YaRN for gpt-oss
    if rope_type(rope) != "longrope":
        return make(fields | {"rope_scaling": rope})

    if _ORIGINAL in rope:
        fields.setdefault(_ORIGINAL, rope[_ORIGINAL])
    # Phi-3's constructor takes exactly these three keys, though its model reads the others too.
    first = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    config = make(fields | {"rope_scaling": first if fields["model_type"] == "phi3" else rope})
    config.rope_scaling = first | rope
    if rope.get("attention_factor") is None and rope.get("factor") is not None:
        # transformers 5 derives it from `factor`, where 4 would take the ratio of the two context lengths.
        original = getattr(config, _ORIGINAL, None) or config.max_position_embeddings
        growth = math.log(max(rope["factor"], 1)) / math.log(original)
        config.rope_scaling["attention_factor"] = math.sqrt(1 + growth)
    return config


def _check_layer_types(name: str, model_type: str, rope: dict[str, Any]) -> None:
    """In transformers 4, only Gemma 3's sliding layers have a rotary setting of their own: `rope_theta`."""
    lost = [key for key in rope if key not in ("full_attention", "sliding_attention")]
    full, local = (dict(rope.get(kind) or {}) for kind in ("full_attention", "sliding_attention"))
    implied = full
    if model_type == "gemma3_text":
        implied = {"rope_type": "default", "type": "default", "rope_theta": local.get("rope_theta")}
        implied["partial_rotary_factor"] = full.get("partial_rotary_factor", 1.0)
    lost += [f"sliding_attention.{key}" for key, value in local.items() if value != implied.get(key)]
    if lost:
        raise BundleError(
            f"In config.json of {name!r}, rope_parameters has {lost[0]!r:.60}, which transformers "
            f"{__version__} cannot honour. {extra_hint('export-latest')}"
        )
