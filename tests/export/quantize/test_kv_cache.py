"""The type of a quantised CPU graph's KV cache."""

import pytest

import tiny
from specdec_export import export_bundle


@pytest.mark.parametrize(
    ("family", "parameter", "value", "context", "cache"),
    [
        ("qwen2", "k_proj.bias", 1, 64, "float16"),
        ("qwen2", "k_proj.bias", 300, 64, "float32"),
        ("qwen3", "k_norm.weight", 30, 64, "float32"),
        ("qwen2", "k_proj.bias", 1, 70_000, "float16"),
    ],
)
def test_only_large_keys_keep_an_fp32_cache(family, parameter, value, context, cache, tmp_path):
    built = tiny.model(family, max_position_embeddings=context)
    built.get_parameter(f"model.layers.1.self_attn.{parameter}").data[0] = value
    source = tiny.save(tmp_path / "model", built)
    manifest = export_bundle(source, tmp_path / "bundle", providers="cpu", precision="int8")
    assert manifest.target.variants[0].cache.dtype == cache
