"""Merges a PEFT adapter into each weight when the weight is read."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch

from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec_export.checkpoint.adapter_config import ADAPTER_CONFIG, MERGE_IT, lora_settings, splits_the_base
from specdec_export.checkpoint.keys import is_for_images_or_sound
from specdec_export.checkpoint.source import Source
from specdec_export.checkpoint.tensors import Tensors

_FACTORS = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
_MAGNITUDE = "lora_magnitude_vector"
_BIAS = "lora_B.bias"
_TEXT_MODEL = r"language_model\\?\."
"""Where a multimodal model keeps its text model, in a name or in a regular expression."""


class Adapter:
    """A LoRA adapter, or one of its variants that `adapter_config` lets through."""

    def __init__(self, source: Source, allow_pickle: bool) -> None:
        self.name = source.name
        self._source = source
        self._allow_pickle = allow_pickle
        self._fields = read_config(source.folder / ADAPTER_CONFIG)
        self._written = lora_settings(source.name, self._fields)
        self._first_factors: dict[str, tuple[Any, Any]] = {}

    def find_base(self) -> Source:
        name = self._fields.get("base_model_name_or_path")
        cure = f"Set base_model_name_or_path in its {ADAPTER_CONFIG}."
        if not isinstance(name, str) or not name:
            raise BundleError(f"The adapter {self.name!r} does not name its base model. {cure}")
        try:
            base = Source.find(name, self._fields.get("revision"), progress=self._source.progress)
        except BundleError as error:
            raise BundleError(f"The base model of the adapter {self.name!r}: {error} {cure}") from error
        if (base.folder / ADAPTER_CONFIG).is_file():
            raise BundleError(f"The base model of the adapter {self.name!r} is an adapter too. {MERGE_IT}")
        return base

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The arguments of PEFT's `LoraConfig`, with modules named as the text model names them."""
        if not any(re.search(_TEXT_MODEL, key) for key in self._tensors.files):
            return self._written
        # Its rules for choosing modules were written for the multimodal model. Its tensors show the choice.
        rules = ("exclude_modules", "layers_pattern", "layers_to_transform")
        settings = {key: value for key, value in self._written.items() if key not in rules}
        settings["target_modules"] = sorted({k.partition(".lora_")[0] for k in self._keys if ".lora_" in k})
        settings["modules_to_save"] = [
            re.sub(_TEXT_MODEL, "", m) for m in settings.get("modules_to_save", ())
        ]
        for key in ("alpha_pattern", "rank_pattern"):
            settings[key] = {re.sub(_TEXT_MODEL, "", m): value for m, value in settings.get(key, {}).items()}
        return settings

    def state_dict(self) -> dict[str, Any]:
        """Its tensors for the text model, under the keys that PEFT loads them by."""
        return {_in_text_model(key): self._tensors.read(key) for key in self._keys.values()}

    def check_fit(self, parameters: set[str], tied_head: str | None) -> None:
        """Refuse an adapter that merging would change. `tied_head` is the LM head, if it is the embedding."""
        known = set(parameters)
        for name in parameters:
            module, _, kind = name.rpartition(".")
            own = {"weight": (*_FACTORS, _MAGNITUDE), "bias": (_BIAS,)}.get(kind, ())
            known.update(f"{module}.{tensor}" for tensor in own)
        if stray := sorted(self._keys.keys() - known):
            raise BundleError(f"{stray[0]!r} of the adapter {self.name!r} fits no weight. {MERGE_IT}")
        if splits_the_base(self.settings) and f"{tied_head}.{_FACTORS[0]}" in self._keys:
            raise BundleError(
                f"The adapter {self.name!r} has init_lora_weights={self.settings['init_lora_weights']!r} "
                "on an LM head that is tied to the embedding, which changed both. Train it with them untied."
            )

    def touches(self, module: str) -> bool:
        """Whether the adapter changes any parameter of this module."""
        return any(key.startswith(f"{module}.") for key in self._keys)

    def merge(self, name: str, base: Any, transposed: Collection[str], expert: int | None) -> Any:
        """The parameter `name`, or an expert of it, once adapted. `transposed` modules store [in, out]."""
        module, _, kind = name.rpartition(".")
        is_replaced = name in self._keys  # by modules_to_save, a trained bias or a saved embedding
        tensor = self._tensors.read(self._keys[name], expert) if is_replaced else base
        if kind == "bias" and (bias := self._read(f"{module}.{_BIAS}")) is not None:
            return tensor + self._scale(module) * bias
        factors = [self._read(f"{module}.{factor}") for factor in _FACTORS] if kind == "weight" else []
        if not (found := [factor for factor in factors if factor is not None]):
            return tensor
        weight, rank = tensor.T if module in transposed else tensor, self._rank(module)
        if [factor.shape for factor in found] != [(rank, weight.shape[-1]), (len(weight), rank)]:
            raise BundleError(
                f"The adapter {self.name!r} does not fit {name!r}. Check its base model, and its rank r."
            )
        a, b = found
        if splits_the_base(self.settings) and not is_replaced:
            weight = self._residual(module, weight)
        weight = weight + self._scale(module) * (b @ a)
        if (magnitude := self._read(f"{module}.{_MAGNITUDE}")) is not None:  # DoRA
            weight = weight * (magnitude / weight.norm(dim=1))[:, None]
        return weight.T.contiguous() if module in transposed else weight

    def _residual(self, module: str, weight: Any) -> Any:
        """The weight less the factors that the training began with. Those are kept, since an SVD is slow."""
        if module not in self._first_factors:
            rank = self._rank(module)
            if self.settings["init_lora_weights"] == "pissa":  # the largest singular values, at any scale
                left, values, right = torch.linalg.svd(weight, full_matrices=False)
                left = left[:, :rank] * values[:rank]
            else:  # OLoRA
                left, right = torch.linalg.qr(weight)
                left = left[:, :rank] * self._scale(module)
            self._first_factors[module] = left, right[:rank].clone()
        left, right = self._first_factors[module]
        return weight - left @ right

    def _rank(self, module: str) -> int:
        return int(self._setting_of(module, "rank_pattern", "r"))

    def _scale(self, module: str) -> float:
        alpha, rank = self._setting_of(module, "alpha_pattern", "lora_alpha"), self._rank(module)
        return float(alpha / (rank**0.5 if self.settings.get("use_rslora") else rank))

    def _setting_of(self, module: str, patterns: str, general: str) -> Any:
        """The value of the first pattern that matches the module, or else the one for all modules."""
        for pattern, value in self.settings.get(patterns, {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self.settings.get(general, 8)  # PEFT's default for both the rank and alpha

    def _read(self, name: str) -> Any:
        return self._tensors.read(self._keys[name]) if name in self._keys else None

    @cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self._source, "adapter_model.safetensors", "adapter_model.bin", self._allow_pickle)

    @cached_property
    def _keys(self) -> dict[str, str]:
        """The keys of its tensors for the text model, by the names that the base model would give them."""
        keys = (key for key in self._tensors.files if not is_for_images_or_sound(key))
        return {_in_text_model(key).replace("base_layer.", ""): key for key in keys}


def _in_text_model(key: str) -> str:
    return re.sub(rf"^base_model\.model\.|{_TEXT_MODEL}", "", key)
