"""Merges a PEFT adapter into each weight when the weight is read."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import Any

import torch

from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec_export.checkpoint.adapter_config import (
    ADAPTER_CONFIG,
    MERGE_IT,
    lora_settings,
    misfit,
    splits_the_base,
)
from specdec_export.checkpoint.adapter_keys import (
    BIAS,
    EMBEDDING_FACTORS,
    FACTORS,
    MAGNITUDE,
    SAVED,
    TOKENS,
    Change,
    find_changes,
)
from specdec_export.checkpoint.adapter_layout import Layout, common_name
from specdec_export.checkpoint.keys import is_for_images_or_sound
from specdec_export.checkpoint.source import Source
from specdec_export.checkpoint.tensors import Tensors


class Adapter:
    """A LoRA adapter, or one of its variants that `adapter_config` lets through.

    `empty_model` builds its base model. It is called when the adapter's tensors are first needed.
    """

    def __init__(self, source: Source, allow_pickle: bool, empty_model: Callable[[], Any]) -> None:
        self.name = source.name
        self._source = source
        self._allow_pickle = allow_pickle
        self._empty_model = empty_model
        self._fields = read_config(source.folder / ADAPTER_CONFIG)
        self.settings = lora_settings(source.name, self._fields)
        """The arguments of PEFT's `LoraConfig`."""
        self._first_factors: dict[str, tuple[Any, Any]] = {}
        # One pair of factors serves all experts of a stack, which are read one by one.
        self._read_factor = lru_cache(maxsize=4)(self.read)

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
    def layout(self) -> Layout:
        return Layout(self._empty_model())

    @cached_property
    def changes(self) -> dict[str, Change]:
        """By the common name of the parameter. Those for images or sound are among them."""
        return find_changes(self.name, self._tensors.files, self.settings, self.layout)

    def read(self, key: str, expert: int | None = None) -> Any:
        return self._tensors.read(key, expert)

    def check_fit(self) -> None:
        """Refuse an adapter of which merging into the text model would lose or change something."""
        self._refuse_stray(
            name for name in self.changes.keys() - self.layout.shapes if not is_for_images_or_sound(name)
        )
        head = self.changes.get(self.layout.tied_head or "")
        if splits_the_base(self.settings) and head and FACTORS[0] in head.keys:
            raise BundleError(
                f"The adapter {self.name!r} has init_lora_weights={self.settings['init_lora_weights']!r} "
                "on an LM head that is tied to the embedding, which changed both. Train it with them untied."
            )

    def check_image_fit(self, parameters: Iterable[str]) -> None:
        """Refuse an adapter that has tensors for images which belong to none of these parameters."""
        left = self.changes.keys() - self.layout.shapes - set(map(common_name, parameters))
        self._refuse_stray(name for name in left if "audio" not in name)

    def _refuse_stray(self, names: Iterable[str]) -> None:
        if stray := [key for name in names for key in self.changes[name].keys.values()]:
            raise BundleError(f"{min(stray)!r} of the adapter {self.name!r} fits no weight. {MERGE_IT}")

    def touches(self, name: str) -> bool:
        """Whether the adapter changes the parameter `name`."""
        return any(form in self.changes for form in self.layout.forms(name))

    def merge(self, name: str, base: Any, expert: int | None = None) -> Any:
        """The parameter `name`, or an expert of it, once adapted."""
        return self.layout.adapt(name, base, expert, self.changes, self._apply)

    def _apply(self, name: str, base: Any, expert: int | None) -> Any:
        change = self.changes[name]
        tensor = self.read(change.keys[SAVED], expert) if SAVED in change.keys else base
        if tensor.shape != base.shape:
            raise BundleError(
                f"The adapter {self.name!r} stores {change.parameter!r} in the shape {tuple(tensor.shape)}, "
                f"but its base model has {tuple(base.shape)}. {MERGE_IT}"
            )
        if TOKENS in change.keys:
            tensor = self._with_tokens(change, tensor)
        if BIAS in change.keys:
            return tensor + self._scale(change.target) * self.read(change.keys[BIAS])
        if not change.has_lora:
            return tensor
        if change.is_direct and (expert is not None or tensor.ndim == 3):
            return tensor + self._scale(change.target) * self._update_of_experts(name, expert)
        if EMBEDDING_FACTORS[0] in change.keys or (name in self.layout.transposed and not change.is_direct):
            return self._with_factors(change, tensor.T).T.contiguous()
        return self._with_factors(change, tensor)

    def _with_tokens(self, change: Change, table: Any) -> Any:
        rows = self.read(change.keys[TOKENS])
        ids = torch.tensor(change.token_ids, dtype=torch.long)
        if rows.shape != (len(ids), table.shape[1]) or (ids >= len(table)).any():
            raise BundleError(
                f"The trained tokens of the adapter {self.name!r} do not fit {change.parameter!r}, which has "
                f"{len(table)} rows. Check its base model, and its trainable_token_indices."
            )
        return table.index_copy(0, ids, rows)

    def _with_factors(self, change: Change, weight: Any) -> Any:
        """`weight` has a row for each output. A convolution counts as a matrix over its whole window."""
        a, b = self._factors(change)
        rank = self._rank(change.target)
        if weight.ndim > 2 and a.shape[1:2] != weight.shape[1:2] and b.shape[1:2] != (rank,):
            raise BundleError(
                f"The adapter {self.name!r} has factors on the grouped convolution {change.module!r}, which "
                "its weight cannot hold. Train that module through modules_to_save, or leave it out."
            )
        if a.shape != (rank, *weight.shape[1:]) or b.flatten(1).shape != (len(weight), rank):
            raise self._wrong_shape(change)
        matrix = weight.flatten(1)
        if splits_the_base(self.settings) and SAVED not in change.keys:
            matrix = self._residual(change.target, matrix)
        matrix = matrix + self._scale(change.target) * (b.flatten(1) @ a.flatten(1))
        if MAGNITUDE in change.keys:  # DoRA
            matrix = matrix * (self.read(change.keys[MAGNITUDE]).flatten() / matrix.norm(dim=1))[:, None]
        return matrix.reshape(weight.shape)

    def _update_of_experts(self, name: str, expert: int | None) -> Any:
        """B times A for a stack, or for one expert of it. A has its rows by expert, B its columns by rank."""
        change = self.changes[name]
        a, b = self._factors(change)
        rank = self._rank(change.target)
        experts, *sides = self.layout.shapes[name]
        if len(sides) == 1:  # stacked biases, which PEFT takes as one matrix
            if (a.shape, b.shape) != ((rank, sides[0]), (experts, rank)):
                raise self._wrong_shape(change)
            return b[expert] @ a
        is_flipped = self.is_flipped(name)
        outputs, inputs = sides[::-1] if is_flipped else sides
        if (a.shape, b.shape) != ((experts * rank, inputs), (outputs, rank * experts)):
            raise self._wrong_shape(change)
        a = a.reshape(experts, rank, inputs)
        b = b.reshape(outputs, rank, experts).permute(2, 0, 1)
        update = b @ a if expert is None else b[expert] @ a[expert]
        return update.mT if is_flipped else update

    def is_flipped(self, stack: str) -> bool:
        """Whether B times A is the transpose of an expert's change, as the stack holds the expert.

        That depends on the releases of PEFT and transformers that trained it. The shapes show it, unless
        the expert's matrix is square.
        """
        _, rows, columns = self.layout.shapes[stack]
        if rows == columns:
            return self._are_squares_flipped
        return bool(self._factors(self.changes[stack])[0].shape[-1] == rows)

    @cached_property
    def _are_squares_flipped(self) -> bool:
        for name, change in self.changes.items():
            shape = self.layout.shapes.get(name, ())
            if change.is_direct and len(shape) == 3 and shape[1] != shape[2]:
                return self.is_flipped(name)
        # PEFT flipped every stack until 0.19, and has written its release since 0.18.
        release = [int(number) for number in re.findall(r"\d+", str(self._fields.get("peft_version")))]
        if release < [0, 19]:
            return True
        # Now it flips those that transformers marks as transposed, which only 5 does, and only for gpt-oss.
        if self.layout.model_type != "gpt_oss":
            return False
        raise BundleError(
            f"The adapter {self.name!r} changes only square matrices of experts. PEFT reads those one way "
            "round under transformers 4 and the other under 5, and the files do not say which trained it. "
            "Merge it with PEFT's merge_and_unload() under that release, and export the result."
        )

    def _factors(self, change: Change) -> tuple[Any, Any]:
        roles = EMBEDDING_FACTORS if EMBEDDING_FACTORS[0] in change.keys else FACTORS
        if missing := [role for role in roles if role not in change.keys]:
            raise misfit(self.name, f"lacks {missing[0]!r} of {change.target!r}")
        return self._read_factor(change.keys[roles[0]]), self._read_factor(change.keys[roles[1]])

    def _wrong_shape(self, change: Change) -> BundleError:
        return BundleError(
            f"The adapter {self.name!r} does not fit {change.parameter!r}. "
            "Check its base model, and its rank r."
        )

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

    @cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self._source, "adapter_model.safetensors", "adapter_model.bin", self._allow_pickle)
