"""A layer of experts as the exporter writes it, against NumPy: for the kernel, without it, and for CUDA."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from specdec.backend.kernels import find_kernel
from specdec.errors import BundleError
from specdec_export.checkpoint.integers import Integers
from specdec_export.graph.builder import GRAPH_FILE, WEIGHTS_FILE, Graph
from specdec_export.graph.experts import builtin_experts, runs_only_on_cuda
from specdec_export.graph.kernel.operators import KernelOperators
from specdec_export.plan.builds import Build, Quantization
from specdec_export.quantize.quantizer import Quantizer
from specdec_export.trace.parts import Experts, FeedForward, Linear, Norm

COUNT, TOKENS = 6, 70
RANDOM = np.random.default_rng(0)
ACTIVATIONS = {"silu": lambda x: x / (1 + np.exp(-x)), "relu": lambda x: np.maximum(x, 0)}


def normal(*shape, spread=1.0):
    return RANDOM.normal(0, spread, shape).astype(np.float32)


def reader(array):
    return lambda: array


def linear(name, role, rows, columns, bias=False):
    weight = reader(normal(rows, columns, spread=columns**-0.5))
    return Linear(name, role, 0, (rows, columns), weight, reader(normal(rows)) if bias else None)


def mixture(size=72, inner=40, bias=False, activation="silu", **fields):
    experts = tuple(
        FeedForward(
            linear(f"{i}.up", "gate_up", 2 * inner, size, bias),
            linear(f"{i}.down", "down", size, inner, bias),
            activation,
        )
        for i in range(COUNT)
    )
    part = Experts("moe", linear("router", "router", COUNT, size), experts, 2, "softmax", True)
    return replace(part, **fields)


FACTORS = reader(normal(COUNT))
KINDS = {
    "mixtral": mixture(),
    "unnormalised, with factors": mixture(64, 128, bias=True, normalized=False, factors=FACTORS),
    "gpt-oss": mixture(bias=True, clamp=(1.702, 1.5), top_k=4),
    "glm": mixture(scoring="sigmoid", choice_bias=reader(normal(COUNT, spread=0.3)), factors=FACTORS),
    "llama 4": mixture(scoring="sigmoid", normalized=False, weighs_input=True, top_k=1),
    "two weighed inputs": mixture(bias=True, weighs_input=True, factors=FACTORS),
    "one sigmoid": mixture(scoring="sigmoid", normalized=False, top_k=1),
}


def apply(layer, x):
    return x @ layer.weight().T.astype(float) + (layer.bias() if layer.bias else 0)


def expected(part, x, logits):
    result = np.zeros(x.shape)
    for token, row in enumerate(np.exp(logits.astype(float))):
        scores = row / (1 + row if part.scoring == "sigmoid" else row.sum())
        chosen = np.argsort(-scores - (part.choice_bias() if part.choice_bias else 0))[: part.top_k]
        weights = scores / (scores[chosen].sum() if part.normalized else 1)
        for index in chosen:
            expert, weight = (
                part.experts[index],
                weights[index] * (part.factors()[index] if part.factors else 1),
            )
            gate, up = np.split(apply(expert.up, x[token] * (weight if part.weighs_input else 1)), 2)
            if part.clamp:
                alpha, limit = part.clamp
                gate = np.minimum(gate, limit)
                inner = gate / (1 + np.exp(-alpha * gate)) * (up.clip(-limit, limit) + 1)
            else:
                inner = ACTIVATIONS[expert.activation](gate) * up
            result[token] += apply(expert.down, inner) * (1 if part.weighs_input else weight)
    return result


def error(result, wanted):
    return np.std(result - wanted) / np.std(wanted)


def write(folder, build, part, lower):
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        graph, size = Graph(weights, build.dtype), part.router.shape[1]
        x = graph.input("x", graph.dtype, ["tokens", size])
        lower(graph, x)
        graph.save(folder)
    return graph.proto


def run(folder, feed, kernel=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if kernel:
        find_kernel().register(options)
    return onnxruntime.InferenceSession(folder / GRAPH_FILE, options).run(None, feed)[0]


@pytest.mark.parametrize(
    ("precision", "limit"), [("fp32", 1e-5), ("fp16", 2e-3), ("int8", 0.03), ("int4", 0.2)]
)
@pytest.mark.parametrize("part", [*KINDS.values(), mixture(activation="relu")], ids=[*KINDS, "relu"])
def test_a_layer_is_two_nodes_and_agrees_on_the_kernel_and_without_it(tmp_path, part, precision, limit):
    size, build = part.router.shape[1], Build("cpu", precision)
    part = replace(part, router=replace(part.router, weight=reader(part.router.weight().round(1))))
    norm, x = Norm("norm", size, 1e-6, False, reader(normal(size)), None), normal(TOKENS, size)
    normed = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 1e-6) * norm.weight()
    quantizer = Quantizer([build])
    quantizer.observe_experts(part, normed, normed)

    def lower(graph, x):
        operators, x = KernelOperators(graph, build, quantizer, "float32"), graph.op("Identity", x)
        h = operators.normalize(norm, x)
        y = operators.experts(part, h, operators.linear(part.router, h))
        y = graph.op("Add", x, graph.op("Mul", y, graph.constant(0.25, np.float32)))
        graph.output("y", y, np.float32, ["tokens", size])
        operators.finish()

    nodes = write(tmp_path, build, part, lower).node
    assert [node.op_type for node in nodes] == ["Identity", "Linear", "Experts"]
    router = part.router.weight().astype(np.float32 if precision == "fp32" else np.float16)
    wanted = expected(part, normed, normed @ router.T)
    for kernel in (True, False):
        assert error(4 * (run(tmp_path, {"x": x}, kernel) - x), wanted) < limit


def for_cuda(folder, part, precision, source=None):
    build = Build("cuda", precision, source=source)

    def lower(graph, x):
        y = builtin_experts(graph, build, part, x, graph.input("logits", graph.dtype, ["tokens", COUNT]))
        graph.output("y", y, graph.dtype, ["tokens", part.router.shape[1]])

    return write(folder, build, part, lower)


def cuda_error(folder, part):
    x, logits = (normal(TOKENS, size).astype(np.float16) for size in part.router.shape[::-1])
    return error(run(folder, {"x": x, "logits": logits}), expected(part, x, logits))


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 2e-3), ("int8", 0.03), ("int4", 0.2)])
@pytest.mark.parametrize("kind", KINDS)
def test_cudas_nodes_agree_on_the_cpu_provider(tmp_path, kind, precision, limit):
    assert not runs_only_on_cuda(for_cuda(tmp_path, KINDS[kind], precision))
    assert cuda_error(tmp_path, KINDS[kind]) < limit


@pytest.mark.parametrize(("precision", "limit"), [("int4", 2e-3), ("int8", 0.02)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_cuda_keeps_a_checkpoints_own_integers(tmp_path, symmetric, precision, limit):
    def quantized(layer):
        (rows, columns), groups = layer.shape, layer.shape[1] // 64
        codes = RANDOM.integers(16, size=(rows, columns), dtype=np.uint8)
        zeros = RANDOM.integers(*((8, 9) if symmetric else (5, 11)), size=(rows, groups), dtype=np.uint8)
        scales = normal(rows, groups, spread=0.02)
        weight = (codes - zeros.repeat(64, axis=1).astype(np.float32)) * scales.repeat(64, axis=1)
        return replace(layer, weight=reader(weight), integers=reader(Integers(codes, scales, zeros, 4)))

    part = mixture(128, 192)
    part = replace(
        part, experts=[replace(e, up=quantized(e.up), down=quantized(e.down)) for e in part.experts]
    )
    (node,) = for_cuda(tmp_path, part, precision, Quantization("AWQ", 4, group=64)).node
    assert onnx.helper.get_node_attr_value(node, "block_size") == 64
    assert any(name.endswith("zeros") for name in node.input) != symmetric
    assert cuda_error(tmp_path, part) < limit


def test_activations_that_only_one_provider_has(tmp_path):
    assert runs_only_on_cuda(for_cuda(tmp_path, mixture(activation="gelu_tanh"), "fp16"))
    with pytest.raises(BundleError, match="no kernel for experts with relu"):
        for_cuda(tmp_path, mixture(activation="relu"), "fp16")
