"""Single nodes on ONNX Runtime: their results against NumPy in fp64, and what they do with damaged inputs."""

import contextlib
import math
import os
import random
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from specdec.backend.kernels import DOMAIN, Kernel, find_kernel

REFUSALS = (
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.Fail,
    errors.RuntimeException,
    errors.NotImplemented,
)
RANDOM = np.random.default_rng(0)
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}


def normal(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def ints(values):
    return np.array(values, np.int32)


@dataclass(frozen=True)
class Node:
    kind: str
    inputs: dict
    """In the operator's order. None is an input left out."""
    attributes: dict

    def changed(self, **changes):
        inputs = {name: changes.pop(name, array) for name, array in self.inputs.items()}
        return replace(self, inputs=inputs, attributes=self.attributes | changes)

    def run(self, threads=2):
        feed = {name: array.copy() for name, array in self.inputs.items() if array is not None}
        types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feed.items()}
        others = {
            "Attention": [types.get("keys", 1)] * 2,
            "ReduceLogits": [TensorProto.INT32, TensorProto.FLOAT],
            "Convolve": [TensorProto.FLOAT],
            "DeltaNet": [TensorProto.FLOAT] * 3,
            "Mamba": [TensorProto.FLOAT] * 3,
        }
        outputs = {f"y{i}": kind for i, kind in enumerate([TensorProto.FLOAT, *others.get(self.kind, [])])}
        names = [name * (name in feed) for name in self.inputs]
        node = helper.make_node(self.kind, names, list(outputs), domain=DOMAIN, **self.attributes)
        ports = (
            [helper.make_tensor_value_info(*port, None) for port in side.items()] for side in (types, outputs)
        )
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(DOMAIN, 1)]
        model = helper.make_model(
            helper.make_graph([node], "node", *ports), opset_imports=opsets, ir_version=10
        )

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.enable_cpu_mem_arena = False  # an arena would hide a stray write from the sanitiser
        kernel = find_kernel()
        Kernel(Path(os.environ.get("SPECDEC_TEST_KERNEL", kernel.path)), kernel.variant).register(options)
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


WEIGHTS = {
    "values": RANDOM.integers(256, size=(2, 32, 32, 4), dtype=np.uint8),
    "scales": normal(2, 2, 32, dtype=np.float16) / 100,
    "factors": normal(128),
    "outliers": ints([3, 99]),
    "outlier_weights": normal(2, 2, 32, dtype=np.float16),
}
NORM = {"weight": normal(100), "norm_bias": normal(100)}
LINEAR = Node(
    "Linear",
    {"x": normal(70, 100), **WEIGHTS, **NORM, "bias": normal(64), "residual": normal(70, 30)},
    {"output_size": 30, "gated": 1, "activation": "silu", "epsilon": 1e-5, "centred": 1},
)
# A checkpoint's own codes, in groups of 32 and in an order of their own.
KEPT_LINEAR = replace(
    LINEAR,
    inputs=LINEAR.inputs
    | {
        "scales": normal(2, 4, 32, dtype=np.float16) / 100,
        "zeros": RANDOM.integers(16, size=(2, 4, 32), dtype=np.uint8),
        "order": ints(RANDOM.permutation(100)),
    },
)
EMBEDDING = Node("Embedding", {"ids": ints([0, 63, 17]), **WEIGHTS}, {"output_size": 100})
NORMALIZE = Node("Norm", {"x": normal(5, 100), **NORM}, {"epsilon": 1e-5, "centred": 1})
LOGITS = Node("ReduceLogits", {"logits": normal(3, 259), "inverse_temperature": abs(normal(3, 1))}, {})
# Five experts of 100 by 40. With 150 tokens, some get more than one block of rows.
EXPERTS = Node(
    "Experts",
    {
        "x": normal(150, 100),
        "logits": normal(150, 5) + np.float32([2, 0, 0, -9, 0]),
        "up": RANDOM.integers(256, size=(15, 32, 32, 4), dtype=np.uint8),
        "up_scales": normal(15, 2, 32, dtype=np.float16) / 500,
        "up_factors": normal(128),
        "up_outliers": ints([3, 99]),
        "up_outlier_weights": normal(15, 2, 32, dtype=np.float16),
        "down": RANDOM.integers(256, size=(5, 4, 8, 32, 4), dtype=np.uint8),
        "down_scales": normal(5, 4, 1, 32, dtype=np.float16) / 50,
        "down_factors": normal(5, 64),
        "down_outliers": ints([[7], [0], [39], [1], [20]]),
        "down_outlier_weights": normal(5, 4, 1, 32, dtype=np.float16),
        "up_bias": normal(5, 96),
        "down_bias": normal(5, 128),
        "choice_bias": None,
        "factors": normal(5),
        **NORM,
        "residual": normal(150, 100),
    },
    {"inner_size": 40, "top_k": 2, "activation": "silu", "epsilon": 1e-5, "centred": 1, "scale": 0.25},
)
KEPT_EXPERTS = replace(
    EXPERTS,
    inputs=EXPERTS.inputs
    | {
        "up_zeros": RANDOM.integers(256, size=(15, 2, 32), dtype=np.uint8),
        "down_zeros": RANDOM.integers(16, size=(5, 4, 1, 32), dtype=np.uint8),
    },
)
ANGLES = normal(160, 4)
# Three slots: 150 tokens from the start, an idle one, and 2 tokens after a past of 70.
ATTENTION = Node(
    "Attention",
    {
        "qkv": normal(152, 8 * 16),
        "keys": normal(3, 2, 170, 16, dtype=np.float16),
        "cached_values": normal(3, 2, 170, 16, dtype=np.float16),
        "last": ints([149, 0, 71]),
        "total": ints([150]),
        "widths": ints([150, 0, 2]),
        "spread": ints([range(2, 152), [0] * 150, [0, 1] + [0] * 148]),
        "gather": ints([300, 301, *range(150)]),
        "cos": np.cos(ANGLES),
        "sin": np.sin(ANGLES),
    },
    {"heads": 4, "scale": 0.4},
)
# The same pass over a pool of 8 blocks. The idle sequence's entries and the unused last one are never read.
BLOCK = 64
PAGED_ATTENTION = replace(
    ATTENTION,
    inputs=ATTENTION.inputs
    | {
        "keys": normal(1, 2, 8 * BLOCK, 16, dtype=np.float16),
        "cached_values": normal(1, 2, 8 * BLOCK, 16, dtype=np.float16),
        "sinks": normal(4),
        "table": ints([[6, 1, 2], [-1, -1, -1], [7, 4, 99]]),
    },
)
# The long sequence gets branches: within a span and across two, of other branches, and past its trunk's end.
BRANCH_PARENTS = [2, 64, 153, 154, 154, 156, 64, 150, 159, 160, 151, *range(162, 168)] + [70] * 20
TREE_ATTENTION = replace(
    PAGED_ATTENTION,
    inputs=PAGED_ATTENTION.inputs
    | {
        "qkv": normal(152 + len(BRANCH_PARENTS), 8 * 16),
        "gather": ints([300, 301, *range(150)] + [0] * len(BRANCH_PARENTS)),
        "parents": ints([-1, 0, -1, *range(2, 151), *BRANCH_PARENTS]),
    },
)


def layer_norm(x):
    centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    return centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-5) * NORM["weight"] + NORM["norm_bias"]


def dense(values):
    """The matrix [64, 100] that WEIGHTS with these codes stand for, as docs/kernel.md defines it."""
    codes, zero = values.swapaxes(1, 2), 128
    if values.shape[1] == 16:
        codes, zero = np.concatenate([codes & 15, codes >> 4], axis=-1), 8
    groups = (codes.reshape(64, 2, 64) - float(zero)) * WEIGHTS["scales"].swapaxes(1, 2).reshape(64, 2, 1)
    hadamard = (-1.0) ** np.bitwise_count(np.arange(64)[:, None] & np.arange(64)) / 8
    matrix = (groups @ hadamard).reshape(64, 128) * WEIGHTS["factors"]
    matrix[:, WEIGHTS["outliers"]] += WEIGHTS["outlier_weights"].swapaxes(1, 2).reshape(64, 2)
    return matrix[:, :100]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_float_product_with_everything_folded_in(dtype, activation):
    values = normal(2, 128, 32, dtype=dtype) / 4
    node = LINEAR.changed(**dict.fromkeys(WEIGHTS) | {"values": values}, activation=activation)
    y = layer_norm(node.inputs["x"]) @ values[:, :100] + node.inputs["bias"].reshape(2, 1, 32)
    expected = np.hstack(ACTIVATIONS[activation](y[..., :16]) * y[..., 16:])[:, :30] + node.inputs["residual"]
    np.testing.assert_allclose(node.run()[0], expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("values", [WEIGHTS["values"], WEIGHTS["values"][:, :16]], ids=["int8", "int4"])
def test_codes_stand_for_the_documented_matrix(values):
    matrix = dense(values)
    np.testing.assert_allclose(EMBEDDING.changed(values=values).run()[0], matrix[[0, 63, 17]], atol=1e-5)
    node = LINEAR.changed(values=values, bias=None, residual=None, output_size=64, gated=0, activation=None)
    expected = layer_norm(node.inputs["x"]) @ matrix.T
    assert np.std(node.run()[0] - expected) < 0.015 * np.std(expected)  # the activations have 8 bits


@pytest.mark.parametrize("values", [WEIGHTS["values"], WEIGHTS["values"][:, :16]], ids=["int8", "int4"])
def test_kept_codes_stand_for_the_documented_matrix(values):
    node = KEPT_LINEAR.changed(
        values=values, bias=None, residual=None, output_size=64, gated=0, activation=None
    )
    given, codes = node.inputs, values.swapaxes(1, 2)
    if values.shape[1] == 16:
        codes = np.concatenate([codes & 15, codes >> 4], axis=-1)
    zeros, scales = (given[name].swapaxes(1, 2).reshape(64, 4, 1) for name in ("zeros", "scales"))
    matrix = ((codes.reshape(64, 4, 32).astype(float) - zeros) * scales).reshape(64, 128) * given["factors"]
    x = layer_norm(given["x"])
    expected = x[:, given["order"]] @ matrix[:, :100].T
    expected += x[:, given["outliers"]] @ np.hstack(given["outlier_weights"])
    (whole,) = node.run()
    assert np.std(whole - expected) < 0.015 * np.std(expected)
    np.testing.assert_array_equal(node.changed(x=given["x"][69:]).run(threads=1)[0], whole[69:])


def test_a_row_depends_neither_on_its_neighbours_nor_on_the_threads():
    (whole,), x, residual = LINEAR.run(threads=3), LINEAR.inputs["x"].copy(), LINEAR.inputs["residual"]
    x[0, 5], x[1, 70] = np.nan, np.inf
    for rows in (slice(69, 70), slice(3, 11), slice(40, 70)):
        assert (LINEAR.changed(x=x[rows], residual=residual[rows]).run(threads=1)[0] == whole[rows]).all()
    (spoiled,) = LINEAR.changed(x=x, weight=None, norm_bias=None).run()
    assert np.isnan(spoiled[:2]).all() and np.isfinite(spoiled[2:]).all()


def test_experts_give_the_sum_of_each_chosen_ones_linear_layers():
    given, (mixed,) = EXPERTS.inputs, EXPERTS.run()
    weights = np.exp(given["logits"]) / np.exp(given["logits"]).sum(axis=1, keepdims=True)
    weights *= (weights >= np.sort(weights)[:, -2:-1]) * given["factors"]
    expected = given["residual"].astype(float)
    for expert in range(5):
        up, down = ([given[name] for name in given if name.startswith(side)] for side in ("up", "down"))
        up = [array[3 * expert : 3 * expert + 3] if array.ndim > 1 else array for array in up[:5]]
        up = dict(zip(WEIGHTS, up, strict=True)) | {"bias": given["up_bias"][expert]}
        (inner,) = LINEAR.changed(x=given["x"], **up, residual=None, output_size=40).run()
        down = {name: array[expert] for name, array in zip([*WEIGHTS, "bias"], down, strict=True)}
        bare = dict.fromkeys([*NORM, "residual", "activation", "gated"])
        (result,) = LINEAR.changed(x=inner, **down, **bare, output_size=100).run()
        expected += 0.25 * weights[:, expert, None] * result
    np.testing.assert_allclose(mixed, expected, rtol=1e-5, atol=1e-4)


def test_an_expert_without_a_gate_is_a_plain_mlp():
    up, down, x = normal(10, 128, 32) / 8, normal(5, 4, 64, 32) / 8, EXPERTS.inputs["x"]
    given = dict.fromkeys(list(EXPERTS.inputs)[2:]) | {"up": up, "down": down}
    (y,) = EXPERTS.changed(**given, ungated=1, activation="relu2", top_k=1, normalized=1, scale=None).run()
    for token, expert in enumerate(EXPERTS.inputs["logits"].argmax(axis=1)):
        inner = np.maximum(x[token] @ np.hstack(up[2 * expert : 2 * expert + 2])[:100, :40], 0) ** 2
        np.testing.assert_allclose(y[token], inner @ np.hstack(down[expert])[:40, :100], atol=1e-4)


def test_a_token_among_experts_depends_neither_on_its_neighbours_nor_on_the_threads():
    (whole,), by_token = EXPERTS.run(threads=3), {n: EXPERTS.inputs[n] for n in ("x", "logits", "residual")}
    for rows in (slice(149, 150), slice(3, 11), slice(40, 120)):
        part = EXPERTS.changed(**{name: array[rows] for name, array in by_token.items()})
        np.testing.assert_array_equal(part.run(threads=1)[0], whole[rows])
    logits = by_token["logits"].copy()
    logits[0], logits[1, 2], logits[2, 4], logits[3] = np.nan, -np.nan, np.inf, -np.inf
    (spoiled,) = EXPERTS.changed(logits=logits).run()
    assert np.isnan(spoiled[:4]).all() and (spoiled[4:] == whole[4:]).all()


def test_a_tie_goes_to_the_lowest_expert():
    tied, apart = (np.tile(np.float32([0, 1, 1, last, 0]), (150, 1)) for last in (1, 0))
    node = EXPERTS.changed(sigmoid=1)
    np.testing.assert_array_equal(node.changed(logits=tied).run()[0], node.changed(logits=apart).run()[0])


def test_a_norm():
    np.testing.assert_allclose(NORMALIZE.run()[0], layer_norm(NORMALIZE.inputs["x"]), atol=1e-5)


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (70, None), (5, 2.0)])
def test_attention_over_several_spans(window, softcap):
    cache = np.full((3, 2, 170, 16), np.nan, np.float32)  # what lies past a sequence's end must not count
    node = ATTENTION.changed(keys=cache, cached_values=cache, window=window, softcap=softcap)
    query, key, value = np.split(
        node.inputs["qkv"][2:].reshape(150, 8, 16).swapaxes(0, 1).astype(float), [4, 6]
    )
    for x in (query, key):
        turned = (x[..., :4] + 1j * x[..., 4:8]) * np.exp(1j * ANGLES[:150])
        x[..., :4], x[..., 4:8] = turned.real, turned.imag
    scores = 0.4 * query @ key.repeat(2, axis=0).swapaxes(1, 2)
    age = np.arange(150)[:, None] - np.arange(150)
    weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores) * (
        (age >= 0) & (age < (window or 150))
    )
    expected = weights / weights.sum(axis=2, keepdims=True) @ value.repeat(2, axis=0)
    y, keys, _ = node.run()
    np.testing.assert_allclose(y[2:], expected.swapaxes(0, 1).reshape(150, 64), atol=1e-5)
    assert np.isnan(keys[1]).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "options", [{}, {"window": 70}, {"window": 2, "softcap": 2.0}, {"chunk": 32}], ids=str
)
def test_a_branch_gets_the_bits_of_a_chain_and_touches_only_the_scratch_block(dtype, options):
    caches = {name: TREE_ATTENTION.inputs[name].astype(dtype) for name in ("keys", "cached_values")}
    assert_branches_are_as_chains(TREE_ATTENTION.changed(**caches, **options))


def assert_branches_are_as_chains(node):
    qkv, parents = node.inputs["qkv"], node.inputs["parents"]
    y, *presents = node.run()

    def as_chain(leaf):
        path = [leaf]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        size = len(path)
        results = node.changed(
            qkv=qkv[[0, 1, *path]],
            last=ints([size - 1, 0, 71]),
            widths=ints([size, 0, 2]),
            spread=ints([range(2, 162), [0] * 160, [0, 1] + [0] * 158]),
            gather=ints([320, 321, *range(size)]),
            parents=None,
        ).run()
        np.testing.assert_array_equal(y[[0, 1, *path]], results[0])
        return results[1:]

    for with_branches, without in zip(presents, as_chain(151), strict=True):
        np.testing.assert_array_equal(with_branches[:, :, BLOCK:], without[:, :, BLOCK:])
    for leaf in (152, 155, 157, 158, 161, 168, len(qkv) - 1):
        as_chain(leaf)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("options", [{}, {"window": 70}, {"chunk": 50}, {"bidirectional": 1}], ids=str)
def test_a_block_table_gives_the_bits_of_a_contiguous_cache(dtype, options):
    used = [(0, 0, 6), (0, 1, 1), (0, 2, 2), (2, 0, 7), (2, 1, 4)]  # the sequence, its index, the block

    def pool(cache):
        blocks = np.full((1, 2, 8, BLOCK, 16), np.nan, dtype)
        for slot, index, block in used:
            blocks[0, :, block] = cache[slot, :, index * BLOCK : (index + 1) * BLOCK]
        return blocks.reshape(1, 2, 8 * BLOCK, 16)

    caches = {name: normal(3, 2, 3 * BLOCK, 16, dtype=dtype) for name in ("keys", "cached_values")}
    y, *presents = ATTENTION.changed(**caches, **options).run()
    pools = {name: pool(cache) for name, cache in caches.items()}
    paged = PAGED_ATTENTION.changed(**pools, **options, sinks=None).run()
    assert np.isfinite(y).all()
    for found, expected in zip(paged, [y, *map(pool, presents)], strict=True):
        np.testing.assert_array_equal(found, expected)


def test_an_overflowing_draft_token_leaves_the_tokens_before_it_alone():
    qkv = ATTENTION.inputs["qkv"].copy()
    qkv[[1, 151]] = 1e30
    clean, spoiled = ATTENTION.run()[0], ATTENTION.changed(qkv=qkv).run()[0]
    assert np.flatnonzero((clean != spoiled).any(axis=1)).tolist() == [1, 151]


@pytest.mark.parametrize("size", [1, 63, 259, 5000])
def test_the_largest_logits_come_in_order_and_ties_go_to_the_lowest_id(size):
    logits = (4 * normal(3, size)).round() + np.float32(0)  # which makes -0 into 0
    logits[0, 1::2] = -np.inf
    top, ids, denominator = LOGITS.changed(logits=logits).run()
    assert (ids == np.argsort(-logits, kind="stable")[:, :64]).all()
    assert (top == np.take_along_axis(logits, ids, axis=1)).all()
    terms = np.exp((logits - top[:, :1]) * LOGITS.inputs["inverse_temperature"], dtype=float)
    np.testing.assert_allclose(denominator[:, 0], terms.sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("position", [0, 100, 258])
def test_one_bad_logit_makes_the_denominator_nan(poison, position):
    logits = LOGITS.inputs["logits"].copy()
    logits[1, position] = poison
    assert np.isnan(LOGITS.changed(logits=logits).run()[2][:, 0]).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("node", "changes", "complaint"),
    [
        (LINEAR, {"x": normal(70, 129)}, "weights do not fit the inputs"),
        (LINEAR, {"x": normal(100)}, "no matrix"),
        (LINEAR, {"values": WEIGHTS["values"].astype(np.int8)}, "weights do not fit the inputs"),
        (LINEAR, {"scales": None}, "scales do not fit"),
        (LINEAR, {"scales": normal(2, 4, 32, dtype=np.float16)}, "size of group"),
        (LINEAR, {"factors": normal(100)}, "factors do not fit"),
        (LINEAR, {"outliers": ints([3, 100])}, "no input"),
        (LINEAR, {"outliers": ints([0] * 65)}, "too many outliers"),
        (LINEAR, {"outlier_weights": None}, "outliers' weights"),
        (LINEAR, {"weight": normal(99)}, "norm does not fit"),
        (LINEAR, {"bias": normal(60)}, "bias does not fit"),
        (LINEAR, {"residual": normal(1, 30)}, "residual does not fit"),
        (LINEAR, {"output_size": 33}, "do not fit the outputs"),
        (LINEAR, {"activation": "a name longer than any buffer for it"}, "unknown activation"),
        (KEPT_LINEAR, {"zeros": np.zeros((2, 2, 32), np.uint8)}, "zero points do not fit"),
        (KEPT_LINEAR, {"values": normal(2, 128, 32)}, "floats have no zero points"),
        (KEPT_LINEAR, {"order": ints(range(99))}, "order does not fit"),
        (KEPT_LINEAR, {"order": ints(range(1, 101))}, "names no input"),
        (KEPT_LINEAR, {"order": ints(range(-1, 99))}, "names no input"),
        (KEPT_EXPERTS, {"up_zeros": np.zeros((3, 2, 32), np.uint8)}, "zero points do not fit"),
        (KEPT_EXPERTS, {"down_zeros": np.zeros((4, 4, 1, 32), np.uint8)}, "do not fit the experts"),
        (EXPERTS, {"logits": normal(149, 5)}, "logits do not fit"),
        (EXPERTS, {"logits": normal(150, 1025)}, "too many experts"),
        (EXPERTS, {"top_k": 6}, "top_k does not fit"),
        (EXPERTS, {"choice_bias": normal(4)}, "bias or factors do not fit"),
        (EXPERTS, {"inner_size": 49}, "up projections do not fit"),
        (EXPERTS, {"down": None}, "weights do not fit the inputs"),
        (EXPERTS, {"down_factors": normal(4, 64)}, "weights do not fit the experts"),
        (EXPERTS, {"down_outliers": ints([[0], [0], [0], [0], [40]])}, "no input"),
        (EXPERTS, {"down_bias": normal(5, 100)}, "bias does not fit"),
        (EXPERTS, {"residual": normal(150, 99)}, "residual does not fit"),
        (EMBEDDING, {"ids": ints([64])}, "outside the table"),
        (EMBEDDING, {"ids": ints([-1])}, "outside the table"),
        (LOGITS, {"inverse_temperature": normal(2, 1)}, "temperatures do not fit"),
        (ATTENTION, {"heads": 3}, "heads do not fit"),
        (ATTENTION, {"heads": 6}, "projection does not fit"),
        (ATTENTION, {"cached_values": normal(3, 2, 169, 16, dtype=np.float16)}, "no cache"),
        (ATTENTION, {"last": ints([160, 0, 71]), "cos": None, "sin": None}, "does not fit the cache"),
        (ATTENTION, {"last": ints([148, 0, 71])}, "does not fit the cache"),
        (ATTENTION, {"cos": normal(100, 4), "sin": normal(100, 4)}, "does not fit the cache"),
        (ATTENTION, {"sin": None}, "rotary tables"),
        (ATTENTION, {"widths": ints([150, 0, 1])}, "do not add up"),
        (ATTENTION, {"gather": ints(range(151))}, "cells do not fit"),
        (ATTENTION, {"gather": ints(range(152))}, "do not name each other"),
        (ATTENTION, {"spread": ints([[152] * 150] * 3)}, "out of range"),
        (PAGED_ATTENTION, {"table": ints([[6, 1, 8], [0, 0, 0], [7, 4, 0]])}, "block is out of range"),
        (PAGED_ATTENTION, {"table": ints([[6, 1, 2], [0, 0, 0], [-1, 4, 0]])}, "block is out of range"),
        (PAGED_ATTENTION, {"table": ints([[6, 1], [0, 0], [7, 4]])}, "row does not fit the cache"),
        (PAGED_ATTENTION, {"table": ints([[6, 1, 2], [7, 4, 0]])}, "lengths do not fit"),
        (PAGED_ATTENTION, {"table": ints([6, 1, 2])}, "block table does not fit"),
        (TREE_ATTENTION, {"parents": ints([-1] * 152)}, "parents do not fit"),
        (TREE_ATTENTION, {"parents": ints([-1] * 152 + [152] * 37)}, "no earlier token"),
        (TREE_ATTENTION, {"parents": ints([-1] * 152 + [1] * 37)}, "no earlier token"),
        (TREE_ATTENTION, {"parents": ints([-1] * 152 + list(range(151, 188)))}, "branch does not fit"),
        (TREE_ATTENTION, {"bidirectional": 1}, "has branches"),
        (
            TREE_ATTENTION,
            {
                "qkv": normal(217, 128),
                "gather": ints([300, 301, *range(215)]),
                "parents": ints([-1] * 152 + [2] * 65),
            },
            "do not fit a block",
        ),
        (
            PAGED_ATTENTION,
            {name: ATTENTION.inputs[name] for name in ("keys", "cached_values")},
            "block table does not fit",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_node_is_refused(node, changes, complaint):
    with pytest.raises(REFUSALS, match=rf"specdec\.{node.kind}: .*{complaint}"):
        node.changed(**changes).run()


def damaged(value, chance):
    if isinstance(value, np.ndarray):
        axis, wild = chance.randrange(value.ndim), value.copy()
        wild.flat[chance.randrange(value.size)] = (
            chance.choice([-1, 200, 2**31 - 1, -(2**31)]) if value.dtype == np.int32 else 0
        )
        shorter, longer = np.delete(value, 0, axis), value.repeat(2, axis)
        other_type = value.astype(chance.choice([np.uint8, np.float16, np.int64]), casting="unsafe")
        return chance.choice(
            [None, shorter, longer, wild, wild, value[None], np.asarray(value[0]), value[:0], other_type]
        )
    return chance.choice([None, 0, -1, 1, 2, 31, 2**31, 2**63 - 1, -(2**63), math.nan, "x"])


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize(
    "node",
    [
        LINEAR,
        EMBEDDING,
        NORMALIZE,
        LOGITS,
        ATTENTION,
        pytest.param(TREE_ATTENTION, id="paged"),
        EXPERTS,
        pytest.param(KEPT_LINEAR, id="kept"),
    ],
    ids=lambda node: node.kind,
)
def test_random_damage_ends_in_a_result_or_an_error(node):
    assert_damage_is_survived(node)


def assert_damage_is_survived(node):
    chance, parts, results = random.Random(0), node.inputs | node.attributes, 0
    parts |= {"window": 9} if node.kind == "Attention" else {}
    parts |= {"choice_bias": normal(5)} if node is EXPERTS else {}
    for _ in range(200):
        changes = {
            name: damaged(parts[name], chance) for name in chance.sample(list(parts), chance.randint(1, 2))
        }
        with contextlib.suppress(*REFUSALS):
            node.changed(**changes).run()
            results += 1
    assert 0 < results < 150
