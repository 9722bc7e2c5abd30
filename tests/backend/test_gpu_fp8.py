"""FP8 weights for CUDA: what is stored, the self-check without a GPU, and the operator on the null driver."""

import math

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import families
import heads
import tiny
from backend.support import needs_gpu_wheel, null_jobs
from specdec import Engine
from specdec.backend.library import ort
from specdec.bundle import Bundle
from specdec.bundle.outline import FP8_MATMUL, read_outline
from specdec.errors import ProviderError
from specdec_export import export_bundle
from specdec_export.graph.builder import GRAPH_FILE, WEIGHTS_FILE, Graph
from specdec_export.graph.weights.fp8 import Fp8Weights, in_standard_operators
from specdec_export.plan.builds import Build, Quantization
from specdec_export.trace.parts import Linear

HOME = "target/cuda-fp8"


def e4m3(codes):
    """The values of FP8 bytes: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa."""
    sign, exponent, mantissa = np.where(codes & 128, -1, 1), (codes >> 3 & 15).astype(int), (codes & 7) / 8
    return sign * np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa * 2.0**-6)


def write_layer(folder, weight, bias=None, source=None):
    """Returns the stored weight as the operator's schema defines it, and the size of its blocks."""
    rows, columns = weight.shape
    linear = Linear("w", "down", 0, weight.shape, lambda: weight, None if bias is None else lambda: bias)
    with (folder / WEIGHTS_FILE).open("wb") as file:
        graph = Graph(file, "float16")
        weights = Fp8Weights(graph, Build("cuda", "fp8", source=source))
        y = weights.linear(linear, graph.input("x", np.float16, ["tokens", columns]))
        graph.output("y", y, np.float16, ["tokens", rows])
        graph.save(folder)
    stored = onnx.load(folder / GRAPH_FILE).graph
    (node,) = stored.node
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in stored.initializer}
    codes, scales = arrays[node.input[1]].view(np.uint8), arrays[node.input[2]]
    block = onnx.helper.get_node_attr_value(node, "block_size")
    assert (node.op_type, scales.dtype) == (FP8_MATMUL, np.float32)
    assert (codes.shape, scales.shape) == (weight.shape, (rows, math.ceil(columns / block)))
    assert not (codes & 127 == 127).any()  # NaN
    return e4m3(codes) * scales.repeat(block, axis=1), block


@pytest.mark.parametrize(("columns", "block", "has_bias"), [(384, 128, True), (96, 32, False)])
def test_a_layer_is_within_half_a_step_and_the_self_check_computes_it(tmp_path, columns, block, has_bias):
    rng = np.random.default_rng(0)
    spreads = 10 ** rng.uniform(-3, 0, (40, columns // block)).repeat(block, axis=1)
    weight = (rng.normal(size=(40, columns)) * spreads).astype(np.float32)
    weight[3, :block] = 0
    bias = rng.normal(size=40).astype(np.float32) if has_bias else None
    stored, found_block = write_layer(tmp_path, weight, bias)
    assert found_block == block
    assert (np.abs(stored - weight) <= np.abs(weight) / 16 + 1e-5 * spreads).all()

    x, path = rng.normal(size=(5, columns)).astype(np.float16), tmp_path / GRAPH_FILE
    content = path.read_bytes()
    with in_standard_operators([path]):
        (y,) = ort().InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})
    assert path.read_bytes() == content
    np.testing.assert_allclose(y, x @ stored.T + (bias if has_bias else 0), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("group", "block"), [(0, 128), (128, 128), (32, 32), (48, 16)])
def test_a_checkpoints_own_fp8_values_are_kept(tmp_path, group, block):
    rng = np.random.default_rng(0)
    codes = rng.integers(127, size=(24, 384)) | rng.choice([0, 128], size=(24, 384))
    scales = rng.uniform(1e-4, 1e-2, (24, 384 // (group or 384))).repeat(group or 384, axis=1)
    weight = (e4m3(codes) * scales).astype(np.float32)
    source = Quantization("FP8", 8, integers=False, group=group)
    stored, found_block = write_layer(tmp_path, weight, source=source)
    assert found_block == block
    np.testing.assert_allclose(stored, weight, rtol=1e-6)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    target = heads.target(folder / "target", intermediate_size=256, attention_bias=True)
    head = heads.eagle3(folder / "head")
    export_bundle(target, folder / "bundle", draft=head, providers="cuda", precision="fp8")
    return folder / "bundle"


def test_the_self_check_runs_on_the_cpu_and_leaves_cudas_operator_in_the_bundle(bundle):
    opened = Bundle.open(bundle)
    assert opened.altered_files() == []
    target, head = (model.variants[0].check for model in opened.manifest.models)
    assert target.note == "run on the cpu provider"
    assert 1e-3 < target.kl < 0.1 and 1e-4 < head.kl < 0.1  # fp16 alone would be far below these
    products = {path.name: read_outline(path).quantised_bits[8] for path in (bundle / HOME).glob("*.onnx")}
    of_target = 4 * heads.DEPTH + 1  # and the head's projection of the hidden states; no LM head
    assert products == {
        "model.onnx": of_target,
        "paged.onnx": of_target,
        "kernel.onnx": of_target,
        "head.onnx": 4,
        "paged_head.onnx": 4,
        "kernel_head.onnx": 4,
    }
    assert read_outline(bundle / HOME / GRAPH_FILE).largest_quantised == 2 * 256 * heads.SIZE


def test_experts_beside_fp8_layers_are_int8(tmp_path):
    source = tiny.save(tmp_path / "source", families.model("mixtral"))
    manifest = export_bundle(source, tmp_path / "bundle", providers="cuda", precision="fp8", max_context=64)
    outline = read_outline(tmp_path / "bundle" / HOME / GRAPH_FILE)
    assert [layer.bits for layer in outline.experts] == [8] and outline.quantised_bits[8] == 4
    assert manifest.target.variants[0].check.top_agreement > 0.5


def test_the_cpu_provider_refuses_the_bundle_by_name(bundle):
    with pytest.raises(ProviderError, match="FP8 weights that only the cuda provider runs"):
        Engine.load(bundle, provider="cpu")


@needs_gpu_wheel
def test_cuda_takes_the_operator_and_expands_weights_only_in_a_wide_pass(bundle, null_driver):
    passes = [(64, 1), (32, 8), (1, 1)]
    jobs = [{"bundle": bundle, "file": file, "passes": passes} for file in ("paged.onnx", "paged_head.onnx")]
    target, head = null_jobs(null_driver, *jobs, sm=90)
    assert target["left_over"] == head["left_over"] == {}
    assert [counts["capture_error"] for counts in target["passes"] + head["passes"]] == [None] * 6

    def launches(word):
        return [sum(word in name for name, *_ in counts["kernels"]) for counts in target["passes"]]

    # The tensor-core kernel needs 256 inputs, which only the down projections have here.
    assert launches("Fp8MmaGemv") == [0, heads.DEPTH, heads.DEPTH]
    wide, _, single = launches("DequantizeBlockScaledFp8")
    assert (wide, single) == (4 * heads.DEPTH + 1, 0)


@needs_gpu_wheel
def test_a_card_below_8_0_is_refused(bundle, null_driver):
    (report,) = null_jobs(null_driver, {"bundle": bundle}, sm=75)
    assert "FP8 weights of the target" in report["error"] and "--precision int8" in report["error"]
