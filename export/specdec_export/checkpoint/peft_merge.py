"""PEFT's own merge, for the changes of an adapter that have no module here to be run around.

Those are on parameters, on an image encoder, or on modules that only another release of transformers has.
Each gets a stand-in for the module that it was trained on, and PEFT's layer around that does the arithmetic.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.utils.other import get_pattern_key

from specdec_export.checkpoint.adapter import Adapter
from specdec_export.checkpoint.adapter_config import misfit
from specdec_export.checkpoint.adapter_keys import BIAS, EMBEDDING_FACTORS, MAGNITUDE, SAVED, TOKENS, Change
from specdec_export.checkpoint.peft_loader import NAME, attach_adapter, is_attached, refusing

_CONVOLUTIONS = {
    3: (torch.nn.Conv1d, lora.layer.Conv1d),
    4: (torch.nn.Conv2d, lora.Conv2d),
    5: (torch.nn.Conv3d, lora.Conv3d),
}
"""The module and PEFT's layer for it, by the axes of the weight."""


class PeftMerge:
    """Together, `attach` and `merge` apply the whole adapter."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._changes = {name: c for name, c in adapter.changes.items() if not is_attached(adapter, c)}
        self._stack_factors = lru_cache(maxsize=2)(self._load_stack)

    def attach(self, model: Any) -> dict[Any, Callable[[], None]]:
        return attach_adapter(model, self._adapter)

    def touches(self, name: str) -> bool:
        return any(form in self._changes for form in self._adapter.layout.forms(name))

    def merge(self, name: str, base: Any) -> Any:
        with refusing(self._adapter), torch.no_grad():
            return self._adapter.layout.adapt(name, base, None, self._changes, self._apply)

    def _apply(self, name: str, tensor: Any, expert: int | None) -> Any:
        change = self._changes[name]
        if SAVED in change.keys:
            tensor = self._adapter.read(change.keys[SAVED], expert)
        if TOKENS in change.keys:
            tensor = tensor.clone()
            tensor[change.token_ids] = self._adapter.read(change.keys[TOKENS])
        if not change.has_lora:
            return tensor
        if change.is_direct and len(self._adapter.layout.shapes.get(name, ())) == 3:
            left, right, scale = self._stack_factors(name)
            if expert is None:
                return torch.baddbmm(tensor, left, right, alpha=scale)
            return torch.addmm(tensor, left[expert], right[expert], alpha=scale)
        module, layer_class = _stand_in(change, tensor.clone())
        layer = layer_class(module, NAME, **self._arguments(change))
        self._load(layer, change)
        layer.merge()
        return (module.bias if BIAS in change.keys else module.weight).data

    def _load_stack(self, name: str) -> Any:
        """The two factors [experts, ., .] and the scale, whose product PEFT adds to the stack `name`."""
        change = self._changes[name]
        module = torch.nn.Module()
        module.stack = torch.nn.Parameter(torch.zeros(()).expand(self._adapter.layout.shapes[name]))
        module.is_transposed = self._adapter.is_flipped(name)
        layer = lora.ParamWrapper(module, NAME, "stack", **self._arguments(change))
        self._load(layer, change)
        return layer.get_delta_factors(NAME)

    def _arguments(self, change: Change) -> dict[str, Any]:
        settings = self._adapter.settings
        # A saved weight has already lost whatever the initialisation takes out of it.
        keeps_weight = SAVED in change.keys or BIAS in change.keys
        config = peft.LoraConfig(
            init_lora_weights=keeps_weight or settings["init_lora_weights"],
            lora_bias=BIAS in change.keys,
            use_dora=settings.get("use_dora", False),
            use_rslora=settings.get("use_rslora", False),
        )
        arguments = {"config": config}
        for general, key in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
            patterns = settings.get(key, {})
            default = settings.get(general, getattr(config, general))
            arguments[general] = patterns.get(get_pattern_key(patterns, change.target), default)
        return arguments

    def _load(self, layer: Any, change: Change) -> None:
        tensors = {
            _key_in_layer(role): self._adapter.read(key)
            for role, key in change.keys.items()
            if role not in (SAVED, TOKENS)
        }
        report = layer.load_state_dict(tensors, strict=False)
        missing = [key for key in report.missing_keys if key.startswith("lora_") and BIAS not in change.keys]
        if odd := missing + report.unexpected_keys:
            raise misfit(self._adapter.name, f"and its settings differ on {odd[0]!r} of {change.target!r}")


def _stand_in(change: Change, tensor: Any) -> tuple[Any, Any]:
    """A module that has `tensor` as its parameter, and the class of PEFT's layer for such a module."""
    if BIAS in change.keys:
        module = torch.nn.Linear(1, len(tensor))
        module.bias = torch.nn.Parameter(tensor)
        return module, lora.Linear
    rows, columns, *window = tensor.shape
    if window:
        module_class, layer_class = _CONVOLUTIONS[tensor.ndim]
        module = module_class(columns, rows, tuple(window), bias=False, device="meta")
    elif EMBEDDING_FACTORS[0] in change.keys:
        module, layer_class = torch.nn.Embedding(rows, columns, device="meta"), lora.Embedding
    else:
        module, layer_class = torch.nn.Linear(columns, rows, bias=False, device="meta"), lora.Linear
    module.weight = torch.nn.Parameter(tensor)
    return module, layer_class


def _key_in_layer(role: str) -> str:
    """PEFT's files leave the adapter's name out of each key."""
    if role == MAGNITUDE:
        return f"{role}.{NAME}.weight"
    factor, dot, kind = role.partition(".")
    return f"{factor}.{NAME}{dot}{kind}"
