"""A small random model of any architecture, with its quirks turned up so that a short text shows them."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PretrainedConfig, PreTrainedTokenizerFast

VOCAB_SIZE = 272
CONTEXT = 64
_LAYERS = 4  # enough for most patterns of layers to show each kind

_ROPE = {"rope_type": "default", "rope_theta": 1e4}

_VALUES: tuple[tuple[Any, str], ...] = (
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input decoder_vocab_size"),
    (CONTEXT, "max_position_embeddings n_positions"),
    (_LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (64, "hidden_size n_embd d_model word_embed_proj_dim"),
    (96, "intermediate_size intermediate_size_mlp dense_intermediate_size"),
    (
        96,
        "ffn_dim decoder_ffn_dim ffn_hidden_size",
    ),
    (48, "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"),
    (4, "num_attention_heads n_head n_heads num_heads linear_num_value_heads"),
    (
        4,
        "decoder_attention_heads encoder_attention_heads",
    ),
    (2, "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk top_k_experts n_group"),
    (16, "head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input"),
    (32, "global_head_dim kv_lora_rank q_lora_rank"),
    (16, "qk_rope_head_dim qk_nope_head_dim v_head_dim"),
    (128, "mamba_d_ssm"),
    (16, "mamba_d_head mamba_head_dim mamba_d_state ssm_state_size mamba_chunk_size chunk_size"),
    (8, "mamba_n_heads mamba_num_heads"),
    (2, "mamba_n_groups n_groups"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim"),
    (12, "sliding_window attention_chunk_size window_size"),
    (1, "first_k_dense_replace num_dense_layers topk_group bos_token_id"),
    (2, "eos_token_id max_window_layers"),
    (None, "forced_eos_token_id"),
    (0, "encoder_no_repeat_ngram_size pad_token_id decoder_start_token_id"),
)
_SMALL = {name: value for value, names in _VALUES for name in names.split()}
"""Each is set where the configuration has such a field."""

_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere": {"use_qk_norm": True},
    "cohere_compass_text": {
        "rope_parameters": {kind: _ROPE for kind in ("full_attention", "sliding_attention")}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "falcon_h1": {"mamba_rms_norm": True},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "rope"},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "reformer": {"is_decoder": True},
}
"""For the architectures whose defaults make no working model, or hide what released models have."""


def small_config(model_type: str) -> Any:
    kind = CONFIG_MAPPING[model_type]
    return kind(**_small_fields(kind()) | _OWN.get(model_type, {}))


def default_config(model_type: str) -> Any:
    return CONFIG_MAPPING[model_type]()


def _small_fields(default: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    layers = vars(default).get("num_hidden_layers")
    for name, value in vars(default).items():
        if isinstance(value, PretrainedConfig):
            fields[name] = {"model_type": value.model_type} | _small_fields(value)
        elif name in _SMALL:
            fields[name] = _SMALL[name]
        elif isinstance(value, list) and len(value) == layers and not name.startswith("_"):
            fields[name] = _each_kind(value)
    if "kv_lora_rank" in fields:  # latent attention expands to a key and a value for every head
        fields["num_key_value_heads"] = _SMALL["num_attention_heads"]
    if "decoder_layers" in fields:  # the decoder alone, as BartForCausalLM saves itself
        fields |= {"is_decoder": True, "is_encoder_decoder": False}
    return fields


def _each_kind(by_layer: list[Any]) -> list[Any]:
    """The first entries of a list that has one for each layer. The last shows a kind that they lack."""
    first = (by_layer * _LAYERS)[:_LAYERS]
    missing = [kind for kind in by_layer if kind not in first]
    return first[:-1] + missing[:1] if missing else first


def random_model(config: Any) -> Any:
    """No norm or bias keeps its first value, which would hide a mistake."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point() or name.endswith(".eps"):
                continue
            if name.endswith(("bias", "sinks", "A_log")):
                tensor.uniform_(0, 0.3)
            elif tensor.ndim < 2:
                tensor += 0.1 * torch.randn_like(tensor)
            else:
                tensor.normal_(0, 0.15)
    return model


def save_tokenizer(folder: Path) -> None:
    """One token for each byte."""
    alphabet = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({text: i for i, text in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
