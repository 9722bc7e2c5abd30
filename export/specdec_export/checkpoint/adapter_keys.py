"""Sorts an adapter's tensors by the parameter that each one changes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from specdec_export.checkpoint.adapter_config import misfit
from specdec_export.checkpoint.adapter_layout import Layout, common_name
from specdec_export.checkpoint.keys import is_for_images_or_sound

SAVED = "saved"
"""The whole parameter, from `modules_to_save`, a trained bias or a saved embedding."""
TOKENS = "token_adapter.trainable_tokens_delta"
"""In spite of their name, these rows replace those of `trainable_token_indices`."""
FACTORS = ("lora_A.weight", "lora_B.weight")
EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
MAGNITUDE = "lora_magnitude_vector"
BIAS = "lora_B.bias"

_ROLES = (TOKENS, *FACTORS, *EMBEDDING_FACTORS, MAGNITUDE, BIAS)
_WRAPPER = re.compile(r"\.(base_layer|token_adapter)(?=\.|$)")


@dataclass
class Change:
    """What an adapter does to one parameter."""

    parameter: str
    """Its name in the model that the adapter was trained on."""
    keys: dict[str, str] = field(default_factory=dict)
    """The key of each tensor, by its role: `SAVED`, one of `FACTORS`, and so on."""
    is_direct: bool = False
    """The factors are on the parameter (`target_parameters`), and not around its module."""
    token_ids: list[int] = field(default_factory=list)

    @property
    def module(self) -> str:
        return self.parameter.rpartition(".")[0]

    @property
    def target(self) -> str:
        """The name that `rank_pattern` and `alpha_pattern` are matched with."""
        return self.parameter if self.is_direct else self.module

    @property
    def has_lora(self) -> bool:
        return bool(self.keys.keys() - {SAVED, TOKENS})


def find_changes(
    adapter: str, keys: Iterable[str], settings: dict[str, Any], layout: Layout
) -> dict[str, Change]:
    """The changes of the adapter with these keys, by the common name of their parameter."""
    changes: dict[str, Change] = {}

    def add(parameter: str, role: str, key: str) -> Change:
        change = changes.setdefault(common_name(parameter), Change(parameter))
        if role in change.keys:
            raise misfit(adapter, f"stores both {change.keys[role]!r} and {key!r} for one weight")
        change.keys[role] = key
        return change

    # PEFT wraps a module once for each of its targeted parameters. A depth counts the wrappers outside.
    wrappers: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for key in keys:
        path = key.removeprefix("base_model.model.")
        role = next((role for role in _ROLES if path.endswith(f".{role}")), SAVED)
        name, depth = _WRAPPER.subn("", path.removesuffix(f".{role}"))
        if role == SAVED:
            add(name, role, key)
        elif role == TOKENS:
            add(f"{name}.weight", role, key).token_ids = _token_ids(adapter, name, settings)
        else:
            wrappers[name][depth][role] = key
    for module, by_depth in wrappers.items():
        direct = _targeted_parameters(module, settings.get("target_parameters", ()), layout)
        if sorted(by_depth) != list(range(len(direct) or 1)):
            raise misfit(adapter, f"has factors on {module!r} that do not match its target_parameters")
        for depth, own in by_depth.items():
            for role, key in own.items():
                kind = "bias" if role == BIAS else "weight"
                add(direct[-1 - depth] if direct else f"{module}.{kind}", role, key).is_direct = bool(direct)
    _share_tokens(changes, layout)
    return changes


def _targeted_parameters(module: str, targets: Iterable[str], layout: Layout) -> list[str]:
    """Those of the module's parameters that `targets` names, in the order in which PEFT wraps them."""
    found = {}
    for target in targets:
        parameter = f"{module}.{target.rpartition('.')[2]}"
        # The layout does not cover an image encoder, so there a bare name could be any module's.
        exists = common_name(parameter) in layout.shapes or (is_for_images_or_sound(module) and "." in target)
        if exists and f".{parameter}".endswith(f".{target}"):
            found[common_name(parameter)] = parameter
    if len(found) < 2 or is_for_images_or_sound(module):
        return list(found.values())[:1]
    return [found[name] for name in layout.shapes if name in found]


def _token_ids(adapter: str, module: str, settings: dict[str, Any]) -> list[int]:
    ids = settings.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((own for ending, own in ids.items() if module.endswith(ending)), None)
    if not isinstance(ids, list) or not all(type(token) is int and token >= 0 for token in ids):
        raise misfit(adapter, f"stores trained tokens for {module!r}, but no trainable_token_indices")
    return ids


def _share_tokens(changes: dict[str, Change], layout: Layout) -> None:
    """A tied LM head takes the embedding's trained tokens, unless it has its own."""
    embedding = changes.get(layout.embedding)
    if layout.tied_head is None or embedding is None or TOKENS not in embedding.keys:
        return
    own_name = next(name for name in layout.names if common_name(name) == layout.tied_head)
    head = changes.setdefault(layout.tied_head, Change(own_name))
    if TOKENS not in head.keys:
        head.keys[TOKENS] = embedding.keys[TOKENS]
        head.token_ids = embedding.token_ids
