"""The architectures that have a fused form, and where transformers keeps their modules.

How a layer is wired (residuals, extra norms, multipliers, a cap on the logits) is not here: tracing finds it.
"""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Routing:
    """How a mixture of experts weighs them. trace/parts.py's `Experts` says what each field means."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    weighs_input: bool = False
    transposed: bool = False
    """The stacked weights are [experts, inputs, outputs]."""
    interleaved: bool = False
    """Gate and up projection alternate, output by output."""


@dataclass(frozen=True)
class Family:
    """The module names and quirks of one architecture. The defaults are Llama's."""

    layers: str = "layers"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    qk_norms: tuple[str, str] = ("q_norm", "k_norm")
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    activation: str | None = "hidden_act"
    """The field of the configuration that names it. None for SiLU."""
    rotary: str | None = "rotary_emb"
    interleaved_rotary: bool = False
    """RoPE pairs each even channel with the next, and not the first half with the second."""
    shared_window: bool = False
    """The configuration's `sliding_window` holds for every layer."""
    qkv_by_head: bool = False
    """The packed projection goes q, k, v, q, k, v, ... head after head."""
    gated_attention: bool = False
    """Each head's query is followed by a gate for its output."""
    norm_offset: float = 0.0
    """Added to the stored weight of a norm."""
    routing: Routing | None = None
    """Set if a layer may have experts."""
    recurrent: str | None = None
    """The module that some layers have in place of attention."""
    providers: tuple[str, ...] = ("cpu", "cuda", "tensorrt", "webgpu")
    """Those that have the operators which it needs."""


_LLAMA = Family()
_MISTRAL = Family(shared_window=True)
_GEMMA = Family(activation="hidden_activation", norm_offset=1.0)
_CPU_AND_CUDA = ("cpu", "cuda")
_EXPERTS = Family(routing=Routing(), providers=_CPU_AND_CUDA)
_GEMMA_4 = replace(_EXPERTS, activation="hidden_activation")
_QWEN_HYBRID = replace(_EXPERTS, recurrent="linear_attn", gated_attention=True, norm_offset=1.0)

FAMILIES: dict[str, Family] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral3": _MISTRAL,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "smollm3": _LLAMA,
    "granite": _LLAMA,
    "olmo2": _LLAMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "glm": Family(up=("gate_up_proj",), interleaved_rotary=True),
    "glm4": Family(up=("gate_up_proj",), interleaved_rotary=True),
    "phi3": Family(qkv=("qkv_proj",), up=("gate_up_proj",), shared_window=True),
    "gpt2": Family(
        layers="h",
        attention="attn",
        qkv=("c_attn",),
        out="c_proj",
        up=("c_fc",),
        down="c_proj",
        activation="activation_function",
        rotary=None,
    ),
    "gpt_neox": Family(
        attention="attention",
        qkv=("query_key_value",),
        out="dense",
        up=("dense_h_to_4h",),
        down="dense_4h_to_h",
        qkv_by_head=True,
    ),
    "mixtral": replace(_EXPERTS, up=("w1", "w3"), down="w2", shared_window=True),
    "qwen3_moe": _EXPERTS,
    "granitemoe": _EXPERTS,
    "granitemoehybrid": Family(up=("input_linear",), down="output_linear"),
    "glm4_moe": replace(_EXPERTS, routing=Routing("sigmoid")),
    "gpt_oss": replace(_EXPERTS, routing=Routing(transposed=True, interleaved=True)),
    "llama4_text": replace(
        _EXPERTS,
        routing=Routing("sigmoid", weighs_input=True, transposed=True),
        qk_norms=("qk_norm", "qk_norm"),
        interleaved_rotary=True,
    ),
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_5_moe_text": _QWEN_HYBRID,
    "lfm2": Family(
        out="out_proj",
        qk_norms=("q_layernorm", "k_layernorm"),
        up=("w1", "w3"),
        down="w2",
        activation=None,
        recurrent="conv",
        providers=_CPU_AND_CUDA,
    ),
}

TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "smolvlm": "llama",
}
"""Multimodal architectures, and the text model inside each unless its `text_config` names another."""

WITHOUT_IMAGES = {"qwen3_vl_text": "qwen3"}
"""Text models that transformers runs only inside a multimodal one, and what each equals on text alone."""
