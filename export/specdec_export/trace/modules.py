"""Finds the parts of a decoder among transformers' own modules, without loading a weight."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from specdec_export.checkpoint.model import Checkpoint
from specdec_export.plan.families import FAMILIES
from specdec_export.trace.attention import find_attention
from specdec_export.trace.feed_forward import ACTIVATIONS, activation_name, find_feed_forward
from specdec_export.trace.parts import Attention, Embedding, Linear, Part
from specdec_export.trace.reader import ModuleReader
from specdec_export.trace.recurrent import find_recurrent


def why_not_fused(config: Any, providers: Collection[str] = ()) -> str | None:
    """Why a model has no fused form on all these providers, or None if it has one."""
    family = FAMILIES.get(config.model_type)
    if family is None:
        return f"the architecture {config.model_type!r} has no fused form"
    if lacking := [provider for provider in providers if provider not in family.providers]:
        return (
            f"{config.model_type!r} has a fused form for {' and '.join(family.providers)}, not {lacking[0]}"
        )
    if (activation := activation_name(config)) not in ACTIVATIONS:
        return f"the activation {activation!r} has no fused form"
    fields = config.to_dict()
    if (size := fields.get("head_dim") or config.hidden_size // config.num_attention_heads) % 8:
        return f"fused attention needs a head size that is a multiple of 8, not {size}"
    if config.model_type == "granitemoehybrid" and config.num_local_experts:
        return "Granite 4's experts have no fused form"
    if fields.get("n_group", 1) > 1:
        return "a router that first picks groups of experts has no fused form"
    return None


def find_parts(checkpoint: Checkpoint) -> dict[str, Part]:
    """The parts, by the path of the module that each one stands for. The LM head comes first."""
    modules = ModuleReader(checkpoint)
    model, family = modules.model, modules.family
    paths = {module: path for path, module in model.named_modules()}
    head = modules.linear([paths[model.get_output_embeddings()]], "head", None)
    parts: dict[str, Part] = {head.name: head}
    attention: list[Attention] = []
    for layer in range(modules.config.num_hidden_layers):
        path = f"{checkpoint.base_model_prefix}.{family.layers}.{layer}"
        if recurrent := family.recurrent and modules.child(path, family.recurrent):
            parts[recurrent] = find_recurrent(modules, recurrent, layer, layer - len(attention))
        else:
            attention.append(find_attention(modules, f"{path}.{family.attention}", layer, attention))
            parts[f"{path}.{family.attention}"] = attention[-1]
        parts |= find_feed_forward(modules, path, layer)
    for path in paths.values():
        if not _lies_in(path, parts) and (part := _lone_part(modules, path, head)):
            parts[path] = part
    return parts


def _lone_part(modules: ModuleReader, path: str, head: Linear) -> Part | None:
    module = modules[path]
    if isinstance(module, torch.nn.Embedding):
        tied = modules.checkpoint.tied and module is modules.model.get_input_embeddings()
        shape, weight = (module.num_embeddings, module.embedding_dim), modules.tensor(f"{path}.weight")
        return Embedding(
            path, shape, weight, head if tied else None, float(getattr(module, "embed_scale", 1))
        )
    if isinstance(module, torch.nn.Linear):
        return modules.linear([path], "other", None)
    if path.endswith("per_layer_projection_norm"):  # Gemma 4 has an embedding for each layer, side by side
        return dataclasses.replace(modules.norm(path), groups=modules.config.num_hidden_layers)
    return modules.norm(path) if type(module).__name__.endswith("Norm") else None


def _lies_in(path: str, parts: Collection[str]) -> bool:
    names = path.split(".")
    return any(".".join(names[:length]) in parts for length in range(1, len(names) + 1))
