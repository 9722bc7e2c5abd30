"""How long a text a graph can serve, by the fields of its model's config.json."""

from collections.abc import Mapping
from typing import Any

UNSTATED_CONTEXT = 2048
"""For a model with no limit of its own, such as BLOOM, whose positions are ALiBi."""

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_ORIGINAL = "original_max_position_embeddings"
_PHI3_ORIGINAL = 4096  # transformers' default for that field


def stated_context(fields: Mapping[str, Any]) -> int | None:
    return _first_size(*map(fields.get, _CONTEXT_KEYS))


def rope_type(rope: Mapping[str, Any]) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def rotary_switch(fields: Mapping[str, Any]) -> int | None:
    """The length past which the model changes the rotary frequencies of all positions, if it ever does.

    Cached keys cannot be rotated again, so a graph with a cache serves only one side of that length.
    """
    rope = fields.get("rope_parameters") or fields.get("rope_scaling")
    rope = rope if isinstance(rope, dict) else {}
    by_layer_type = [part for part in rope.values() if isinstance(part, dict)]
    return min(filter(None, (_switch(part, fields) for part in (rope, *by_layer_type))), default=None)


def _switch(rope: Mapping[str, Any], fields: Mapping[str, Any]) -> int | None:
    if "long_factor" in rope:  # LongRoPE, whose type older checkpoints of Phi-3 call "su" or "yarn"
        default = _PHI3_ORIGINAL if fields.get("model_type") == "phi3" else stated_context(fields)
        return _first_size(fields.get(_ORIGINAL), rope.get(_ORIGINAL), default)
    if rope_type(rope) == "dynamic":
        return stated_context(fields)
    if fields.get("use_dynamic_ntk"):  # the first Qwen
        return _first_size(fields.get("seq_length"))
    return None


def _first_size(*values: Any) -> int | None:
    return next((value for value in values if type(value) is int and value > 0), None)
