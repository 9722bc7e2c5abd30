"""Finds the parts of Gemma 4's assistant."""

import dataclasses

import numpy as np
import torch

from specdec.errors import BundleError
from specdec_export.checkpoint.assistant_model import EXCLUDED, cluster_of_each_token, visible_keys
from specdec_export.checkpoint.head import HeadCheckpoint
from specdec_export.trace.feed_forward import find_mlp
from specdec_export.trace.parts import Assistant, AssistantLayer, Attention, Clusters, Embedding, Part
from specdec_export.trace.reader import ModuleReader


def find_assistant(checkpoint: HeadCheckpoint, target: dict[str, Part]) -> Assistant:
    """`target` has the target's parts."""
    modules, options = ModuleReader(checkpoint), checkpoint.options
    paths = dict(zip(options.shared_layers, checkpoint.shared_attention(), strict=True))
    sources = {kind: part for kind, path in paths.items() if isinstance(part := target[path], Attention)}
    embedding = next(part for part in target.values() if isinstance(part, Embedding))
    kinds = checkpoint.config.layer_types
    layers = []
    for index, kind in enumerate(kinds):
        path = f"head.layers.{index}"
        module, source = modules[f"{path}.self_attn"], sources[kind]
        heads, window = checkpoint.config.num_attention_heads, visible_keys(module)
        if module.head_dim != source.head_size or heads != module.num_key_value_groups * source.kv_heads:
            raise BundleError(
                f"The head {checkpoint.source.name!r} was made for another model: its {kind} layers do not "
                "fit the target's keys and values. Take this target's own assistant."
            )
        attention = dataclasses.replace(
            source,  # with the norms and the rotation of the target's keys and values
            layer=index,
            qkv=modules.linear([f"{path}.self_attn.q_proj"], "other", index),
            out=modules.linear([f"{path}.self_attn.o_proj"], "o", index),
            heads=heads,
            window=window if window and window < checkpoint.context_length else None,
            query_norm=None,
            shares=kinds.index(kind) if kinds.index(kind) < index else None,
        )
        layers.append(
            AssistantLayer(
                name=path,
                source=options.shared_layers.index(kind),
                attention_norm=modules.norm(f"{path}.input_layernorm"),
                query_norm=modules.norm(f"{path}.self_attn.q_norm"),
                attention=attention,
                attended_norm=modules.norm(f"{path}.post_attention_layernorm"),
                mlp_norm=modules.norm(f"{path}.pre_feedforward_layernorm"),
                mlp=find_mlp(modules, f"{path}.mlp", index),
                mixed_norm=modules.norm(f"{path}.post_feedforward_layernorm"),
                scale=checkpoint.read(f"{path}.layer_scalar").item(),
            )
        )
    return Assistant(
        taps=checkpoint.tapped_modules(),
        sources=tuple(sources.values()),
        embedding=embedding,
        pre_projection=modules.linear(["head.pre_projection"], "other", None),
        layers=tuple(layers),
        norm=modules.norm("head.norm"),
        post_projection=modules.linear(["head.post_projection"], "other", None),
        lm_head=modules.linear(["head.lm_head"], "head", None),
        clusters=_clusters(modules, checkpoint),
    )


def _clusters(modules: ModuleReader, checkpoint: HeadCheckpoint) -> Clusters | None:
    if not (config := checkpoint.options.clusters):
        return None
    ordering = checkpoint.read("head.masked_embedding.token_ordering")
    if not torch.equal(ordering.sort().values, torch.arange(len(ordering))):
        raise BundleError(
            f"token_ordering of the head {checkpoint.source.name!r} does not list each token once. "
            "Fetch it again."
        )
    centroids = modules.linear(["head.masked_embedding.centroids"], "router", None)
    of_tokens = cluster_of_each_token(ordering, config.total).numpy().astype(np.int32)
    return Clusters(centroids, config.chosen, of_tokens, EXCLUDED)
