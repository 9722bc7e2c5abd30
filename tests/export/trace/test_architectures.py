"""Each family with its quirks, against unmodified transformers, through the runtime's decoder."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import tiny
from exported import decoder, drive, expected, scores, text_ids
from specdec.model import Row
from specdec_export import export_bundle

WINDOW = {"sliding_window": 12}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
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

CASES = {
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
    "olmo2": ("olmo2", {}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox parallel": ("gpt_neox", {"intermediate_size": 128, "rotary_pct": 0.25}),
    "gpt_neox sequential": (
        "gpt_neox",
        {"intermediate_size": 128, "rotary_pct": 1.0, "use_parallel_residual": False},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers(case: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    model_type, fields = CASES[case]
    model = tiny.model(model_type, **fields)
    manifest = export_bundle(
        tiny.save(tmp_path / "model", model),
        tmp_path / "bundle",
        providers=["cpu", "tensorrt", "webgpu"],
        precision="fp32",
    )
    assert [(v.kind, v.check.status) for v in manifest.target.variants] == [
        ("fused", "passed"),
        ("in-place", "passed"),
        ("standard" if model_type == "gemma2" else "fused", "passed"),
    ]
    ids = text_ids(64)  # five windows
    for graph, kernel in (("cpu", ""), ("cpu", "off"), ("tensorrt", "off"), ("webgpu", "off")):
        monkeypatch.setenv("SPECDEC_KERNEL", kernel)
        with decoder(tmp_path / "bundle", graph) as ours:
            assert (ours.kernel is None) == (kernel == "off")
            np.testing.assert_allclose(drive(ours, ids), expected(model, ids), atol=5e-4)


@pytest.mark.parametrize(("max_context", "length"), [(None, 32), (128, 64)])
def test_phi3_on_either_side_of_the_rotary_switch(
    max_context: int | None, length: int, tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    model = tiny.model("phi3", **LONGROPE)
    manifest = export_bundle(
        tiny.save(tmp_path / "model", model),
        tmp_path / "bundle",
        providers="cpu",
        precision="fp32",
        max_context=max_context,
    )
    assert manifest.target.context_length == (max_context or 32)
    assert "rotary frequencies past 32 tokens" in caplog.text
    with decoder(tmp_path / "bundle") as ours:
        np.testing.assert_allclose(
            drive(ours, text_ids(length)), expected(model, text_ids(length)), atol=5e-4
        )


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("gptj", {"rotary_dim": 8}, "'gptj' has no fused form"),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}, "'opt' has no fused form"),
        ("llama", {"head_dim": 12}, "multiple of 8"),
    ],
)
def test_other_decoders_take_the_stock_graph(
    model_type: str, fields: dict, reason: str, tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    model = tiny.model(model_type, **fields)
    source = tiny.save(tmp_path / "model", model)
    with caplog.at_level(logging.WARNING):
        manifest = export_bundle(source, tmp_path / "bundle", providers="cpu", precision="fp32")
    (variant,) = manifest.target.variants
    assert (variant.kind, variant.check.status) == ("stock", "passed")
    assert reason in caplog.text
    with decoder(tmp_path / "bundle") as ours:
        np.testing.assert_allclose(drive(ours, text_ids(40)), expected(model, text_ids(40)), atol=5e-4)


def test_a_stock_graph_is_quantised_too(tmp_path: Path) -> None:
    source = tiny.checkpoint(tmp_path / "model", "gptj", rotary_dim=8)
    manifest = export_bundle(source, tmp_path / "bundle", providers="cpu", max_context=64)
    (variant,) = manifest.target.variants
    assert (variant.kind, variant.precision) == ("stock", "int8") and variant.check.kl < 0.02
    assert sorted(path.name for path in (tmp_path / "bundle/target").iterdir()) == [
        "cpu-int8",
        "reference.npz",
    ]
    graph = onnx.load(tmp_path / "bundle" / variant.graph).graph
    assert Counter(node.op_type for node in graph.node)["MatMulNBits"] == 2 * 6 + 1


def test_a_soft_cap_keeps_webgpu_off_its_fused_attention(tmp_path: Path) -> None:
    source = tiny.checkpoint(tmp_path / "model", "gemma2", head_dim=16, attn_logit_softcapping=2.0)
    manifest = export_bundle(
        source, tmp_path / "bundle", providers="webgpu", precision="fp32", max_context=32
    )
    assert [(v.kind, v.check.status) for v in manifest.target.variants] == [("standard", "passed")]


def test_a_ragged_batch_equals_its_rows_alone(tiny_bundle: Path) -> None:
    ids = text_ids(40)
    with decoder(tiny_bundle, slots=3) as ours:
        alone = scores(ours, Row(1, 0, ids, len(ids)))
        scores(ours, Row(0, 0, ids[:20], 0), Row(2, 0, ids[:3], 1))
        together = scores(ours, Row(2, 3, ids[3:10], 7), Row(0, 20, ids[20:22], 2))
    np.testing.assert_allclose(together, np.concatenate([alone[3:10], alone[20:22]]), atol=1e-4)


def test_a_llama_layer_has_five_nodes_on_the_cpu(tiny_bundle: Path) -> None:
    graph = onnx.load(tiny_bundle / "target/cpu-fp32/model.onnx", load_external_data=False).graph
    layer = Counter(node.op_type for node in graph.node if node.name.startswith("model.layers.1."))
    assert layer == {"Linear": 4, "Attention": 1}


def test_on_a_gpu_it_has_ten_and_three_that_pad_the_batch(tiny_bundle: Path, tmp_path: Path) -> None:
    export_bundle(tiny_bundle.parent / "target", tmp_path / "bundle", providers="cuda")
    graph = onnx.load(tmp_path / "bundle/target/cuda-fp16/model.onnx", load_external_data=False).graph
    assert Counter(node.op_type for node in graph.node if node.name.startswith("model.layers.1.")) == {
        "SkipSimplifiedLayerNormalization": 2,
        "MatMul": 4,
        "GroupQueryAttention": 1,
        "Split": 1,
        "QuickGelu": 1,
        "Mul": 1,
        "Gather": 2,
        "Reshape": 1,
    }
    assert "Shape" not in {node.op_type for node in graph.node}
