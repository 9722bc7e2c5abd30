"""Tells from config.json whether a checkpoint is a drafting head, and if it is one that we can run."""

import re
from typing import Any, cast, get_args

from specdec.bundle import HeadKind
from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec_export.checkpoint.source import Source

SECTIONS = ("eagle_config", "dflash_config")
"""Where a head's authors keep the options that a decoder's configuration has no field for."""

_READ = {
    "block_size",
    "causal",
    "conv_group_size",
    "conv_kernel_size",
    "eagle_aux_hidden_state_layer_ids",
    "fc_norm",
    "final_logit_softcapping",
    "input_embedding_scale",
    "markov_head_type",
    "markov_rank",
    "mask_token_id",
    "norm_before_fc",
    "norm_before_residual",
    "norm_output",
    "num_target_layers",
    "output_multiplier",
    "projector_type",
    "sample_from_anchor",
    "selector_rank",
    "selector_top_k",
    "target_layer_ids",
    "use_aux_hidden_state",
}
_WITHOUT_EFFECT = re.compile(r"loss|num_anchors|confidence_head|attention_mode|parallel_draft_heads")
"""Options of training, and those that repeat what other fields say."""
_FIXED = {
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
}
"""Options of which we run one value. Any option that is not listed here or above must be off."""


def is_head(source: Source) -> bool:
    return _kind(read_config(source.folder / "config.json")) is not None


def head_kind(name: str, fields: dict[str, Any]) -> HeadKind:
    """Refuses a kind or an option that we do not run, since the head would then draft badly in silence."""
    kind = _kind(fields)
    if kind not in get_args(HeadKind):
        raise BundleError(
            f"{name!r} is a head of the kind {kind!r}, which specdec does not run. "
            f"Give one of {', '.join(get_args(HeadKind))}, or make one with `specdec-export train-head`."
        )
    for section in SECTIONS:
        for option, value in _section(fields, section).items():
            is_known = option in _READ or _WITHOUT_EFFECT.search(option)
            if not is_known and (value != _FIXED[option] if option in _FIXED else value):
                raise BundleError(
                    f"The head {name!r} has {option!r:.60} = {value!r:.60} in its {section}, which specdec "
                    "does not run. Take another head, or remove that field if it concerns only training."
                )
    return cast(HeadKind, kind)


def _kind(fields: dict[str, Any]) -> str | None:
    if "speculators_model_type" in fields:
        return str(fields["speculators_model_type"])
    names = f"{fields.get('architectures')} {fields.get('model_type')}".lower()
    block_options = fields | _section(fields, "dflash_config")
    if re.search(r"gemma4_(unified_)?assistant", names):
        return "gemma4_assistant"
    if "dflash_config" in fields and block_options.get("projector_type"):  # SpecForge's variants of DFlash
        return str(block_options["projector_type"])
    if found := re.search(
        r"gemma4(dspark|eagle3)", names
    ):  # DeepSpec's heads that are made of Gemma's layers
        return f"{found[1]} with Gemma 4's layers"
    if "dspark" in names:
        return "dspark"
    if "dflash2" in names or block_options.get("selector_rank"):
        return "dflash2"
    if "dflash_config" in fields or "dflash" in names:
        return "dflash"
    if "peagle" in names or "ptd_token_id" in fields:
        return "peagle"
    if found := re.search(r"eagle\d+|medusa|mlp_speculator", names):
        return found[0]
    if "medusa_num_heads" in fields:
        return "medusa"
    if "draft_vocab_size" in fields:
        return "eagle3"
    return "eagle" if "eagle" in names else None


def _section(fields: dict[str, Any], name: str) -> dict[str, Any]:
    section = fields.get(name)
    return section if isinstance(section, dict) else {}
