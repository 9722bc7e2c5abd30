"""Finds the parts of a drafting head. Its wiring is short and has few forms, so it is not traced."""

import dataclasses

import numpy as np

from specdec_export.checkpoint.head import HeadCheckpoint
from specdec_export.checkpoint.streaming import streamed_model
from specdec_export.trace.assistant import find_assistant
from specdec_export.trace.attention import find_attention
from specdec_export.trace.feed_forward import find_feed_forward
from specdec_export.trace.parts import (
    AnyHead,
    Array,
    BlockConvolution,
    Embedding,
    Head,
    HeadLayer,
    Linear,
    Norm,
    Part,
)
from specdec_export.trace.reader import ModuleReader
from specdec_export.trace.transitions import find_projection


def find_head(checkpoint: HeadCheckpoint, target: dict[str, Part]) -> AnyHead:
    """`target` has the target's parts."""
    options = checkpoint.options
    if options.wiring == "gemma4_assistant":
        return find_assistant(checkpoint, target)
    modules = ModuleReader(checkpoint)
    embedding = next(part for part in target.values() if isinstance(part, Embedding))
    lm_head = next(part for part in target.values() if isinstance(part, Linear) and part.role == "head")
    if not checkpoint.shares_embedding:
        shape = (embedding.shape[0], checkpoint.config.hidden_size)
        embedding = Embedding("head.embed_tokens", shape, modules.tensor("head.embed_tokens.weight"))
    if not checkpoint.shares_lm_head:
        lm_head = dataclasses.replace(modules.linear(["head.lm_head"], "head", None), integers=None)

    def norm(name: str) -> Norm | None:
        return modules.norm(f"head.{name}") if f"head.{name}" in modules else None

    def convolution(path: str) -> BlockConvolution | None:
        if not options.convolution:
            return None
        projection = modules.linear([f"{path}.kernel_projection"], "other", None)
        return BlockConvolution(path, *options.convolution, modules.tensor(f"{path}.base_kernel"), projection)

    def mask_features() -> Array:
        return np.asarray(streamed_model(checkpoint).mask_features().detach().numpy()[0])

    layers: list[HeadLayer] = []
    for index in range(checkpoint.config.num_hidden_layers):
        path = f"head.layers.{index}"
        attention = find_attention(modules, f"{path}.self_attn", index, [layer.attention for layer in layers])
        attention = dataclasses.replace(
            attention,
            qkv=dataclasses.replace(attention.qkv, role="other"),  # it has no say in the target's cache
            causal=options.is_causal(getattr(modules[f"{path}.self_attn"], "sliding_window", None)),
        )
        (mlp,) = find_feed_forward(modules, path, index).values()
        norms = (modules.norm(f"{path}.{name}_layernorm") for name in ("input", "post_attention"))
        convolutions = (convolution(f"{path}.{name}_conv") for name in ("attention", "mlp"))
        layers.append(HeadLayer(path, next(norms), attention, next(norms), mlp, *convolutions))
    return Head(
        wiring=options.wiring,
        taps=checkpoint.tapped_modules(),
        tap_norms=tuple(filter(None, (norm(f"fc_norm.{index}") for index in range(len(options.taps))))),
        input_norm=norm("input_norm"),
        fc=modules.linear(["head.fc"], "other", None) if options.projects_taps else None,
        hidden_norm=modules.norm("head.hidden_norm"),
        embedding=dataclasses.replace(embedding, scale=options.embedding_scale),
        embedding_norm=norm("embedding_norm"),
        layers=tuple(layers),
        norm=modules.norm("head.norm"),
        lm_head=lm_head,
        target_ids=checkpoint.target_ids(),
        norm_before_residual=options.norm_before_residual,
        norm_output=options.norm_output,
        logit_scale=options.logit_scale,
        logit_cap=options.logit_cap,
        mask_token=options.mask_token if options.kind in ("dflash2", "peagle") else None,
        mask_features=mask_features if options.kind == "peagle" else None,
        transition_projection=find_projection(checkpoint),
    )
