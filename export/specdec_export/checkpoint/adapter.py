"""Merges a PEFT adapter into each weight when the weight is read."""

import re
from functools import cached_property
from typing import Any

from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec_export.checkpoint.source import Source
from specdec_export.checkpoint.tensors import Tensors

ADAPTER_CONFIG = "adapter_config.json"
_CURE = "Merge it with PEFT's merge_and_unload(), save that, and export the folder."
_LORA_TENSORS = (
    "lora_A.weight",
    "lora_B.weight",
    "lora_embedding_A",
    "lora_embedding_B",
    "lora_magnitude_vector",
)


class Adapter:
    """A LoRA, rsLoRA or DoRA adapter."""

    def __init__(self, source: Source, allow_pickle: bool) -> None:
        self._source = source
        self._allow_pickle = allow_pickle
        self._config = config = read_config(source.folder / ADAPTER_CONFIG)
        if config.get("peft_type") != "LORA":
            raise BundleError(f"{source.name!r} is a {config.get('peft_type')!r} adapter, not LoRA. {_CURE}")
        for option in ("layer_replication", "alora_invocation_tokens"):
            if config.get(option):
                raise BundleError(
                    f"The adapter {source.name!r} uses {option}, which is not merged here. {_CURE}"
                )

    def find_base(self) -> Source:
        name = self._config.get("base_model_name_or_path")
        cure = f"Set base_model_name_or_path in its {ADAPTER_CONFIG}."
        if not isinstance(name, str) or not name:
            raise BundleError(f"The adapter {self._source.name!r} does not name its base model. {cure}")
        try:
            return Source.find(name, self._config.get("revision"), progress=self._source.progress)
        except BundleError as error:
            raise BundleError(
                f"The base model of the adapter {self._source.name!r}: {error} {cure}"
            ) from error

    def check_fit(self, parameters: set[str]) -> None:
        """Refuse an adapter with a tensor that merging would silently skip."""
        known = parameters | {
            name.removesuffix("weight") + factor for name in parameters for factor in _LORA_TENSORS
        }
        if stray := sorted(self._keys.keys() - known):
            raise BundleError(f"{stray[0]!r} of the adapter {self._source.name!r} fits no weight. {_CURE}")

    def touches(self, module: str) -> bool:
        """Whether the adapter changes any parameter of this module."""
        return any(key.startswith(f"{module}.") for key in self._keys)

    def merge(self, name: str, base: Any) -> Any:
        """The parameter `name` with the adapter applied."""
        module, _, kind = name.rpartition(".")
        weight = self._read(name) if name in self._keys else base  # modules_to_save, or a trained bias
        if kind != "weight":
            return weight
        a, b, embedding_a, embedding_b, magnitude = (
            self._read(f"{module}.{factor}") for factor in _LORA_TENSORS
        )
        transposed = a is None or bool(self._config.get("fan_in_fan_out"))
        a, b = (embedding_a, embedding_b) if a is None else (a, b)
        if a is None:
            return weight
        weight = weight.T if transposed else weight  # [out, in]
        if b is None or (len(b), a.shape[1]) != weight.shape:
            raise BundleError(
                f"The adapter {self._source.name!r} does not fit {name!r}. Check its base model."
            )
        weight = weight + self._scale(module, rank=len(a)) * (b @ a)
        if magnitude is not None:  # DoRA
            weight = weight * (magnitude / weight.norm(dim=1))[:, None]
        return weight.T.contiguous() if transposed else weight

    def _scale(self, module: str, rank: int) -> float:
        patterns = self._config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self._config.get("lora_alpha", 8))
        return float(alpha / (rank**0.5 if self._config.get("use_rslora") else rank))

    def _read(self, name: str) -> Any:
        return self._tensors.read(self._keys[name]) if name in self._keys else None

    @cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self._source, "adapter_model.safetensors", "adapter_model.bin", self._allow_pickle)

    @cached_property
    def _keys(self) -> dict[str, str]:
        """The adapter's keys, by the names that the base model would give them."""
        return {
            re.sub(r"^base_model\.model\.|base_layer\.|language_model\.", "", key): key
            for key in self._tensors.files
        }
