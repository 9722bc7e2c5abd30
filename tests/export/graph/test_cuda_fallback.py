"""The functions that stand in for our CUDA operators, on an ONNX Runtime that has no library of ours."""

import io

import numpy as np
import onnx
import pytest

import families
import tiny
from backend.support import exporting
from cuda import reference, test_attention, test_linear
from cuda.nodes import BY_NAME, assert_close
from cuda.test_attention import Layer, Run
from cuda.test_reduce_logits import reduction
from cuda.test_rows import embedding, norm
from specdec.backend.kernels import DOMAIN
from specdec.backend.library import ort
from specdec.bundle import KERNEL_GRAPH
from specdec_export import export_bundle
from specdec_export.graph.builder import Graph
from specdec_export.graph.cuda_fallback import add_fallbacks
from twins import assert_twins


@pytest.fixture
def run(tmp_path):
    def run(node, **attributes):
        graph, operator = Graph(io.BytesIO(), node.dtype), BY_NAME[node.operator]
        feed = {name: array for name, array in node.inputs.items() if array is not None}
        for name, array in feed.items():
            graph.input(name, array.dtype, array.shape)
        inputs = [name if name in feed else "" for name in operator.inputs]
        outputs = [True] * len(operator.outputs)
        results = graph.ops(
            node.operator, *inputs, outputs=outputs, domain=DOMAIN, **node.attributes | attributes
        )
        graph.proto.output.extend(map(onnx.helper.make_empty_tensor_value_info, results))
        add_fallbacks(graph, graph.proto)
        graph.save(tmp_path)
        return (
            ort()
            .InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
            .run(None, feed)
        )

    return run


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("options", test_linear.OPTIONS)
def test_a_linear_layer(run, bits, options):
    node = test_linear.linear(bits=bits, **test_linear.OPTIONS[options])
    y, _ = run(node, input_size=node.inputs["x"].shape[1])
    assert y.dtype == ("float32" if node.operator == "Logits" else "float16")
    assert_close(y, node.expected(reference.linear), "float16")


@pytest.mark.parametrize("options", test_attention.OPTIONS)
def test_attention_over_blocks_and_trees(run, options):
    layer = Layer((0, 250, 530), **test_attention.OPTIONS[options])
    runs = [Run(1, 250, 11)]
    if "bidirectional" not in options:  # a long branch, a branch of that, and a rival of the trunk's tokens
        runs += [Run(1, 253, 40, 2, True), Run(1, 256, 2, 13), Run(1, 251, 3, 0, True)]
    node = layer.node(*runs, Run(0, 0, 5), Run(2, 530, 1), padding=2)
    attended, *caches, _ = run(node)
    expected, *expected_caches = node.expected(reference.attention)
    assert_close(attended[:-2], expected[:-2], "float16")
    for cache, wanted in zip(caches, expected_caches, strict=True):
        np.testing.assert_allclose(cache, wanted, atol=4e-3, equal_nan=True)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_embedding(run, bits):
    node = embedding(bits=bits, size=96)
    assert_close(*run(node), node.expected(reference.embedding), "float16")


@pytest.mark.parametrize("centred", [0, 1])
def test_norm(run, centred):
    node = norm(centred=centred)
    assert_close(*run(node), node.expected(reference.norm), "float16")


def test_reduce_logits(run):
    node = reduction(np.random.default_rng(0).normal(size=(3, 200)))
    for got, wanted in zip(run(node), node.expected(reference.reduce_logits), strict=False):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


def test_a_whole_graph_is_valid_onnx_and_runs_without_our_library(tmp_path):
    with exporting("cuda", precisions=("fp32",)):
        source = tiny.save(tmp_path / "source", families.model("gemma2"))
        manifest = export_bundle(source, tmp_path / "bundle", providers="cuda")
    folder = tmp_path / "bundle/target/cuda-fp32"
    onnx.checker.check_model(folder / KERNEL_GRAPH)
    session = ort().InferenceSession(folder / KERNEL_GRAPH, providers=["CPUExecutionProvider"])
    cache = manifest.target.variants[0].cache
    assert "logits" in assert_twins(
        folder / "model.onnx", folder / KERNEL_GRAPH, cache, tiny.VOCAB_SIZE, session
    )
    assert not onnx.load(folder / "model.onnx", load_external_data=False).functions
