"""Finds a layer's attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from specdec.bundle import MAX_STEP
from specdec_export.trace.parts import Array, Attention, Norm, Reader, Rotary
from specdec_export.trace.reader import ModuleReader, Order


def find_attention(modules: ModuleReader, path: str, layer: int, earlier: Sequence[Attention]) -> Attention:
    """`layer` is its layer of the model, and `earlier` is the attention of those before."""
    module, config, family = modules[path], modules.config, modules.family
    context, heads = modules.checkpoint.context_length, config.num_attention_heads
    size = getattr(module, "head_dim", None) or module.head_size
    kind = (getattr(config, "layer_types", None) or {layer: None})[layer]
    window = getattr(config if family.shared_window else module, "sliding_window", None)
    chunk = config.attention_chunk_size if kind == "chunked_attention" else None
    has_rope = getattr(module, "use_rope", True)
    if config.model_type == "granitemoehybrid":
        has_rope = config.position_embedding_type == "rope"
    rotary = _rotary(modules, kind) if family.rotary and has_rope else None

    shares = _shared_layer(config, layer) if getattr(module, "is_kv_shared_layer", False) else None
    projections = [f"{path}.{name}" for name in family.qkv]
    if shares is not None:
        projections = projections[:1]
    elif projections[-1] not in modules:  # Gemma 4 can take its values from the key projection
        projections[-1] = projections[-2]
    kv_heads = heads // getattr(module, "num_key_value_groups", 1)
    order = _row_order(modules, heads, kv_heads, size, rotary)

    def norm(name: str) -> Norm | None:
        return modules.norm(f"{path}.{name}", size=size) if f"{path}.{name}" in modules else None

    return Attention(
        layer=len(earlier),
        qkv=modules.linear(projections, "qkv", layer, order),
        out=modules.linear([f"{path}.{family.out}"], "o", layer),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        scale=_scale(module, layer),
        window=window if window and window < context else None,
        softcap=getattr(module, "attn_logit_softcapping", None),
        rotary=rotary,
        query_norm=norm(family.qk_norms[0]),
        key_norm=norm(family.qk_norms[1]),
        value_norm=norm("v_norm"),
        chunk=chunk if chunk and chunk < context else None,
        sinks=modules.tensor(f"{path}.sinks") if hasattr(module, "sinks") else None,
        query_scales=_query_scales(module, config, context),
        gated=family.gated_attention,
        shares=shares,
    )


def _shared_layer(config: Any, layer: int) -> int:
    """Gemma 4's last layers read the keys and values of the last layer of their kind that has its own."""
    own = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    return max(index for index, kind in enumerate(own) if kind == config.layer_types[layer])


def _row_order(
    modules: ModuleReader, heads: int, kv_heads: int, size: int, rotary: Rotary | None
) -> Order | None:
    """What turns the stored projection into query, key, value and any gate, with RoPE's pairs in halves."""
    family = modules.family
    rows = np.arange((heads * (1 + family.gated_attention) + 2 * kv_heads) * size).reshape(-1, size)
    if family.qkv_by_head:
        return rows.reshape(heads, 3, size).swapaxes(0, 1).ravel()
    if family.gated_attention:
        return np.concatenate([rows[: 2 * heads : 2], rows[2 * heads :], rows[1 : 2 * heads : 2]]).ravel()
    if family.interleaved_rotary and rotary:  # a score is the same in any order of the channels
        rotated = rows[: heads + kv_heads, : rotary.size]
        rotated[:] = np.concatenate([rotated[:, 0::2], rotated[:, 1::2]], axis=1)
        return rows.ravel()
    return None


def _scale(module: Any, layer: int) -> float:
    if hasattr(module, "scaling"):
        return float(module.scaling)
    scale = module.head_dim**-0.5 if module.scale_attn_weights else 1.0  # GPT-2
    return float(scale / (layer + 1) if module.scale_attn_by_inverse_layer_idx else scale)


def _rotary(modules: ModuleReader, kind: str | None) -> Rotary:
    """Gemma's kinds of layer have frequencies of their own: in one module, or in transformers 4 in two."""
    base, name = modules.checkpoint.base_model_prefix, str(modules.family.rotary)
    if kind == "sliding_attention" and f"{base}.{name}_local" in modules:
        name = f"{name}_local"
    module = modules[f"{base}.{name}"]
    kinds = [kind] if hasattr(module, f"{kind}_inv_freq") else []
    half = len(getattr(module, f"{kind}_inv_freq" if kinds else "inv_freq"))

    def tables() -> tuple[Array, Array]:
        # Only padding lies past the context, and a larger position could trigger RoPE scaling.
        context = modules.checkpoint.context_length
        positions = torch.arange(context + MAX_STEP).clamp(max=context - 1)
        angles = module(torch.zeros(1), positions[None], *kinds)
        cos, sin = angles if isinstance(angles, tuple) else (angles.real, angles.imag)  # [1, positions, ...]
        return cos[0, :, :half].numpy(), sin[0, :, :half].numpy()

    return Rotary(".".join([name, *map(str, kinds)]), 2 * half, tables)


def _query_scales(module: Any, config: Any, context: int) -> Reader | None:
    """Llama 4 and Ministral 3 sharpen their attention in steps, as the text grows."""
    rope = getattr(config, "rope_parameters", None) or {}
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        first, step, strength = 1, module.floor_scale, module.attn_scale
    elif config.model_type == "ministral3":
        first, step, strength = 0, rope["original_max_position_embeddings"], rope["llama_4_scaling_beta"]
    else:
        return None
    if first + context <= step:
        return None
    steps = (first + np.arange(context + MAX_STEP)[:, None]) // step
    return lambda: (1 + strength * np.log1p(steps)).astype(np.float32)
