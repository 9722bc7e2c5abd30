"""What no self-check of 600 tokens would see is found, or refused, from the configuration alone."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama import modeling_llama as llama

from specdec_export.checkpoint.model import Checkpoint
from specdec_export.checkpoint.source import Source
from specdec_export.trace.modules import find_parts, why_not_fused
from specdec_export.trace.parts import Attention
from tools.checks.model_survey import table

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
}


def described(folder, model_type="llama", max_context=None, **fields):
    AutoConfig.for_model(model_type, **SIZES | fields).save_pretrained(folder)
    return Checkpoint(Source.find(folder), max_context)


@pytest.mark.parametrize(("context", "window"), [(None, 4096), (4097, 4096), (4096, None)])
def test_a_long_window_and_the_layers_without_rope_are_found(context, window, tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    checkpoint = described(tmp_path, "cohere2", context, sliding_window=4096, layer_types=kinds)
    layers = [part for part in find_parts(checkpoint).values() if isinstance(part, Attention)]
    assert [(layer.window, bool(layer.rotary)) for layer in layers] == [(window, True), (None, False)]


def test_a_scale_that_starts_at_the_last_position_is_found(tmp_path):
    fields = {"head_dim": 16, "moe_layers": [], "no_rope_layer_interval": 2, "floor_scale": 16384}
    parts = find_parts(described(tmp_path, "llama4_text", **fields)).values()
    assert [bool(part.query_scales) for part in parts if isinstance(part, Attention)] == [False, True]


def test_words_in_the_configuration_refuse_nothing(tmp_path):
    assert why_not_fused(described(tmp_path, mamba_d_conv=4, sliding_window=12)) is None


def test_clipping_is_refused(tmp_path):
    assert "(OlmoAttention) computes something other" in why_not_fused(
        described(tmp_path, "olmo", clip_qkv=50.0)
    )


def sharper_when_late(forward, self, hidden_states, **named):
    return forward(self, hidden_states * (1.01 if named["position_ids"].max() > 8000 else 1), **named)


@pytest.mark.parametrize(
    ("module", "changed", "reason"),
    [
        (llama.LlamaAttention, sharper_when_late, "(LlamaAttention) computes something other"),
        (llama.LlamaMLP, lambda forward, self, x: forward(self, x).clamp(max=100), "(LlamaMLP) computes"),
        (llama.LlamaRMSNorm, lambda forward, self, x: forward(self, x) * 1.001, "(LlamaRMSNorm) computes"),
        (llama.LlamaDecoderLayer, sharper_when_late, "changes with the position"),
        (llama.LlamaDecoderLayer, lambda forward, *a, **k: forward(*a, **k).clamp(max=1e4), "'clamp'"),
    ],
)
def test_a_small_change_to_a_known_module_is_refused(module, changed, reason, tmp_path, monkeypatch):
    forward = module.forward
    monkeypatch.setattr(
        module, "forward", lambda self, hidden_states, **named: changed(forward, self, hidden_states, **named)
    )
    assert reason in why_not_fused(described(tmp_path))


def test_a_weight_with_no_effect_on_a_short_text_is_refused(tmp_path, monkeypatch):
    build = llama.LlamaAttention.__init__

    def with_an_indexer(self, *arguments, **named):
        build(self, *arguments, **named)
        self.indexer = torch.nn.Parameter(torch.ones(8))

    monkeypatch.setattr(llama.LlamaAttention, "__init__", with_an_indexer)
    assert why_not_fused(described(tmp_path)).endswith("no place in fused attention: 'indexer'")


def test_providers_follow_from_the_parts(tmp_path):
    fields = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    sparse = described(tmp_path / "sparse", "qwen3_moe", **fields)
    dense = described(tmp_path / "dense", "qwen3_moe", mlp_only_layers=[0, 1], **fields)
    assert why_not_fused(sparse, ["cpu", "cuda"]) is why_not_fused(dense, ["webgpu"]) is None
    assert why_not_fused(sparse, ["webgpu"]) == "its experts have a fused form for cpu and cuda, not webgpu"


def test_the_manual_has_the_surveys_table():
    assert table.render() in table.MANUAL.read_text(encoding="utf-8")
    assert "wrong logits" not in table.render()
