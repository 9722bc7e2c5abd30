"""The multimodal architectures whose images are exported, and where transformers keeps their modules."""

from dataclasses import dataclass, replace
from typing import Literal

from specdec.bundle.vision import ProcessorKind


@dataclass(frozen=True)
class VisionFamily:
    processor: ProcessorKind
    processor_class: str
    """transformers' class that prepares its images with Pillow. Release 5 adds "Pil" to the name."""
    encoder: Literal["idefics3", "gemma3", "gemma4", "gemma4_unified", "pixtral", "qwen"]
    """Its description in trace/vision_families.py."""
    modules: tuple[str, ...]
    """Those that turn pixels into vectors, within the whole model's `model`."""
    text_model: str = "language_model"
    rotary_sections: tuple[int, int, int] | None = None
    """For M-RoPE: how many pairs of channels follow time, row and column, unless the configuration says."""


_SMOLVLM = VisionFamily(
    "idefics3", "Idefics3ImageProcessor", "idefics3", ("vision_model", "connector"), "text_model"
)
_TOWER = ("vision_tower", "multi_modal_projector")
_GEMMA_4 = VisionFamily("gemma4", "Gemma4ImageProcessor", "gemma4", ("vision_tower", "embed_vision"))
_QWEN = VisionFamily("qwen", "Qwen2VLImageProcessor", "qwen", ("visual",), rotary_sections=(24, 20, 20))
_QWEN_3_5 = replace(_QWEN, rotary_sections=(11, 11, 10))

VISION_FAMILIES: dict[str, VisionFamily] = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "gemma3": VisionFamily("gemma3", "Gemma3ImageProcessor", "gemma3", _TOWER),
    "gemma4": _GEMMA_4,
    "gemma4_unified": replace(_GEMMA_4, encoder="gemma4_unified", modules=("embed_vision",)),
    "mistral3": VisionFamily("pixtral", "PixtralImageProcessor", "pixtral", _TOWER),
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN_3_5,
    "qwen3_5_moe": _QWEN_3_5,
}
