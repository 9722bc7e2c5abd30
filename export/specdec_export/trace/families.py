"""The architectures that have a fused form, and where transformers keeps their modules.

How a layer is wired (residuals, extra norms, multipliers, a cap on the logits) is not here: tracing finds it.
"""

from dataclasses import dataclass, replace

from specdec_export.trace.parts import Activation


@dataclass(frozen=True)
class Family:
    """The module names and quirks of one architecture. The defaults are Llama's."""

    layers: str = "layers"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    activation: str = "hidden_act"
    """The field of the configuration that names it."""
    rotary: str | None = "rotary_emb"
    windowed_rotary: str | None = None
    """The rotary module of the sliding-window layers, if they have their own."""
    shared_window: bool = False
    """The configuration's `sliding_window` holds for every layer."""
    qkv_by_head: bool = False
    """The packed projection goes q, k, v, q, k, v, ... head after head."""
    norm_offset: float = 0.0
    """Added to the stored weight of a norm."""


_LLAMA = Family()
_GEMMA = Family(activation="hidden_activation", norm_offset=1.0)

FAMILIES: dict[str, Family] = {
    "llama": _LLAMA,
    "mistral": Family(shared_window=True),
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "smollm3": _LLAMA,
    "granite": _LLAMA,
    "olmo2": _LLAMA,
    "gemma2": _GEMMA,
    "gemma3_text": replace(_GEMMA, windowed_rotary="rotary_emb_local"),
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
}

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
