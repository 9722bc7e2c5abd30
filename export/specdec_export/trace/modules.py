"""Finds the parts of a decoder among transformers' own modules, without loading a weight."""

from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from specdec.bundle import MAX_STEP
from specdec_export.checkpoint.model import Checkpoint
from specdec_export.trace.families import ACTIVATIONS, FAMILIES
from specdec_export.trace.parts import (
    Array,
    Attention,
    Embedding,
    FeedForward,
    Linear,
    Norm,
    Part,
    Reader,
    Role,
    Rotary,
)


def why_not_fused(config: Any) -> str | None:
    """Why a model has no fused form, or None if it has one."""
    family = FAMILIES.get(config.model_type)
    if family is None:
        return f"the architecture {config.model_type!r} has no fused form"
    if (activation := getattr(config, family.activation)) not in ACTIVATIONS:
        return f"the activation {activation!r} has no fused form"
    if _head_size(config) % 8:
        return f"fused attention needs a head size that is a multiple of 8, not {_head_size(config)}"
    return None


def find_parts(checkpoint: Checkpoint) -> dict[str, Part]:
    """The parts, by the path of the module that each one stands for."""
    return _PartFinder(checkpoint).parts()


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


class _PartFinder:
    """Describes the modules of a model that has no weights loaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.family = FAMILIES[self.config.model_type]
        self.model = checkpoint.empty_model()
        self.prefix = checkpoint.base_model_prefix

    def parts(self) -> dict[str, Part]:
        paths = {module: path for path, module in self.model.named_modules()}
        head = self._linear([paths[self.model.get_output_embeddings()]], "head", None)
        parts: dict[str, Part] = {head.name: head}
        for i in range(self.config.num_hidden_layers):
            layer = f"{self.prefix}.{self.family.layers}.{i}"
            attention = f"{layer}.{self.family.attention}"
            parts[attention] = self._attention(attention, i)
            parts[f"{layer}.mlp"] = self._feed_forward(f"{layer}.mlp", i)
        for module, path in paths.items():
            if isinstance(module, torch.nn.Embedding):
                tied = self.checkpoint.tied and module is self.model.get_input_embeddings()
                shape = (module.num_embeddings, module.embedding_dim)
                scale = float(getattr(module, "embed_scale", 1.0))
                parts[path] = Embedding(path, shape, self._reader(path), head if tied else None, scale)
            elif type(module).__name__.endswith("Norm") and path.rpartition(".")[0] not in parts:
                parts[path] = self._norm(path)
        return parts

    def _attention(self, path: str, layer: int) -> Attention:
        module, config, family = self.model.get_submodule(path), self.config, self.family
        window = getattr(config if family.shared_window else module, "sliding_window", None)
        rotary = family.windowed_rotary if window and family.windowed_rotary else family.rotary
        return Attention(
            layer=layer,
            qkv=self._linear([f"{path}.{name}" for name in family.qkv], "qkv", layer),
            out=self._linear([f"{path}.{family.out}"], "o", layer),
            heads=config.num_attention_heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
            head_size=_head_size(config),
            scale=self._scale(module, layer),
            window=window if window and window < self.checkpoint.context_length else None,
            softcap=getattr(module, "attn_logit_softcapping", None),
            rotary=self._rotary(rotary) if rotary and getattr(module, "use_rope", True) else None,
            query_norm=self._norm(f"{path}.q_norm") if hasattr(module, "q_norm") else None,
            key_norm=self._norm(f"{path}.k_norm") if hasattr(module, "k_norm") else None,
        )

    def _scale(self, module: Any, layer: int) -> float:
        if hasattr(module, "scaling"):
            return float(module.scaling)
        scale = module.head_dim**-0.5 if module.scale_attn_weights else 1.0  # GPT-2
        return float(scale / (layer + 1) if module.scale_attn_by_inverse_layer_idx else scale)

    def _rotary(self, name: str) -> Rotary:
        module = self.model.get_submodule(f"{self.prefix}.{name}")
        half = len(module.inv_freq)

        def tables() -> tuple[Array, Array]:
            # Only padding lies past the context, and a larger position could trigger RoPE scaling.
            context = self.checkpoint.context_length
            positions = torch.arange(context + MAX_STEP).clamp(max=context - 1)
            cos, sin = module(torch.zeros(1), positions[None])  # [1, positions, size], with equal halves
            return cos[0, :, :half].numpy(), sin[0, :, :half].numpy()

        return Rotary(name, 2 * half, tables)

    def _feed_forward(self, path: str, layer: int) -> FeedForward:
        return FeedForward(
            up=self._linear([f"{path}.{name}" for name in self.family.up], "gate_up", layer),
            down=self._linear([f"{path}.{self.family.down}"], "down", layer),
            activation=ACTIVATIONS[getattr(self.config, self.family.activation)],
        )

    def _norm(self, path: str) -> Norm:
        module, stored = self.model.get_submodule(path), self._reader(path)
        return Norm(
            name=path,
            size=len(module.weight),
            epsilon=module.eps if hasattr(module, "eps") else module.variance_epsilon,
            centred=isinstance(module, torch.nn.LayerNorm),
            weight=lambda: stored() + np.float32(self.family.norm_offset),
            bias=self._reader(path, "bias") if getattr(module, "bias", None) is not None else None,
        )

    def _linear(self, paths: list[str], role: Role, layer: int | None) -> Linear:
        """One Linear for the modules at `paths`, with their outputs concatenated."""
        modules = [self.model.get_submodule(path) for path in paths]
        transposed = isinstance(modules[0], Conv1D)  # GPT-2 stores [K, N]
        shapes = [module.weight.shape[:: -1 if transposed else 1] for module in modules]

        def read(kind: str) -> Array:
            pieces = [self._reader(path, kind)() for path in paths]
            packed = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            packed = np.ascontiguousarray(packed.T) if transposed else packed
            if role == "qkv" and self.family.qkv_by_head:
                by_head = packed.reshape(self.config.num_attention_heads, 3, -1)
                packed = by_head.swapaxes(0, 1).reshape(packed.shape)
            return packed

        shape = (sum(rows for rows, _ in shapes), shapes[0][1])
        bias = None if modules[0].bias is None else partial(read, "bias")
        return Linear(paths[0], role, layer, shape, partial(read, "weight"), bias)

    def _reader(self, path: str, kind: str = "weight") -> Reader:
        return lambda: np.asarray(self.checkpoint.read(f"{path}.{kind}").numpy())
