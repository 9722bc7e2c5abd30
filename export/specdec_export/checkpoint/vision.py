"""The half of a multimodal checkpoint that reads images: its configuration and its weights."""

import copy
import re
from functools import cached_property
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from specdec.bundle.hf_config import read_config
from specdec.errors import BundleError
from specdec.installing import extra_hint
from specdec_export.checkpoint.configuration import with_floats
from specdec_export.checkpoint.image_processor import NoImages, ProcessorSettings
from specdec_export.checkpoint.model import Checkpoint, without_weights
from specdec_export.checkpoint.streaming import streamed_model
from specdec_export.plan.extras import has_transformers_5
from specdec_export.plan.vision import VISION_FAMILIES

_SPELLINGS = (
    (r"^model\.", ""),
    (r"^vision_tower\.vision_model\.", "vision_tower."),  # transformers 5 has dropped SigLIP's inner model
    (r"^vision_embedder\.", "embed_vision."),  # Gemma 4 without a tower
    (r"\.multimodal_embedder\.", "."),
)
"""Applied in turn, these give a parameter and the key that stores it the same name."""


class VisionCheckpoint:
    """The constructor needs no weights."""

    def __init__(self, text: Checkpoint) -> None:
        self.text = text
        fields = read_config(text.base.folder / "config.json")
        kind = fields["model_type"]
        if kind not in VISION_FAMILIES:
            raise NoImages(f"the images of {kind!r} have no encoder here")
        if not fields.get("vision_config"):
            raise NoImages("its config.json has no vision_config")
        if not has_transformers_5() and "rope_parameters" in fields["vision_config"]:
            raise NoImages("transformers 5 has saved its encoder", extra_hint("export-latest"))
        self.family = VISION_FAMILIES[kind]
        self.config = self._config(fields)
        self.processor = ProcessorSettings(self.family, self.config, (text.source.folder, text.base.folder))
        own = tuple(f"model.{module}." for module in self.family.modules)
        tensors = self.empty_model().state_dict().items()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors if name.startswith(own)}

    def _config(self, fields: dict[str, Any]) -> Any:
        fields.pop("quantization_config", None)
        text = fields.get("text_config") or {}
        text.pop("quantization_config", None)
        if not has_transformers_5() and "rope_parameters" in text:  # as the text model has translated them
            rope = text.pop("rope_parameters")
            scaling = rope if self.family.rotary_sections else getattr(self.text.config, "rope_scaling", None)
            text |= {"rope_theta": self.text.config.rope_theta, "rope_scaling": scaling}
        try:
            return CONFIG_MAPPING[fields["model_type"]].from_dict(with_floats(fields))
        except Exception as error:  # each configuration class has its own ways to fail
            raise BundleError(
                f"config.json of {self.text.base.name!r} is not valid: {str(error)[:200]!r}. "
                "Mend it, or export with --text-only."
            ) from error

    @property
    def parameter_count(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes.values())

    @cached_property
    def keys(self) -> dict[str, str]:
        """By the name of each parameter, the key that stores it. This fetches the weights."""
        stored = {_spelled_alike(key): key for key in self.text.tensors.files}
        if missing := [name for name in self.shapes if _spelled_alike(name) not in stored]:
            raise BundleError(
                f"{self.text.base.name!r} lacks the weight {missing[0]!r} of its vision encoder. "
                "Give the whole checkpoint, or export with --text-only."
            )
        self.text.check_image_adapter(self.shapes)
        found = {name: stored.pop(_spelled_alike(name)) for name in self.shapes}
        own = tuple(f"{module}." for module in self.family.modules)
        if unused := [key for name, key in stored.items() if name.startswith(own) and not _is_computed(name)]:
            raise BundleError(
                f"{self.text.base.name!r} stores {unused[0]!r}, which its vision encoder has no place for. "
                "Mend config.json, or export with --text-only."
            )
        return found

    def empty_model(self) -> Any:
        """transformers' whole model, whose parameters have shapes and no values."""
        with without_weights(self.text.base.name) as settings:
            # Eager attention over thousands of patches would take gigabytes.
            attention = {"": "eager", "text_config": "eager", "vision_config": "sdpa"}
            config = copy.deepcopy(self.config)
            if self.family.encoder == "gemma4_unified":  # it has no attention
                del attention["vision_config"]
            model = AutoModelForImageTextToText.from_config(
                config, **settings | {"attn_implementation": attention}
            )
        return model.eval()

    def read(self, name: str) -> Any:
        """A float32 tensor, with any adapter merged."""
        return self.text.adapt(name, self._read_base(name))

    def load_reference(self) -> Any:
        """The whole model. Its text model holds one module's weights at a time, and PEFT runs any adapter."""
        model, text = self.empty_model(), streamed_model(self.text)
        weights = {name: self.text.adapt_reference(name, self._read_base(name)) for name in self.shapes}
        model.load_state_dict(weights, strict=False, assign=True)
        inner = getattr(model.model, self.family.text_model)
        for name, module in text.get_submodule(self.text.base_model_prefix).named_children():
            if "rotary" not in name:  # Qwen3-VL's own takes three positions
                setattr(inner, name, module)
        model.lm_head = text.get_output_embeddings()
        if self.family.encoder == "idefics3" and not has_transformers_5():
            model.model.vision_model.embeddings.position_embedding.register_forward_pre_hook(_count_patches)
        return model

    def _read_base(self, name: str) -> Any:
        tensor = self.text.tensors.read(self.keys[name])
        if tuple(tensor.shape) != self.shapes[name]:
            raise BundleError(
                f"{name!r} of {self.text.base.name!r} has the shape {tuple(tensor.shape)}, but config.json "
                f"implies {self.shapes[name]}. Save the model again, or export with --text-only."
            )
        return tensor


def _spelled_alike(name: str) -> str:
    for pattern, other in _SPELLINGS:
        name = re.sub(pattern, other, name)
    return name


def _is_computed(name: str) -> bool:
    return name.endswith(("position_ids", "inv_freq"))


def _count_patches(_: Any, inputs: tuple[Any, ...]) -> tuple[Any]:
    """transformers 4.57 gives each patch of SmolVLM the position of the one before, by an error of rounding.

    Release 4.46, which the models were made with, and release 5 both count from 0.
    """
    return (torch.arange(inputs[0].shape[-1]).expand_as(inputs[0]),)
