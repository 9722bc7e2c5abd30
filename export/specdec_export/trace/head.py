"""Finds the parts of a drafting head. Its wiring is short and has few forms, so it is not traced."""

import dataclasses
import inspect

import numpy as np
import torch

from specdec_export.checkpoint.head import HeadCheckpoint
from specdec_export.checkpoint.streaming import streamed_model
from specdec_export.trace.arithmetic import visible
from specdec_export.trace.assistant import find_assistant
from specdec_export.trace.attention import find_attention
from specdec_export.trace.latent import find_latent_attention, is_latent_attention
from specdec_export.trace.modules import find_feed_forward
from specdec_export.trace.parts import (
    AnyHead,
    Array,
    Attention,
    BlockConvolution,
    Embedding,
    Head,
    HeadLayer,
    Linear,
    Norm,
    Part,
)
from specdec_export.trace.probe import Unrecognised
from specdec_export.trace.reader import ModuleReader
from specdec_export.trace.rehearsal import Call, RotaryCall, texts
from specdec_export.trace.transitions import find_projection


def why_head_not_fused(checkpoint: HeadCheckpoint) -> str | None:
    """Why a head's layers have no fused form, or None if they have one. No weight is read."""
    modules = ModuleReader(checkpoint)
    try:
        if checkpoint.options.wiring == "gemma4_assistant":  # its attention is the target's
            find_feed_forward(modules, "head.layers.0.mlp", 0)
        else:
            _sublayers(modules)
    except Unrecognised as error:
        return str(error)
    return None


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
    for index, (attention, mlp) in enumerate(_sublayers(modules)):
        path = f"head.layers.{index}"
        attention = dataclasses.replace(
            attention,
            qkv=dataclasses.replace(attention.qkv, role="other"),  # it has no say in the target's cache
            causal=options.is_causal(getattr(modules[f"{path}.self_attn"], "sliding_window", None)),
        )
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


def _sublayers(modules: ModuleReader) -> list[tuple[Attention, Part]]:
    """Each layer's attention and MLP."""
    attention: list[Attention] = []
    mlps: list[Part] = []
    for index, layer in enumerate(modules.children("head.layers")):
        path = f"{layer}.self_attn"
        if is_latent_attention(modules, path):
            attention.append(find_latent_attention(modules, path, index, index, _calls(modules, path)))
        else:
            attention.append(find_attention(modules, path, index, attention, _calls(modules, path)))
        mlps += find_feed_forward(modules, f"{layer}.mlp", index).values()
    return list(zip(attention, mlps, strict=True))


def _calls(modules: ModuleReader, path: str) -> list[Call]:
    """How a head calls its attention. It makes its own masks, so there is no rehearsal."""
    config, rotary = modules.config, modules["head.rotary_emb"]
    # Mistral's attention keeps no window of its own: the configuration's holds for every layer.
    knows_window = "sliding_window" in inspect.signature(type(config)).parameters
    window = getattr(modules[path], "sliding_window", config.sliding_window if knows_window else None)
    calls = []
    for text in texts(modules.checkpoint.context_length):
        seen = visible(text.positions, torch.arange(int(text.positions[-1]) + 1), window, None)
        mask = torch.where(seen, 0.0, torch.finfo(torch.float32).min)[None, None]
        positions = {"position_ids": text.positions[None]}
        made = RotaryCall("head.rotary_emb", rotary, positions, rotary(torch.zeros(1), **positions))
        calls.append(Call(text, {"attention_mask": mask, "position_embeddings": made.result}, rotary=made))
    return calls
