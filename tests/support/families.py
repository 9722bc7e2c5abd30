"""A small configuration of each family with its quirks. A new family needs one more case here."""

import copy
from typing import Any

import pytest

import tiny
from specdec_export.plan.extras import has_transformers_5

WINDOW = {"sliding_window": 12}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
SWIGLU_LIMIT = {"swiglu_limit": 1.5 if has_transformers_5() else 7.0}
LONGROPE = {
    "original_max_position_embeddings": 32,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0 + i / 10 for i in range(8)],
        "long_factor": [1.0 + i for i in range(8)],
    },
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MINISTRAL = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.5,
}
GEMMA_4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
    "final_logit_softcapping": 9.0,
}
KEYS_FOR_VALUES = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 24,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 16,
}
GRANITE_MAMBA = MAMBA | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
    "residual_multiplier": 0.4,
}
FALCON_H1 = MAMBA | {
    "head_dim": 16,
    "mamba_d_ssm": 128,
    "embedding_multiplier": 2.0,
    "lm_head_multiplier": 0.7,
    "key_multiplier": 0.6,
    "attention_in_multiplier": 1.3,
    "attention_out_multiplier": 0.8,
    "ssm_in_multiplier": 1.2,
    "ssm_out_multiplier": 0.9,
    "ssm_multipliers": [0.5, 0.7, 0.9, 1.1, 1.3],
    "mlp_multipliers": [0.6, 0.8],
}
GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 72,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 24,
    "v_head_dim": 20,
}
DEEPSEEK = LATENT | GROUPED_EXPERTS | {"first_k_dense_replace": 1}
DEEPSEEK_YARN = {
    "type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama with biases and a head size of its own": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
    ),
    "llama 3 scaling, tied": ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "llama linear scaling, heads too odd for do_rotary": (
        "llama",
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "head_dim": 24},
    ),
    "llama dynamic scaling": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "llama yarn scaling": ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    "mistral": ("mistral", WINDOW),
    "qwen2 with a padded head": (
        "qwen2",
        {"vocab_size": 520, "use_sliding_window": True, "max_window_layers": 1, **WINDOW},
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 20,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 9.0,
            **MIXED,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 20,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            **MIXED,
        },
    ),
    "phi3 with partial rotary": ("phi3", {"partial_rotary_factor": 0.5, "hidden_size": 128, **WINDOW}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "attention_multiplier": 0.1,
            "logits_scaling": 2.0,
        },
    ),
    "granite 4": (
        "granitemoehybrid",
        {
            "layer_types": ["attention"] * 2,
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "residual_multiplier": 0.4,
            "attention_multiplier": 0.1,
        },
    ),
    "olmo2": ("olmo2", {}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox parallel": ("gpt_neox", {"intermediate_size": 128, "rotary_pct": 0.25}),
    "gpt_neox sequential": (
        "gpt_neox",
        {"intermediate_size": 128, "rotary_pct": 1.0, "use_parallel_residual": False},
    ),
    "glm": ("glm", {"head_dim": 32}),
    "glm4": ("glm4", {"head_dim": 16}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL}),
    "gemma4": ("gemma4_text", GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4 with keys for values": ("gemma4_unified_text", GEMMA_4 | KEYS_FOR_VALUES),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA_4
        | KEYS_FOR_VALUES
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, **WINDOW}),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe unnormalised, with a dense layer": ("qwen3_moe", QWEN_EXPERTS | {"mlp_only_layers": [0]}),
    "granitemoe": ("granitemoe", {"num_local_experts": 4, "residual_multiplier": 0.4, "logits_scaling": 2.0}),
    "glm4_moe": (
        "glm4_moe",
        {
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 64,
            "routed_scaling_factor": 2.5,
            "use_qk_norm": True,
            "head_dim": 32,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, **SWIGLU_LIMIT, **MIXED},
    ),
    "llama4": (
        "llama4_text",
        {
            "num_local_experts": 4,
            "head_dim": 16,
            "intermediate_size_mlp": 192,
            "interleave_moe_layer_step": 2,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 12,
            "floor_scale": 10,
            "attn_scale": 0.5,
        },
    ),
    "qwen3_next": ("qwen3_next", DELTA_NET | QWEN_EXPERTS | SHARED_EXPERT),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | QWEN_EXPERTS | SHARED_EXPERT),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
    ),
    "granite 4 with mamba": ("granitemoehybrid", GRANITE_MAMBA),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | {"rope_scaling": DEEPSEEK_YARN}),
}

GRANITE_4 = CASES["granite 4"][1]
MORE_CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "granite 4 with experts": ("granitemoehybrid", GRANITE_4 | {"num_local_experts": 4}),
    "olmo3": ("olmo3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, **MIXED}),
    "cohere with norms by head": ("cohere", {"use_qk_norm": True, "logit_scale": 0.5}),
    "cohere2": ("cohere2", {"logit_scale": 0.5, **MIXED}),
    "exaone4": ("exaone4", MIXED),
    "ernie4_5": ("ernie4_5", {"head_dim": 16, "use_bias": True}),
    "seed_oss": ("seed_oss", {"head_dim": 32}),
    "apertus": ("apertus", {}),
    "starcoder2": ("starcoder2", WINDOW),
    "nemotron": ("nemotron", {}),
    "hunyuan": ("hunyuan_v1_dense", {"head_dim": 16}),
    "qwen2_moe": ("qwen2_moe", QWEN_EXPERTS | SHARED_EXPERT),
    "phimoe": ("phimoe", {"num_local_experts": 8, "router_jitter_noise": 0.2, **WINDOW}),
    "glm4_moe with groups": ("glm4_moe", CASES["glm4_moe"][1] | {"n_group": 4, "topk_group": 2}),
    "granite 4 with mamba and experts": ("granitemoehybrid", GRANITE_MAMBA | {"num_local_experts": 4}),
    "falcon_h1": (
        "falcon_h1",
        FALCON_H1 | {"mamba_rms_norm": True, "mamba_norm_before_gate": True, "mamba_proj_bias": True},
    ),
    "falcon_h1 without a norm": ("falcon_h1", FALCON_H1 | {"mamba_conv_bias": False}),
    "nemotron_h": (
        "nemotron_h",
        GROUPED_EXPERTS
        | {
            "layers_block_type": ["mamba", "mlp", "attention", "moe", "mamba"],
            "num_hidden_layers": 5,
            "head_dim": 16,
            "mamba_num_heads": 4,
            "mamba_head_dim": 40,
            "ssm_state_size": 24,
            "n_groups": 2,
            "chunk_size": 16,
            "moe_shared_expert_intermediate_size": 96,
        },
    ),
    "deepseek_v2 with a query of full rank": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "attention_bias": True},
    ),
    "minicpm3": ("minicpm3", LATENT),
}
"""These differ from those above only before the cache, so their greedy tokens are left to the long tier."""
CASES |= MORE_CASES


def model(case: str, **fields: Any) -> Any:
    """Skips the test if the installed transformers is older than the family."""
    from transformers import CONFIG_MAPPING

    model_type, own = CASES[case]
    if model_type not in CONFIG_MAPPING:
        assert not has_transformers_5()
        pytest.skip("needs the export-latest extra")
    return tiny.model(model_type, **copy.deepcopy(own | fields))
