"""Which settings of adapter_config.json are merged, and why the others are refused."""

import re
from typing import Any

from specdec.errors import BundleError

ADAPTER_CONFIG = "adapter_config.json"
MERGE_IT = "Merge it with PEFT's merge_and_unload(), save that, and export the folder."

_MERGED = {
    "alpha_pattern",
    "bias",
    "ensure_weight_tying",
    "exclude_modules",
    "fan_in_fan_out",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_bias",
    "modules_to_save",
    "r",
    "rank_pattern",
    "target_modules",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
    "use_rslora",
}
"""The settings that decide what the adapted model computes, and that the merge follows."""

_WITHOUT_EFFECT = {
    # These describe the adapter.
    "auto_mapping",
    "base_model_name_or_path",
    "peft_type",
    "peft_version",
    "revision",
    "task_type",
    # These concern only its training.
    "inference_mode",
    "lora_dropout",
    "runtime_config",
    # These are read only under another setting, which is judged in their place.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_core",
    "qalora_group_size",
}

_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_SPLIT_THE_BASE = ("pissa", "olora")
"""These take the first factors out of each base weight, in a way that can be repeated from the weight."""
_CHANGE_THE_BASE = ("pissa_niter_", "corda", "astra", "lora_ga", "loftq")
"""These change each base weight by random numbers, training data or a quantiser, none of which is saved."""


def lora_settings(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The arguments of PEFT's `LoraConfig` that shape the adapter `name`, from its adapter_config.json."""
    if fields.get("peft_type") != "LORA":
        raise BundleError(f"{name!r} is a {fields.get('peft_type')!r} adapter, not LoRA. {MERGE_IT}")
    if fields.get("task_type") not in (None, "CAUSAL_LM"):
        raise BundleError(
            f"The adapter {name!r} was trained for the task_type {fields['task_type']!r:.40}. "
            "Give one that generates text, for CAUSAL_LM."
        )
    for setting, value in fields.items():
        is_off = value is None or value is False or value in ([], {}, "")
        if not is_off and setting not in _MERGED and setting not in _WITHOUT_EFFECT:
            raise BundleError(
                f"The adapter {name!r} sets {setting!r:.60} to {value!r:.60}, which is not merged here. "
                f"{MERGE_IT}"
            )
    settings = {key: value for key, value in fields.items() if key in _MERGED and value is not None}
    settings["init_lora_weights"] = _initialisation(name, settings.get("init_lora_weights", True))
    for general, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        if not _are_numbers_by_pattern({".*": settings.get(general, 1)}, settings.get(patterns, {})):
            raise BundleError(
                f"In {ADAPTER_CONFIG} of {name!r}, {general} or {patterns} is not valid. The first must be "
                "a number above 0, and the second must map regular expressions to such numbers."
            )
    targets = settings.get("target_parameters", [])
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise BundleError(f"In {ADAPTER_CONFIG} of {name!r}, target_parameters must be a list of names.")
    return settings


def misfit(name: str, reason: str) -> BundleError:
    """The refusal of an adapter whose tensors and settings disagree."""
    return BundleError(f"The adapter {name!r} {reason}. Save it again, or mend its {ADAPTER_CONFIG}.")


def _are_numbers_by_pattern(*tables: Any) -> bool:
    try:
        return all(re.compile(key) and value > 0 for table in tables for key, value in table.items())
    except (re.error, AttributeError, TypeError):
        return False


def _initialisation(name: str, written: Any) -> bool | str:
    if isinstance(written, bool):
        return written
    method = str(written).lower()
    if method in _KEEP_THE_BASE or method in _SPLIT_THE_BASE:
        return method
    if method.startswith(_CHANGE_THE_BASE):
        raise BundleError(
            f"The adapter {name!r} has init_lora_weights={written!r:.40}. That changed the base model's "
            "weights for its training, in a way that cannot be repeated. Name the changed base model in "
            f"its {ADAPTER_CONFIG} and set init_lora_weights to true, or save the result of PEFT's "
            "merge_and_unload() at the end of the training."
        )
    raise BundleError(
        f"The adapter {name!r} has init_lora_weights={written!r:.40}, which is not known here. {MERGE_IT}"
    )


def splits_the_base(settings: dict[str, Any]) -> bool:
    """Whether the adapter belongs to the base model less its first factors, as with PiSSA and OLoRA."""
    return settings["init_lora_weights"] in _SPLIT_THE_BASE
