"""What the graphs of a quantised checkpoint hold: its own values or else a second rounding."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
import torch

import families
import quantized as q
import tiny
from exported import decoder, drive, expected, text_ids
from specdec.backend.library import ort
from specdec_export import export_bundle
from specdec_export.checkpoint.integers import Integers
from specdec_export.graph.builder import GRAPH_FILE, WEIGHTS_FILE, Graph
from specdec_export.graph.tensorrt.operators import TENSORRT_OPSET
from specdec_export.graph.tensorrt.weights import DequantizedWeights
from specdec_export.graph.weights.blocks import BlockWeights
from specdec_export.plan.builds import Build, Quantization
from specdec_export.plan.extras import has_transformers_5
from specdec_export.plan.precisions import plan_builds, suit_checkpoint
from specdec_export.trace.parts import Linear

AWQ = Quantization("AWQ", 4, group=128)
PROVIDERS = ["cpu", "cuda", "webgpu", "tensorrt"]


@pytest.mark.parametrize(
    ("source", "precisions", "kept"),
    [
        (AWQ, "int4 int4 int4 int4", "cpu cuda webgpu tensorrt"),
        (replace(AWQ, group=32), "int4 int4 int4 fp8", "cpu cuda webgpu"),
        (Quantization("NVFP4", 8, group=16), "int8 int8 int8 fp8", "cuda webgpu"),
        (replace(AWQ, adapted=True), "int8 int8 int8 fp8", ""),
        (Quantization("INT8", 8), "int8 int8 int8 fp8", "cpu cuda webgpu"),
        (Quantization("FP8", 8, integers=False), "int8 int8 int8 fp8", "tensorrt"),
        (Quantization("FP8", 8, integers=False, group=128), "int8 int8 int8 fp8", ""),
        (None, "int8 fp16 fp16 fp16", ""),
    ],
)
def test_default_precisions(source: Quantization | None, precisions: str, kept: str) -> None:
    builds = suit_checkpoint(plan_builds(PROVIDERS, (), ())[0], source, "model")
    assert [build.precision for build in builds] == precisions.split()
    assert [build.provider for build in builds if build.keeps_values] == kept.split()


def test_a_named_precision_stands_and_a_second_rounding_to_4_bits_is_a_warning(caplog: Any) -> None:
    target, draft = plan_builds(["cpu", "cuda"], ["int4", "cuda=fp16"], ())
    assert [build.precision for build in suit_checkpoint(draft, AWQ, "draft")] == ["int4", "int4"]
    adapted = replace(AWQ, adapted=True)
    assert [build.precision for build in suit_checkpoint(target, adapted, "model")] == ["int4", "fp16"]
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert "the adapter and rounded again" in warning and "cpu-int4" in warning


def effective_weight(folder: Path, build: Build, linear: Linear) -> np.ndarray:
    """The matrix that the layer's nodes multiply by, in fp32 on the CPU provider."""
    rows, columns = linear.shape
    with (folder / WEIGHTS_FILE).open("wb") as file:
        graph = Graph(file, "float32")
        weights = (DequantizedWeights if build.provider == "tensorrt" else BlockWeights)(graph, build)
        y = weights.linear(linear, graph.input("x", np.float32, ["tokens", columns]))
        graph.output("y", y, np.float32, ["tokens", rows])
        graph.save(folder, TENSORRT_OPSET)
    options = ort().SessionOptions()
    options.graph_optimization_level = ort().GraphOptimizationLevel.ORT_DISABLE_ALL  # which would round x
    session = ort().InferenceSession(folder / GRAPH_FILE, options, ["CPUExecutionProvider"])
    return session.run(None, {"x": np.eye(columns, dtype=np.float32)})[0].T


@pytest.mark.parametrize("build", ["cuda-int4", "cuda-int8", "tensorrt-int4"])
@pytest.mark.parametrize(
    ("bits", "group", "symmetric", "shuffled"),
    [(4, 128, True, False), (4, 128, False, True), (3, 384, False, False)],
)
def test_integers_are_kept_exactly(
    bits: int, group: int, symmetric: bool, shuffled: bool, build: str, tmp_path: Path
) -> None:
    random, grid = np.random.default_rng(0), (24, 384 // group)
    zeros = np.full(grid, 8, "u1") if symmetric else random.integers(2**bits, size=grid, dtype="u1")
    codes, scales = (
        random.integers(2**bits, size=(24, 384), dtype="u1"),
        random.normal(size=grid).astype("f4"),
    )
    inputs = random.permutation(384) if shuffled else np.arange(384)
    wanted = np.empty((24, 384))
    wanted[:, inputs] = (codes.astype(int) - zeros.repeat(group, 1)) * scales.repeat(group, 1)
    integers = Integers(codes, scales, zeros, bits, inputs if shuffled else None)
    linear = Linear("w", "down", 0, (24, 384), pytest.fail, None, lambda: integers)
    ours = effective_weight(tmp_path, Build(*build.split("-"), source=AWQ), linear)
    np.testing.assert_allclose(ours, wanted, atol=1e-4)


def test_tensorrt_keeps_fp8_values_that_share_one_scale(tmp_path: Path) -> None:
    values = 30 * torch.randn(40, 256, generator=torch.Generator().manual_seed(0))
    weight = values.to(torch.float8_e4m3fn).float().numpy() * np.float32(0.0123)
    build = Build("tensorrt", "fp8", source=Quantization("FP8", 8, integers=False))
    ours = effective_weight(tmp_path, build, Linear("w", "down", 0, weight.shape, lambda: weight, None))
    np.testing.assert_allclose(ours, weight, rtol=1e-5)


def error(bundle: Path, provider: str, model: Any) -> float:
    wanted = expected(model, text_ids(48))
    with decoder(bundle, provider) as ours:
        return float(np.std(drive(ours, text_ids(48)) - wanted) / np.std(wanted))


def test_a_gptq_checkpoint_with_act_order_on_every_provider(tmp_path: Path, caplog: Any) -> None:
    caplog.set_level(logging.INFO, "specdec.export")
    model, bundle = tiny.model(hidden_size=128, attention_bias=True), tmp_path / "bundle"
    source = q.save_gptq(tmp_path / "model", model, desc_act=True)
    manifest = export_bundle(source, bundle, providers=PROVIDERS, precision="cpu=int8", max_context=64)
    variants = manifest.target.variants
    assert [variant.precision for variant in variants] == ["int8", "int4", "int4", "int4"]
    assert max(variant.check.kl for variant in variants[1:3]) < 0.001
    assert variants[3].check.kl < 0.02  # the CPU provider rounds this graph's activations to int8
    assert error(bundle, "cuda", model) < 0.015 and error(bundle, "cpu", model) < 0.08
    nodes = onnx.load(bundle / variants[1].graph).graph.node
    widths = [
        a.i for node in nodes if node.op_type == "MatMulNBits" for a in node.attribute if a.name == "bits"
    ]
    assert widths == [4] * 8 + [8]
    assert caplog.text.count("kept as they are") == 4


@pytest.mark.skipif(has_transformers_5(), reason="needs Optimum")
def test_the_stock_graph_keeps_integers_too(tmp_path: Path) -> None:
    model = tiny.model("opt", ffn_dim=128, word_embed_proj_dim=64)
    source = q.save_gptq(tmp_path / "model", model, desc_act=True, group_size=32)
    (variant,) = export_bundle(source, tmp_path / "bundle", providers="cuda", max_context=64).target.variants
    assert (variant.kind, variant.precision) == ("stock", "int4")
    assert error(tmp_path / "bundle", "cuda", model) < 0.015


def test_an_adapter_is_merged_into_a_quantised_base(tmp_path: Path) -> None:
    import peft

    model = tiny.model()
    base = q.save_awq(tmp_path / "base", model)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    adapted.eval().save_pretrained(tmp_path / "adapter")
    manifest = export_bundle(tmp_path / "adapter", tmp_path / "bundle", providers="cuda", max_context=64)
    assert manifest.target.variants[0].precision == "int8"
    assert error(tmp_path / "bundle", "cuda", adapted) < 0.05


def experts_blocks(bundle: Path, graph: str) -> set[tuple[int, ...]]:
    """The bits and the size of block of each layer of experts."""
    nodes = onnx.load(bundle / graph, load_external_data=False).graph.node
    return {
        tuple(onnx.helper.get_node_attr_value(node, name) for name in ("expert_weight_bits", "block_size"))
        for node in nodes
        if node.op_type == "QMoE"
    }


def test_gpt_oss_in_mxfp4_keeps_its_experts_on_cuda(tmp_path: Path, caplog: Any) -> None:
    caplog.set_level(logging.INFO, "specdec.export")
    model, bundle = (
        families.model("gpt_oss", num_experts_per_tok=4),
        tmp_path / "bundle",
    )  # so none is near a tie
    source = q.save_mxfp4(tmp_path / "model", model)
    _, cuda = export_bundle(source, bundle, providers=["cpu", "cuda"], max_context=64).target.variants
    assert experts_blocks(bundle, cuda.graph) == {(8, 32)} and "cannot keep" not in caplog.text
    assert error(bundle, "cuda", model) < 0.04 and error(bundle, "cpu", model) < 0.08


@pytest.mark.skipif(has_transformers_5(), reason="the writer needs a module for each expert")
@pytest.mark.parametrize(("act_order", "blocks", "limit"), [(False, (4, 64), 0.015), (True, (8, 32), 0.04)])
def test_experts_in_gptq_are_kept_or_else_get_8_bits(
    act_order: bool, blocks: tuple[int, int], limit: float, tmp_path: Path, caplog: Any
) -> None:
    caplog.set_level(logging.INFO, "specdec.export")
    model, bundle = families.model("mixtral", num_local_experts=2), tmp_path / "bundle"
    source = q.save_gptq(tmp_path / "model", model, desc_act=act_order)
    (variant,) = export_bundle(source, bundle, providers="cuda", max_context=64).target.variants
    assert experts_blocks(bundle, variant.graph) == {blocks} and ("cannot keep" in caplog.text) == act_order
    assert error(bundle, "cuda", model) < limit
