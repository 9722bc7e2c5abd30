"""The keys under which weight files store a model's parameters, and what the keys that are left over are."""

import logging
import re
from collections.abc import Collection, Container, Iterator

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
    "down_proj": (("down_proj",), ("w2",)),
}
"""A parameter that stacks all experts, and the modules that a checkpoint may have for each one instead."""

_COMPUTED = re.compile(r"\.(inv_freq|masked_bias|causal_mask)$|\.(attn|attention)\.bias$")
_OTHER_MODALITY = re.compile(r"(^|\.|_)(vision|visual|audio|multi_modal)[._]")


def find_key(name: str, keys: Container[str], prefix: str) -> str | None:
    """`prefix` is the module that holds all but the LM head, such as `model`."""
    return next((key for key in _spellings(name, prefix) if key in keys), None)


def find_expert_keys(name: str, expert: int, keys: Container[str], prefix: str) -> list[str]:
    """The [outputs, inputs] matrices that make up one expert of a stacked parameter. Empty if none do."""
    module, _, kind = name.rpartition(".")
    for pieces in _EXPERT_BY_EXPERT.get(kind, ()):
        found = [find_key(f"{module}.{expert}.{piece}.weight", keys, prefix) for piece in pieces]
        if all(found):
            return [key for key in found if key]
    return []


def report_unused(model: str, keys: Collection[str]) -> None:
    """Tell the user of every tensor in the checkpoint that is not in the bundle."""
    computed = {key for key in keys if _COMPUTED.search(key)}
    other_modality = {key for key in keys if _OTHER_MODALITY.search(key)}
    if computed:
        log.info("%r stores masks or frequencies, which are computed instead: %s.", model, _some(computed))
    if other_modality:
        log.info("The tensors of %r for images or sound are left out: %s.", model, _some(other_modality))
    if unexplained := set(keys) - computed - other_modality:
        log.warning(
            "%r stores tensors that its config.json has no place for, and that are left out: %s. "
            "If they belong to the model, mend config.json.",
            model,
            _some(unexplained),
        )


def _spellings(name: str, prefix: str) -> Iterator[str]:
    for stored in (name, *(re.sub(pattern, other, name) for pattern, other in _STORED_AS)):
        bare = stored.removeprefix(f"{prefix}.")  # as GPT-2 is stored
        yield from (stored, bare, f"language_model.{stored}", f"model.language_model.{bare}")


def _some(keys: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(keys)[:3]))
    return shown if len(keys) <= 3 else f"{shown} and {len(keys) - 3} more"
