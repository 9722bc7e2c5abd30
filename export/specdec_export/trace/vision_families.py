"""Each family's vision encoder, from the patches to the vectors that the decoder reads.

The runtime gives the patches of one token one after another, with each one's row and column. Attention does
not depend on their order, so every way of merging patches starts with a reshape.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from specdec_export.checkpoint.image_processor import NoImages
from specdec_export.checkpoint.vision import VisionCheckpoint
from specdec_export.trace.parts import Array
from specdec_export.trace.vision_parts import (
    Activate,
    Affine,
    AxialRotary,
    Merge,
    Positions,
    Step,
    VisionEncoderParts,
)
from specdec_export.trace.vision_reader import VisionReader, find_activation


def find_encoder(checkpoint: VisionCheckpoint) -> VisionEncoderParts:
    """It reads no weight. Raises `NoImages` for an encoder that has no fused form."""
    return _FAMILIES[checkpoint.family.encoder](VisionReader(checkpoint))


def _siglip(modules: VisionReader, tower: str, back: tuple[Step, ...]) -> VisionEncoderParts:
    table = f"{tower}.embeddings.position_embedding.weight"
    patches = modules.patch_embedding(f"{tower}.embeddings.patch_embedding")
    return VisionEncoderParts(
        (patches, Positions(table, "square", modules.tensor(table))),
        (modules.norm(f"{tower}.post_layernorm"), *back),
        *modules.layers(f"{tower}.encoder.layers", modules.vision.hidden_act),
    )


def _idefics3(modules: VisionReader) -> VisionEncoderParts:
    merge = Merge("concatenate", modules.config.scale_factor**2, modules.vision.hidden_size)
    projection = modules.linear("model.connector.modality_projection.proj")
    return _siglip(modules, "model.vision_model", (merge, projection))


def _gemma3(modules: VisionReader) -> VisionEncoderParts:
    vision, projector = modules.vision, "model.multi_modal_projector"
    count = (vision.image_size // vision.patch_size) ** 2 // modules.config.mm_tokens_per_image
    shape = modules.config.text_config.hidden_size, vision.hidden_size
    back = (
        Merge("mean", count, vision.hidden_size),
        modules.norm(f"{projector}.mm_soft_emb_norm", offset=1.0),
        modules.rearranged(f"{projector}.mm_input_projection_weight", shape, np.transpose),
    )
    inner = "model.vision_tower.vision_model"
    return _siglip(modules, inner if inner in modules else "model.vision_tower", back)


def _pixtral(modules: VisionReader) -> VisionEncoderParts:
    config, size = modules.config, modules.vision.hidden_size
    tower, projector = "model.vision_tower", "model.multi_modal_projector"
    if config.vision_feature_layer != -1:
        raise NoImages("its projector reads another layer of the vision encoder than the last")
    count = config.spatial_merge_size**2
    merging = modules.rearranged(  # its inputs go channel by channel, and ours patch by patch
        f"{projector}.patch_merger.merging_layer.weight",
        (size, count * size),
        lambda weight: weight.reshape(size, size, count).swapaxes(1, 2),
    )
    back = (
        modules.norm(f"{projector}.norm"),
        Merge("concatenate", count, size),
        merging,
        modules.linear(f"{projector}.linear_1"),
        Activate(find_activation(config.projector_hidden_act)),
        modules.linear(f"{projector}.linear_2"),
    )
    frequencies = _frequencies(modules.vision, size // modules.vision.num_attention_heads // 2)
    return VisionEncoderParts(
        (modules.patch_embedding(f"{tower}.patch_conv"), modules.norm(f"{tower}.ln_pre")),
        back,
        *modules.layers(f"{tower}.transformer.layers", modules.vision.hidden_act),
        rotary=_by_axes(frequencies[0::2], frequencies[1::2], axes=(0, 1)),
    )


def _qwen(modules: VisionReader) -> VisionEncoderParts:
    vision, tower = modules.vision, "model.visual"
    merge = Merge("concatenate", vision.spatial_merge_size**2, vision.hidden_size)

    def merger(path: str) -> tuple[Step, ...]:
        norm = modules.norm(f"{path}.norm")
        merged = (norm, merge) if norm.size == merge.size else (merge, norm)
        return (
            *merged,
            modules.linear(f"{path}.linear_fc1"),
            Activate("gelu"),
            modules.linear(f"{path}.linear_fc2"),
        )

    deep = vision.deepstack_visual_indexes if f"{tower}.deepstack_merger_list" in modules else []
    table = f"{tower}.pos_embed.weight"
    frequencies = _frequencies(vision, vision.hidden_size // vision.num_heads // 4)
    return VisionEncoderParts(
        (
            modules.patch_embedding(f"{tower}.patch_embed.proj"),
            Positions(table, "interpolated", modules.tensor(table)),
        ),
        merger(f"{tower}.merger"),
        *modules.layers(f"{tower}.blocks", vision.hidden_act),
        rotary=_by_axes(frequencies, frequencies, axes=(0, 1)),
        taps=tuple(
            (layer, merger(f"{tower}.deepstack_merger_list.{deep.index(layer)}")) for layer in sorted(deep)
        ),
    )


def _gemma4(modules: VisionReader) -> VisionEncoderParts:
    vision, tower = modules.vision, "model.vision_tower"
    size, table = vision.hidden_size, f"{tower}.patch_embedder.position_embedding_table"

    def stored(name: str, default: float) -> Array:
        return (
            modules.tensor(f"{tower}.{name}")() if vision.standardize else np.full(size, default, np.float32)
        )

    standardized = Affine(  # (x * sqrt(size) - bias) * scale
        f"{tower}.std",
        lambda: stored("std_scale", 1) * np.float32(size**0.5),
        lambda: -stored("std_bias", 0) * stored("std_scale", 1),
    )
    back = Merge("mean", vision.pooling_kernel_size**2, size), standardized
    layers, parts = modules.layers(f"{tower}.encoder.layers", vision.hidden_activation)
    frequencies = _frequencies(vision, vision.head_dim // 4)
    # Each half of a head is turned by itself: the first by the column, and the second by the row.
    order = np.arange(vision.head_dim).reshape(2, 2, -1).swapaxes(0, 1).ravel()
    return VisionEncoderParts(
        (
            modules.linear(f"{tower}.patch_embedder.input_proj"),
            Positions(table, "axes", modules.tensor(table)),
        ),
        (*back, *_gemma_embedder(modules, "model.embed_vision")),
        layers,
        parts,
        rotary=_by_axes(frequencies, frequencies, axes=(1, 0), order=order),
        clipped=modules.clipped,
    )


def _gemma4_unified(modules: VisionReader) -> VisionEncoderParts:
    """It has no tower: the decoder reads the patches after two projections."""
    path = "model.embed_vision"
    table = modules.tensor(f"{path}.pos_embedding")
    front = (
        modules.norm(f"{path}.patch_ln1"),
        modules.linear(f"{path}.patch_dense"),
        modules.norm(f"{path}.patch_ln2"),
        Positions(f"{path}.pos_embedding", "axes", lambda: table().swapaxes(0, 1)),
        modules.norm(f"{path}.pos_norm"),
    )
    return VisionEncoderParts(front, _gemma_embedder(modules, f"{path}.multimodal_embedder"))


def _gemma_embedder(modules: VisionReader, path: str) -> tuple[Step, ...]:
    projection = modules.linear(f"{path}.embedding_projection")
    return modules.norm(f"{path}.embedding_pre_projection_norm", size=projection.shape[1]), projection


def _frequencies(vision: Any, count: int) -> Array:
    base = (getattr(vision, "rope_parameters", None) or {}).get("rope_theta") or getattr(
        vision, "rope_theta", 1e4
    )
    return np.asarray(float(base) ** (-np.arange(count) / count), np.float32)


def _by_axes(first: Array, second: Array, axes: tuple[int, int], order: Any = None) -> AxialRotary:
    return AxialRotary(
        np.concatenate([first, second]), (axes[0],) * len(first) + (axes[1],) * len(second), order
    )


_FAMILIES: dict[str, Callable[[VisionReader], VisionEncoderParts]] = {
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
    "pixtral": _pixtral,
    "qwen": _qwen,
}
