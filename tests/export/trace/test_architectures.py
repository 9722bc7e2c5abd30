"""LongRoPE, the Optimum graph and the nodes of a layer. test_families.py has each family's logits."""

import copy
import logging
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import families
import tiny
from exported import decoder, drive, expected, scores, text_ids
from specdec.errors import BundleError
from specdec.kv_cache import SequenceInput
from specdec_export import export_bundle
from specdec_export.api import plan_jobs
from specdec_export.plan.recipe import read_recipe


@pytest.mark.parametrize(("max_context", "length"), [(None, 32), (128, 64)])
def test_phi3_on_either_side_of_the_rotary_switch(
    max_context: int | None, length: int, tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    model = tiny.model("phi3", **copy.deepcopy(families.LONGROPE))
    manifest = export_bundle(
        tiny.save(tmp_path / "model", model),
        tmp_path / "bundle",
        providers="cpu",
        precision="fp32",
        max_context=max_context,
        long_rope=max_context is not None,
    )
    assert manifest.target.context_length == (max_context or 32)
    assert ("rotary frequencies past 32 tokens" in caplog.text) == (max_context is None)
    with decoder(tmp_path / "bundle") as ours:
        np.testing.assert_allclose(
            drive(ours, text_ids(length)), expected(model, text_ids(length)), atol=5e-4
        )


@tiny.needs_optimum
@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("gptj", {"rotary_dim": 8}, "(GPTJAttention) computes something other"),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}, "(OPTLearnedPositionalEmbedding) computes"),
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


@tiny.needs_optimum
def test_a_stock_graph_is_quantised_too(tmp_path: Path) -> None:
    source = tiny.checkpoint(tmp_path / "model", "gptj", rotary_dim=8)
    manifest = export_bundle(source, tmp_path / "bundle", providers="cpu", precision="int8", max_context=64)
    (variant,) = manifest.target.variants
    assert (variant.kind, variant.precision) == ("stock", "int8") and variant.check.kl < 0.02
    assert sorted(path.name for path in (tmp_path / "bundle/target").iterdir()) == [
        "cpu-int8",
        "reference.npz",
    ]
    graph = onnx.load(tmp_path / "bundle" / variant.graph).graph
    assert Counter(node.op_type for node in graph.node)["MatMulNBits"] == 2 * 6 + 1


def test_a_stock_graph_cannot_pass_the_rotary_switch(tmp_path: Path) -> None:
    source = tiny.checkpoint(
        tmp_path / "model", "phi3", hidden_act="tanh", **copy.deepcopy(families.LONGROPE)
    )
    with pytest.raises(BundleError, match=r"and no others\. Lower --max-context to 32"):
        export_bundle(source, tmp_path / "bundle", providers="cpu", max_context=128, long_rope=True)


def test_a_target_takes_the_long_frequencies_only_by_name(tmp_path: Path) -> None:
    phi = tiny.checkpoint(tmp_path / "phi", "phi3", **copy.deepcopy(families.LONGROPE))
    llama = tiny.checkpoint(tmp_path / "llama")
    with pytest.raises(BundleError, match=r"Lower --max-context to 32\. Or pass --long-rope"):
        plan_jobs(phi, max_context=33)
    with pytest.raises(BundleError, match="needs a --max-context above 32"):
        plan_jobs(phi, long_rope=True)
    with pytest.raises(BundleError, match="Leave --long-rope out"):
        plan_jobs(llama, max_context=64, long_rope=True)
    (tmp_path / "long.toml").write_text('target = "phi"\nmax_context = 64\nlong_rope = true')
    assert plan_jobs(**read_recipe(tmp_path / "long.toml"))[0].checkpoint.context_length == 64
    assert plan_jobs(llama, draft=phi, max_context=64)[1].checkpoint.context_length == 64


def test_a_soft_cap_keeps_webgpu_off_its_fused_attention(tmp_path: Path) -> None:
    source = tiny.checkpoint(tmp_path / "model", "gemma2", head_dim=16, attn_logit_softcapping=2.0)
    manifest = export_bundle(
        source, tmp_path / "bundle", providers="webgpu", precision="fp32", max_context=32
    )
    assert [(v.kind, v.check.status) for v in manifest.target.variants] == [("standard", "passed")]


def test_a_ragged_batch_equals_its_sequences_alone(tiny_bundle: Path) -> None:
    ids = text_ids(40)
    with decoder(tiny_bundle, slots=3) as ours:
        alone = scores(ours, SequenceInput(1, 0, ids, len(ids)))
        scores(ours, SequenceInput(0, 0, ids[:20], 0), SequenceInput(2, 0, ids[:3], 1))
        together = scores(ours, SequenceInput(2, 3, ids[3:10], 7), SequenceInput(0, 20, ids[20:22], 2))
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
        "Gemm": 4,
        "GroupQueryAttention": 1,
        "Split": 1,
        "QuickGelu": 1,
        "Mul": 1,
        "Gather": 2,
        "Reshape": 1,
    }
    assert "Shape" not in {node.op_type for node in graph.node}
