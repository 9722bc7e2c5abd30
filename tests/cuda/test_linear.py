"""The operators Linear and Logits."""

from unittest import mock

import numpy as np
import pytest

from cuda import reference
from cuda.choices import BITS, WIDTHS, linear_schedules
from cuda.machines import CARDS
from cuda.nodes import (
    Node,
    assert_close,
    assert_same_bits,
    covering,
    generator,
    normal,
    random_matrix,
    typical_size,
)
from specdec.backend.kernels.cuda import tiles
from specdec.backend.kernels.cuda.call import FLOAT_TYPES, Refusal
from specdec.backend.kernels.cuda.tile import SLICES, UNIT


def linear(dtype="float16", bits=16, tokens=3, outputs=38, size=320, has="", block=32, **attributes):
    """`has` names the optional inputs, and may say "float32" or "padded"."""
    random, has = generator(dtype, bits, tokens, outputs, size, has), has.split()
    rows = 2 * outputs if attributes.get("gated") else outputs
    inputs = random_matrix(random, dtype, rows + 26 * ("padded" in has), size, bits, block)
    inputs["x"] = normal(random, dtype, tokens, size)
    if "norm" in has:
        inputs["x"] *= np.exp2(random.integers(-3, 4, (tokens, 1))).astype(dtype)
        inputs["norm_weight"] = weight = normal(random, dtype, size, spread=0.3, mean=1)
        attributes |= {"epsilon": 0.01, "largest_norm_weight": float(abs(weight).max())}
    if "factors" in has:
        inputs["factors"] = normal(random, dtype, size)
    if "outliers" in has:
        inputs["outliers"] = np.int32([size - 1, 0, 17, 5, 40])
        inputs["outlier_weights"] = normal(random, dtype, 5, outputs, spread=0.3)
    if "bias" in has:
        inputs["bias"] = normal(random, dtype, rows)
    if "residual" in has:
        inputs["residual"] = normal(random, dtype, tokens, outputs)
    return Node(
        "Logits" if "float32" in has else "Linear", dtype, inputs, {"output_size": outputs} | attributes
    )


def check(machine, node, backwards=False):
    y = node.run(machine, backwards)
    typical = None
    if node.attributes.get("gated"):  # the error of each factor is multiplied by the other
        factors = node.but(gated=0, activation="", scale=0.0, residual=None, output_size=2 * y.shape[1])
        gates, ups = np.split(factors.expected(reference.linear), 2, axis=1)
        typical = abs(gates) * typical_size(ups) + abs(ups) * typical_size(gates)
        typical *= abs(node.attributes.get("scale", 1))
    assert_close(y, node.expected(reference.linear), node.dtype, typical=typical)
    return y


def of_tokens(node, tokens):
    return node.but(**{name: node.inputs[name][tokens] for name in ("x", "residual") if name in node.inputs})


def scheduled(schedule):
    return mock.patch.object(tiles, "choose_schedule", lambda *_: schedule)


OPTIONS = {
    "plain": {},
    "odd": {"outputs": 37, "has": "bias residual"},
    "one output": {"outputs": 1, "size": 64, "has": "residual", "tokens": 8},
    "norm": {"has": "norm bias", "scale": 0.37},
    "gate": {"has": "norm bias residual", "gated": 1, "activation": "silu", "outputs": 21, "scale": -2.0},
    "gelu": {"activation": "gelu", "has": "bias"},
    "gelu_tanh": {"activation": "gelu_tanh", "gated": 1},
    "relu": {"activation": "relu", "has": "residual"},
    "head": {"has": "float32 padded factors outliers bias", "outputs": 67, "size": 384},
    "normed head": {"has": "float32 norm", "size": 2112},
}


@pytest.mark.parametrize(("dtype", "bits"), covering(FLOAT_TYPES, BITS))
@pytest.mark.parametrize("options", OPTIONS)
def test_each_option(machine, dtype, bits, options):
    check(machine, linear(dtype, bits, **OPTIONS[options]))


@pytest.mark.parametrize("options", OPTIONS)
def test_each_option_in_a_wide_pass(machine, options):
    node = linear(**OPTIONS[options] | {"tokens": 70})
    y = check(machine, node, backwards=True)
    assert_same_bits(of_tokens(node, slice(65, None)).run(machine), y[65:])


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 8), ("float16", 4)])
@pytest.mark.parametrize("block", [32, 64, 128, 256])
def test_each_size_of_block(machine, dtype, bits, block):
    """With three or six scales in a row, some rows start in the middle of a word."""
    check(machine, linear(dtype, bits, size=max(3 * block, 192), block=block))


@pytest.mark.parametrize(("dtype", "bits"), covering(FLOAT_TYPES, BITS))
def test_sums_are_in_float32_and_a_weight_is_rounded_once(machine, dtype, bits):
    node = linear(dtype, bits, size=1024, has="float32")
    weights = reference.matrix(node.inputs["values"], node.inputs.get("scales"), 1024).astype(dtype)
    assert_close(
        node.run(machine), node.but(values=weights, scales=None).expected(reference.linear), "float32", 64
    )


def each_kernel():
    """Each tile with each size of weights and each type. Of those, one for each tile is not `slow`."""
    cases = {}
    for bits in BITS:
        for schedule in linear_schedules(bits):
            name = f"{schedule.tile.name[5:-1].replace(', ', '.')}{'-inside' * schedule.scales_input}"
            cases.setdefault(name, []).extend((dtype, bits, schedule) for dtype in FLOAT_TYPES)
    for turn, (name, kinds) in enumerate(cases.items()):
        for index, (dtype, bits, schedule) in enumerate(kinds):
            marks = () if index == turn % len(kinds) else pytest.mark.long
            yield pytest.param(dtype, bits, schedule, id=f"{name}-{dtype}-{bits}", marks=marks)


@pytest.mark.parametrize(("dtype", "bits", "schedule"), list(each_kernel()))
def test_every_tile_gives_the_same_bits(machine, dtype, bits, schedule):
    """The last tile of the rows and of the tokens is partly empty, and every stage is used more than once."""
    tile = schedule.tile
    if tile.shared_bytes(bits) > machine.card.shared_bytes:
        pytest.skip("this card has too little shared memory")
    size = UNIT * (SLICES * tile.depth * (tile.stages + 1 if tile.split else 2) + 3)
    shape = {"tokens": tile.tokens + 3, "size": size}
    for options in (
        {"has": "float32 residual", "outputs": tile.rows + 5},
        {"has": "float32 norm bias", "outputs": tile.rows // 2 + 3, "gated": 1, "activation": "silu"},
    ):
        node = linear(dtype, bits, **shape, **options)
        with scheduled(schedule):
            y = check(machine, node, backwards="gated" in options)
        some = [0, tile.tokens // 2, tile.tokens - 1, tile.tokens + 2]
        assert_same_bits(of_tokens(node, some).run(machine), y[some])


@pytest.mark.parametrize(
    ("dtype", "bits"), [("float16", 16), pytest.param("bfloat16", 4, marks=pytest.mark.long)]
)
def test_a_token_has_the_same_bits_at_every_width_and_in_either_order(machine, dtype, bits):
    node = linear(dtype, bits, tokens=256, outputs=20, has="float32 norm residual")
    y = check(machine, node)
    for width in WIDTHS:
        assert_same_bits(of_tokens(node, slice(-width, None)).run(machine, backwards=True), y[-width:])


@pytest.mark.parametrize("tokens", [4, 40])
def test_a_token_that_is_not_finite_spoils_no_other(machine, tokens):
    node = linear(tokens=tokens, has="norm")
    x = node.inputs["x"].copy()
    x[1, 7], x[2, 300] = np.nan, np.inf
    y, others = node.but(x=x).run(machine), [0, *range(3, tokens)]
    assert np.isnan(y[1:3]).all()
    assert_same_bits(y[others], node.run(machine)[others])


@pytest.mark.parametrize("tokens", [4, 40])
@pytest.mark.parametrize(("x_size", "weight_size"), [(12000, 300), (0.02, 1), (1, 0.001)])
def test_a_norm_in_float16_takes_large_and_small_numbers(machine, tokens, x_size, weight_size):
    node = linear(tokens=tokens, has="norm")
    x = normal(generator(), "float16", tokens, 320, spread=x_size)
    weight = node.inputs["norm_weight"] * np.float16(weight_size)
    check(
        machine, node.but(x=x, norm_weight=weight, largest_norm_weight=float(abs(weight).max()), epsilon=1e-6)
    )


def test_an_outlier_that_is_no_column_reads_no_foreign_memory(machine):
    linear(has="outliers").but(outliers=np.int32([-1, 320, 2**31 - 1, -(2**31), 0])).run(machine)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: str(card.shared_bytes >> 10))
def test_every_tile_fits_the_shared_memory_of_the_gpu_that_it_is_chosen_for(card):
    for bits in BITS:
        assert (
            max(each.tile.shared_bytes(bits) for each in linear_schedules(bits, (card,))) <= card.shared_bytes
        )


def halves(*shape):
    return np.ones(shape, np.float16)


@pytest.mark.parametrize(
    ("options", "changes", "complaint"),
    [
        ({"size": 96}, {}, "no multiple of 64"),
        ({}, {"x": halves(3, 256)}, "values has the wrong shape"),
        ({}, {"x": halves(0, 320)}, "x has the wrong shape"),
        ({}, {"x": halves(1, 3, 320)}, "x is no tensor"),
        ({}, {"x": np.ones((3, 320), "bfloat16")}, "x is no tensor"),
        ({}, {"values": np.ones((38, 320), np.float32)}, "not floats of 16 bits"),
        ({}, {"output_size": 39}, "do not fit the outputs"),
        ({}, {"output_size": 0}, "do not fit the outputs"),
        ({}, {"gated": 1, "output_size": 18}, "do not fit the outputs"),
        ({}, {"activation": "swish"}, "unknown activation"),
        ({}, {"bias": halves(37)}, "bias has the wrong shape"),
        ({"gated": 1}, {"bias": halves(38)}, "bias has the wrong shape"),
        ({}, {"residual": halves(2, 38)}, "residual has the wrong shape"),
        ({}, {"factors": halves(256)}, "factors has the wrong shape"),
        ({"has": "norm"}, {"norm_weight": halves(256)}, "norm_weight has the wrong shape"),
        ({"has": "norm"}, {"norm_bias": halves(320)}, "a norm with a bias"),
        ({"has": "norm"}, {"largest_norm_weight": np.nan}, "no magnitude"),
        ({"has": "norm factors"}, {}, "do not go with a norm"),
        ({"has": "norm outliers"}, {}, "neither a gate nor a norm"),
        ({"has": "outliers"}, {"outliers": None}, "outliers is no tensor"),
        ({"has": "outliers"}, {"outlier_weights": halves(4, 38)}, "outlier_weights has the wrong shape"),
        ({"bits": 4}, {"scales": None}, "not floats of 16 bits"),
        ({"bits": 4}, {"scales": halves(38, 5)}, "scales has the wrong shape"),
        ({"bits": 4, "block": 16}, {}, "the blocks do not fit"),
        ({"bits": 2}, {}, "neither 8 bits nor 4"),
        ({"bits": 8, "block": 64, "outputs": 37}, {}, "scales is odd"),
    ],
)
def test_what_does_not_fit_is_refused(options, changes, complaint):
    with pytest.raises(Refusal, match=complaint):
        linear(**options).but(**changes).plan()
