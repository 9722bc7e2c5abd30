"""Traces a vision encoder's layers, and gives a decoder's trace and parts what they need to read images."""

import dataclasses
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper

from specdec.backend.graph import IMAGE_FEATURES, IS_TEXT
from specdec_export.checkpoint.vision import VisionCheckpoint
from specdec_export.trace.parts import PLACEHOLDER, Attention, Embedding, Norm, Part
from specdec_export.trace.placeholders import export_trace, replace_with_placeholder
from specdec_export.trace.vision_parts import VisionEncoderParts

HIDDEN = "hidden"
"""The input of an encoder's trace."""


def trace_layers(checkpoint: VisionCheckpoint, encoder: VisionEncoderParts, scratch: Path) -> onnx.GraphProto:
    model = checkpoint.empty_model()
    for path, part in encoder.parts.items():
        gives_weights = isinstance(part, Attention) and checkpoint.family.encoder != "qwen"
        replace_with_placeholder(
            model.get_submodule(path), path, part, (True, False) if gives_weights else ()
        )
    size = next(part.size for part in encoder.parts.values() if isinstance(part, Norm))
    stack = _Stack([model.get_submodule(path) for path in encoder.layers], checkpoint.text.config)
    return export_trace(stack, {HIDDEN: torch.zeros(1, 2, size)}, scratch)


class _Stack(torch.nn.Module):
    def __init__(self, layers: list[Any], config: Any) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)
        self.config = config

    def forward(self, hidden: Any) -> dict[str, Any]:
        for layer in self.layers:
            result = layer(hidden, None)  # a mask, or positions, which no placeholder reads
            hidden = result[0] if isinstance(result, tuple) else result
        return {"logits": hidden}


def whole_image_layers(checkpoint: VisionCheckpoint) -> list[int]:
    """The decoder's layers in which an image's tokens also attend to its later ones."""
    text, kind = checkpoint.text.config, checkpoint.family.encoder
    if kind != "gemma3" and getattr(text, "use_bidirectional_attention", None) != "vision":
        return []
    return [n for n, layer in enumerate(text.layer_types) if kind != "gemma4" or layer == "sliding_attention"]


def parts_for_images(checkpoint: VisionCheckpoint, parts: dict[str, Part]) -> dict[str, Part]:
    """A decoder's parts, with the attention that its family has over images."""
    whole, sections = whole_image_layers(checkpoint), _rotary_sections(checkpoint)

    def for_images(part: Attention) -> Attention:
        rotary = part.rotary
        if rotary and sections:  # time, row and column take turns, and time has the pairs that are left
            axes = (pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(rotary.size // 2))
            rotary = dataclasses.replace(rotary, axes=tuple(axes))
        return dataclasses.replace(part, rotary=rotary, whole_images=part.qkv.layer in whole)

    return {path: for_images(part) if isinstance(part, Attention) else part for path, part in parts.items()}


def _rotary_sections(checkpoint: VisionCheckpoint) -> Any:
    text, default = checkpoint.config.text_config, checkpoint.family.rotary_sections
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    return default and rope.get("mrope_section", default)


def trace_for_images(
    traced: onnx.GraphProto, parts: dict[str, Part], base: str, num_taps: int
) -> onnx.GraphProto:
    """A decoder's trace in which an image's vectors replace embeddings. `base` holds the decoder's layers.

    Each of the encoder's taps gives a further vector, which is added to the output of an early layer.
    """
    edited = onnx.GraphProto()
    edited.CopyFrom(traced)
    placeholders = [node for node in traced.node if node.op_type == PLACEHOLDER]
    paths = [node.attribute[0].s.decode() for node in placeholders]
    embedding = parts[f"{base}.embed_tokens"]
    assert isinstance(embedding, Embedding)
    values = [placeholders[paths.index(embedding.name)].output[0]]
    for layer in range(num_taps):  # a layer's output is what the next part reads
        last = max(index for index, path in enumerate(paths) if path.startswith(f"{base}.layers.{layer}."))
        values.append(placeholders[last + 1].input[0])
    for number, value in enumerate(values):
        _combine(edited, value, "Add", f"{IMAGE_FEATURES}.{number}", embedding.shape[1])
    _combine(edited, _own(values[0]), "Mul", IS_TEXT, 1)
    return edited


def _own(value: str) -> str:
    return f"{value}/own"


def _combine(graph: onnx.GraphProto, value: str, operator: str, new_input: str, width: int) -> None:
    """Have all that read `value` get the result of the operator on it and a new input."""
    index, producer = next((index, node) for index, node in enumerate(graph.node) if value in node.output)
    producer.output[0] = _own(value)
    graph.node.insert(index + 1, helper.make_node(operator, [_own(value), new_input], [value]))
    graph.input.append(helper.make_tensor_value_info(new_input, onnx.TensorProto.FLOAT, [1, "tokens", width]))
