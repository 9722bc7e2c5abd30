"""The keys under which weight files store a model's parameters, and what the keys that are left over are."""

import logging
import re
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any

from specdec.errors import BundleError
from specdec_export.checkpoint.tensors import Tensors
from specdec_export.plan.extras import has_transformers_5

log = logging.getLogger("specdec.export")

_STORED_AS = (
    (r"\.mlp\.", ".block_sparse_moe."),  # Mixtral
    (r"\.experts\.gate_up_proj$", ".input_linear.weight"),  # GraniteMoE
    (r"\.experts\.down_proj$", ".output_linear.weight"),
    (r"\.router\.weight$", ".router.layer.weight"),
    (r"^lm_head\.", "embed_out."),  # GPT-NeoX
)
"""Parameters that transformers 5 has renamed, and whose checkpoints keep the old names."""

_EXPERT_BY_EXPERT = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
"""A parameter that stacks all experts, and the modules that a checkpoint may have for each one instead."""

_COMPUTED = re.compile(
    r"[._](inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask)$|\.(attn|attention)\.bias$"
)
_DRAFTING = re.compile(r"(^|\.)mtp[._]")
_DRAFTING_LAYER = re.compile(r"(.*layers\.\d+\.)(eh_proj|enorm|hnorm)\.")
_TRAINING = re.compile(r"^v_head\.|\._extra_state$")  # TRL's value head, and Transformer Engine's records
_OTHER_MODALITY = re.compile(r"(^|\.|_)(vision|visual|audio|multi_modal|connector)[._]")


def find_key(name: str, keys: Container[str], prefix: str) -> str | None:
    """`prefix` is the module that holds all but the LM head, such as `model`."""
    return next((key for key in _spellings(name, prefix) if key in keys), None)


def renamed_keys(model_type: str, keys: Collection[str]) -> dict[str, str]:
    """The stored keys that transformers 5 renames as it loads this architecture, by their new names."""
    renamings = [each for each in _conversions(model_type) if type(each).__name__ == "WeightRenaming"]
    renamed = {}
    for key in keys:
        name = key
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        if name != key:
            renamed[name] = key
    return renamed


def packed_key(model_type: str, name: str, keys: Collection[str]) -> str | None:
    """The stored tensor that transformers 5 would split, to get the parameter `name` among others."""
    for conversion in _conversions(model_type):
        if len(conversion.target_patterns) > 1 and any(
            re.search(p, name) for p in conversion.target_patterns
        ):
            return next((key for key in keys if conversion.rename_source_key(key)[1]), None)
    return None


def _conversions(model_type: str) -> list[Any]:
    if not has_transformers_5():
        return []
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    return list(get_checkpoint_conversion_mapping(model_type) or ())


def find_expert_keys(name: str, expert: int, keys: Container[str], prefix: str) -> list[str]:
    """The [outputs, inputs] matrices that make up one expert of a stacked parameter. Empty if none do."""
    module, _, kind = name.rpartition(".")
    for pieces in _EXPERT_BY_EXPERT.get(kind, ()):
        found = [find_key(f"{module}.{expert}.{piece}.weight", keys, prefix) for piece in pieces]
        if all(found):
            return [key for key in found if key]
    return []


def is_for_images_or_sound(key: str) -> bool:
    return bool(_OTHER_MODALITY.search(key))


def check_unused(model: str, keys: Collection[str], tensors: Tensors, obsolete: Collection[str]) -> None:
    """Refuse stored tensors that no parameter takes, unless the model's logits cannot depend on them.

    `obsolete` are the patterns of the keys that transformers' class for this model is known to pass over.
    """
    # GLM and DeepSeek store a multi-token-prediction layer as one more of the model's layers.
    drafting_layers = tuple({match[1] for key in keys if (match := _DRAFTING_LAYER.match(key))})
    harmless: dict[str, Callable[[str], object]] = {
        "for images or sound": is_for_images_or_sound,
        "for masks or positions, which are computed instead,": _COMPUTED.search,
        "for multi-token prediction": lambda key: _DRAFTING.search(key) or key.startswith(drafting_layers),
        "that only served its training": _TRAINING.search,
        "that transformers knows to be unused": lambda key: any(re.search(p, key) for p in obsolete),
        # AutoGPTQ gave every linear layer a bias.
        "that are biases of zero": lambda key: (
            key.endswith(".bias") and key in tensors.files and not tensors.raw(key).any()
        ),
    }
    left = set(keys)
    for kind, is_of_kind in harmless.items():
        if found := set(filter(is_of_kind, left)):
            log.info("The tensors of %r %s are left out: %s.", model, kind, some(found))
            left -= found
    if left:
        raise BundleError(
            f"{model!r} stores tensors that its config.json has no place for: {some(left)}. Without them it "
            "would be another model. Mend config.json, or save the model again if they are no part of it."
        )


def _spellings(name: str, prefix: str) -> Iterator[str]:
    for stored in (name, *(re.sub(pattern, other, name) for pattern, other in _STORED_AS)):
        bare = stored.removeprefix(f"{prefix}.")  # as GPT-2 is stored
        yield from (stored, bare, f"language_model.{stored}")
        yield from (f"model.{text_model}.{bare}" for text_model in ("language_model", "text_model"))


def some(keys: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(keys)[:3]))
    return shown if len(keys) <= 3 else f"{shown} and {len(keys) - 3} more"
