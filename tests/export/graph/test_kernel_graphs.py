"""The graph for our CUDA operators: which nodes it has, what it computes, and that it adds no weights."""

import dataclasses
from collections import Counter

import numpy as np
import onnx
import pytest

from backend.support import exporting
from specdec.backend.kernels import DOMAIN
from specdec.backend.kernels.cuda.operators import OPERATORS
from specdec.bundle import KERNEL_GRAPH, KERNEL_HEAD_GRAPH, PAGED_GRAPH
from specdec_export.checkpoint.integers import Integers
from specdec_export.graph import lower
from specdec_export.graph.builder import GRAPH_FILE, WEIGHTS_FILE
from specdec_export.graph.kernel.inputs import LinearInputs
from specdec_export.graph.weights import blocks, calibrated
from specdec_export.plan.builds import Build
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.parts import Attention, FeedForward, linears_of
from tools.gpu_check.blueprints import blueprint, families
from twins import assert_twins

FP16 = Build("cuda", "fp16")
LLAMA = {"Embedding": 2, "Linear": 8, "Attention": 2, "Norm": 1, "Logits": 1, "ReduceLogits": 1}
"""Our nodes in a model of two layers. The second Embedding picks the rows that are scored."""
WITHOUT_SUMS = {
    "Reshape",
    "Split",
    "Concat",
    "Gather",
    "Where",
    "Greater",
    "Min",
    "Add",
    "Mul",
    "Div",
    "Tanh",
}
WITH_EXPERTS_OR_STATES = {"mixtral", "glm4_moe", "gpt_oss", "llama4_text", "qwen3_next", "lfm2"}
HEADS = ["small target + EAGLE-3", "small target + DFlash"]


def write(folder, model, build=FP16):
    """Returns the shape of the target's cache."""
    quantizer = Quantizer([build])
    parts = [*model.parts.values(), *(model.head.own_parts.values() if model.head else ())]
    for linear in (linear for part in parts for linear in linears_of(part)):
        if build.quantized and linear.role == "head":
            inputs = np.random.default_rng(0).standard_normal((64, linear.shape[1]), np.float32)
            quantizer.observe(linear, linear.weight(), inputs)
    return lower.write_graph(folder, model.trace, model.parts, build, quantizer, lambda: None, model.head)


def changed(model, kind, change):
    """The model with `change` applied to each of its parts of that kind."""
    parts = {path: change(part) if isinstance(part, kind) else part for path, part in model.parts.items()}
    return dataclasses.replace(model, parts=parts)


def read(path):
    return onnx.load(path, load_external_data=False).graph


def count_nodes(path):
    """Ours and ONNX Runtime's, by their type."""
    nodes = read(path).node
    ours = Counter(node.op_type for node in nodes if node.domain == DOMAIN)
    return ours, Counter(node.op_type for node in nodes if node.domain != DOMAIN)


@pytest.mark.parametrize(
    ("family", "precision"),
    [(family, precision) for family in ("llama", "qwen2") for precision in ("fp16", "bf16", "int8", "int4")]
    + [(family, "fp16") for family in ("mistral", "qwen3", "smollm3", "phi3")],
)
def test_a_layer_is_five_nodes_and_no_built_in_one_launches_a_kernel(tmp_path, family, precision):
    write(tmp_path / "graphs", blueprint(family), Build("cuda", precision))
    assert count_nodes(tmp_path / "graphs" / KERNEL_GRAPH) == (LLAMA, {"Reshape": 1})


@pytest.mark.parametrize("name", [*sorted(set(families()) - WITH_EXPERTS_OR_STATES), *HEADS])
def test_every_sum_of_a_dense_model_or_a_head_is_ours(tmp_path, name):
    write(tmp_path / "graphs", blueprint(name))
    for file in [KERNEL_GRAPH, KERNEL_HEAD_GRAPH] if name in HEADS else [KERNEL_GRAPH]:
        _, others = count_nodes(tmp_path / "graphs" / file)
        assert set(others) <= WITHOUT_SUMS


@pytest.mark.parametrize("name", ["granite", "gemma2", "gpt2", HEADS[1]])
def test_each_node_fits_its_operator(tmp_path, name):
    """ONNX Runtime would pass over an attribute that the operator does not have."""
    write(tmp_path / "graphs", blueprint(name))
    operators = {operator.name: operator for operator in OPERATORS}
    nodes = [node for path in (tmp_path / "graphs").glob("kernel*") for node in read(path).node]
    for node in (node for node in nodes if node.domain == DOMAIN):
        operator = operators[node.op_type]
        assert operator.required_inputs <= len(node.input) <= len(operator.inputs)
        assert len(node.output) == len(operator.outputs) and all(node.output)
        for attribute in node.attribute:
            declared = onnx.helper.make_attribute(attribute.name, operator.attributes[attribute.name])
            assert attribute.type == declared.type


def test_the_graph_takes_only_its_own_inputs_and_the_others_have_none_of_our_nodes(tmp_path):
    folder = tmp_path / "graphs"
    write(folder, blueprint("llama"))
    ours, paged = read(folder / KERNEL_GRAPH), read(folder / PAGED_GRAPH)
    own, theirs = ({value.name for value in graph.input} for graph in (ours, paged))
    assert own - theirs == {"position_ids", "cells", "parents", "runs"}
    assert theirs - own == {"row_offsets", "past_lengths", "attention_bounds"}
    assert ours.output == paged.output
    assert count_nodes(folder / GRAPH_FILE)[0] == count_nodes(folder / PAGED_GRAPH)[0] == {}


@pytest.mark.parametrize(
    ("name", "precision"),
    [("qwen2", "fp16"), ("llama", "int4"), ("gpt_neox", "fp16"), ("olmo2", "int8"), (HEADS[1], "int4")],
)
def test_the_weights_and_the_other_graphs_are_the_same_without_it(tmp_path, monkeypatch, name, precision):
    monkeypatch.setattr(calibrated, "_MIN_WEIGHTS", 0)
    write(tmp_path / "with", blueprint(name), Build("cuda", precision))
    monkeypatch.setattr(lower, "can_attend", lambda layer: False)
    write(tmp_path / "without", blueprint(name), Build("cuda", precision))
    assert (tmp_path / "with" / KERNEL_GRAPH).exists() and not (tmp_path / "without" / KERNEL_GRAPH).exists()
    for file in (WEIGHTS_FILE, GRAPH_FILE, PAGED_GRAPH):
        assert (tmp_path / "with" / file).read_bytes() == (tmp_path / "without" / file).read_bytes(), file


def test_a_folded_norm_states_its_largest_weight_as_it_is_stored(tmp_path):
    write(tmp_path / "graphs", blueprint("llama"), Build("cuda", "bf16"))
    graph = onnx.load(tmp_path / "graphs" / KERNEL_GRAPH).graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    normed = [n for n in graph.node if n.op_type == "Linear" and LinearInputs(*n.input).norm_weight]
    assert len(normed) == 4
    for node in normed:
        stored = onnx.numpy_helper.to_array(weights[LinearInputs(*node.input).norm_weight])
        assert onnx.helper.get_node_attr_value(node, "largest_norm_weight") == float(np.abs(stored).max())


def test_a_layer_norm_is_not_folded(tmp_path):
    write(tmp_path / "graphs", blueprint("gpt2"))
    assert count_nodes(tmp_path / "graphs" / KERNEL_GRAPH)[0]["Norm"] == 5


@pytest.mark.parametrize(
    ("group", "zero", "reordered", "left"),
    [(64, 8, False, 0), (64, 7, False, 2), (64, 8, True, 2), (16, 8, False, 2)],
    ids=["symmetric", "zero points", "reordered inputs", "blocks of 16"],
)
def test_integers_that_we_cannot_read_stay_with_matmulnbits(
    tmp_path, monkeypatch, group, zero, reordered, left
):
    def kept_integers(linear, _):
        if linear.role != "gate_up":
            return None
        rows, columns = linear.shape
        scales = np.ones((rows, columns // group), np.float32)
        order = np.arange(columns)[::-1] if reordered else None
        return Integers(np.ones(linear.shape, np.uint8), scales, np.full(scales.shape, zero, "u1"), 4, order)

    monkeypatch.setattr(blocks, "kept_integers", kept_integers)
    write(tmp_path / "graphs", blueprint("llama"), Build("cuda", "int4"))
    ours, others = count_nodes(tmp_path / "graphs" / KERNEL_GRAPH)
    assert (ours["Linear"], others["MatMulNBits"], others["SwiGLU"]) == (8 - left, left, left)


def narrow_mlp(part):
    """An MLP of 96 channels, which is no multiple of 64."""
    up = dataclasses.replace(part.up, shape=(192, 256), weight=lambda: part.up.weight()[:192])
    down = dataclasses.replace(part.down, shape=(256, 96), weight=lambda: part.down.weight()[:, :96])
    return dataclasses.replace(part, up=up, down=down)


@pytest.mark.parametrize(
    ("model", "precision", "left"),
    [
        (changed(blueprint("llama"), FeedForward, narrow_mlp), "fp16", {"Gemm": 2}),
        (blueprint("llama"), "fp8", {"MatMulBlockQuantizedFp8Weight": 8, "SwiGLU": 2}),
        (blueprint("mixtral"), "fp16", {"MatMul": 2, "MoE": 2}),
    ],
    ids=["odd sizes", "fp8", "experts"],
)
def test_what_we_cannot_run_stays_onnx_runtimes(tmp_path, model, precision, left):
    write(tmp_path / "graphs", model, Build("cuda", precision))
    ours, others = count_nodes(tmp_path / "graphs" / KERNEL_GRAPH)
    assert {kind: count for kind, count in others.items() if kind not in WITHOUT_SUMS} == left
    assert (ours["Attention"], ours["Logits"]) == (2, 1)


@pytest.mark.parametrize(
    "fields",
    [{"head_size": 8}, {"head_size": 512}, {"chunk": 48}],
    ids=["small heads", "large heads", "chunks"],
)
def test_one_layer_that_we_cannot_attend_means_no_graph(tmp_path, fields):
    def change(part):
        return dataclasses.replace(part, rotary=None, **fields) if part.layer else part

    write(tmp_path / "graphs", changed(blueprint(HEADS[0]), Attention, change))
    assert not list((tmp_path / "graphs").glob("kernel*"))


@pytest.mark.parametrize("provider", ["webgpu", "tensorrt"])
def test_other_providers_keep_matmul_and_get_no_such_graph(tmp_path, provider):
    write(tmp_path / "graphs", blueprint("qwen2"), Build(provider, "fp16"))
    assert {path.name for path in (tmp_path / "graphs").iterdir()} == {GRAPH_FILE, WEIGHTS_FILE}
    assert "Gemm" not in count_nodes(tmp_path / "graphs" / GRAPH_FILE)[1]


def assert_right(folder, model, precision="fp32"):
    """With activations in fp32, which only tests can have on CUDA, the tolerance can be tight."""
    with exporting("cuda", quantized_activations=("float32",)):
        cache = write(folder, model, Build("cuda", precision))
    assert_twins(folder / GRAPH_FILE, folder / KERNEL_GRAPH, cache, id_limit=1000)


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "smollm3", "granite", "olmo2", "gpt2", "gpt_neox", "glm4"]
)
def test_the_logits_are_those_of_the_fused_graph(tmp_path, family):
    assert_right(tmp_path / "graphs", blueprint(family))


@pytest.mark.parametrize(("family", "precision"), [("llama", "int4"), ("gpt2", "int8")])
def test_quantised_weights_and_a_tied_head_with_outliers(tmp_path, monkeypatch, family, precision):
    """GPT-2's head is padded too."""
    monkeypatch.setattr(calibrated, "_MIN_WEIGHTS", 0)
    assert_right(tmp_path / "graphs", blueprint(family), precision)
    (head,) = (node for node in read(tmp_path / "graphs" / KERNEL_GRAPH).node if node.op_type == "Logits")
    assert LinearInputs(*head.input).outliers
    assert set(count_nodes(tmp_path / "graphs" / KERNEL_GRAPH)[1]) <= {"Reshape", "Add"}


def test_our_products_beside_onnx_runtimes(tmp_path):
    assert_right(tmp_path / "graphs", changed(blueprint("llama"), FeedForward, narrow_mlp))


def test_a_layer_that_reads_the_keys_and_values_of_another(tmp_path):
    def change(part):
        """As in Gemma 4, which normalises its values too."""
        size, qkv = part.sizes[0], part.qkv
        if part.layer == 0:
            return dataclasses.replace(part, value_norm=dataclasses.replace(part.key_norm, name="values"))
        query = dataclasses.replace(qkv, shape=(size, qkv.shape[1]), weight=lambda: qkv.weight()[:size])
        return dataclasses.replace(part, qkv=query, key_norm=None, shares=0)

    assert_right(tmp_path / "graphs", changed(blueprint("qwen3"), Attention, change))
    assert set(count_nodes(tmp_path / "graphs" / KERNEL_GRAPH)[1]) <= WITHOUT_SUMS
