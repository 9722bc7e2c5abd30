"""The sizes of the models that get random weights, as fields of transformers' configurations."""

from typing import Any

CONTEXT = 8192
LONG_CONTEXT = 131_072
"""The context of Llama 3.1 and 3.2, which an engine takes by default."""


def _sizes(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocab: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": CONTEXT,
        "pad_token_id": 0,
    }


_LONG = {"max_position_embeddings": LONG_CONTEXT}
_TINY = _sizes(2, 256, 512, 4, 2, 1024)
_UNGROUPED = _TINY | {"num_key_value_heads": 4}
_WINDOW = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = _TINY | {"intermediate_size": 128, "moe_intermediate_size": 128, "num_experts_per_tok": 2}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "shared_expert_intermediate_size": 128,
}

MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", _TINY | {"head_dim": 128, "tie_word_embeddings": True}),
    "mistral": ("mistral", _TINY | {"sliding_window": 48}),
    "qwen2": ("qwen2", _TINY),
    "qwen3": ("qwen3", _TINY | {"head_dim": 128}),
    "smollm3": ("smollm3", _TINY | {"no_rope_layer_interval": 2}),
    "granite": ("granite", _TINY | {"residual_multiplier": 0.5, "attention_multiplier": 0.1}),
    "olmo2": ("olmo2", _TINY),
    "gemma2": ("gemma2", _TINY | _WINDOW | {"head_dim": 256, "attn_logit_softcapping": 3.0}),
    "gemma3_text": ("gemma3_text", _TINY | _WINDOW | {"head_dim": 256}),
    "phi3": ("phi3", _TINY | {"hidden_size": 384, "partial_rotary_factor": 0.5}),
    "gpt2": ("gpt2", _UNGROUPED | {"vocab_size": 1003}),
    "gpt_neox": ("gpt_neox", _UNGROUPED | {"hidden_size": 320}),
    "glm4": ("glm4", _TINY),
    "mixtral": ("mixtral", _EXPERTS | {"num_local_experts": 4}),
    "glm4_moe": ("glm4_moe", _EXPERTS | {"n_routed_experts": 4}),
    "gpt_oss": ("gpt_oss", _EXPERTS | _WINDOW | {"num_local_experts": 4}),
    "llama4_text": (
        "llama4_text",
        _EXPERTS
        | {
            "num_local_experts": 4,
            "num_experts_per_tok": 1,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 48,
        },
    ),
    "qwen3_next": ("qwen3_next", _EXPERTS | _DELTA_NET | {"num_experts": 4}),
    "lfm2": ("lfm2", _TINY | {"layer_types": ["conv", "full_attention"]}),
    "8 experts a token": ("mixtral", _EXPERTS | {"num_local_experts": 16, "num_experts_per_tok": 8}),
    # The shapes of Llama 3.1 8B and Llama 3.2 1B, and stand-ins for them that any machine can run.
    "8B": ("llama", _sizes(32, 4096, 14336, 32, 8, 128256) | _LONG),
    "1B": ("llama", _sizes(16, 2048, 8192, 32, 8, 128256) | _LONG | {"tie_word_embeddings": True}),
    "small target": ("llama", _sizes(2, 128, 256, 2, 1, 1024)),
    "small draft": ("llama", _sizes(1, 64, 128, 1, 1, 1024) | {"tie_word_embeddings": True}),
}


def _eagle3(target: str, draft_vocab_size: int, taps: list[int]) -> tuple[str, dict[str, Any]]:
    """One layer of the target's size, with logits for a part of the vocabulary."""
    return target, MODELS[target][1] | {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": taps,
    }


def _dflash(target: str, layers: int, taps: list[int]) -> tuple[str, dict[str, Any]]:
    """Several layers of the target's size, which draft blocks of 16 with the target's LM head."""
    sizes = MODELS[target][1]
    return target, sizes | {
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "head_dim": sizes["hidden_size"] // sizes["num_attention_heads"],
        "block_size": 16,
        "dflash_config": {"mask_token_id": 1, "target_layer_ids": taps},
    }


HEADS: dict[str, tuple[str, dict[str, Any]]] = {
    "8B + EAGLE-3": _eagle3("8B", 32_000, [2, 16, 29]),
    "8B + DFlash": _dflash("8B", 5, [1, 8, 15, 22, 29]),
    "small target + EAGLE-3": _eagle3("small target", 256, [0, 1, 2]),
    "small target + DFlash": _dflash("small target", 2, [0, 1]),
}
"""For each target with a head: the target's name, and the head's config.json."""

LIKE = {
    "granitemoehybrid": "llama",
    "glm": "glm4",
    "ministral3": "llama4_text",
    "qwen3_moe": "mixtral",
    "granitemoe": "mixtral",
    "qwen3_5_text": "qwen3_next",
    "qwen3_5_moe_text": "qwen3_next",
}
"""The families that have no blueprint, and the one whose graph has their operators."""
LEFT_OUT = {"gemma4_text", "gemma4_unified_text", "deepseek_v3"}
"""Gemma 4's traces hold values from a checkpoint, so `specdec doctor` checks its bundles. Latent attention
has no graph for a GPU."""
