"""Latent attention's two operators against NumPy in fp64."""

import numpy as np
import pytest

from kernel.test_operators import (
    ANGLES,
    ATTENTION,
    REFUSALS,
    TREE_ATTENTION,
    Node,
    assert_branches_are_as_chains,
    assert_damage_is_survived,
    ints,
    normal,
)

HEAD_LINEAR = Node("HeadLinear", {"x": normal(70, 3 * 100), "weights": normal(3, 100, 41)}, {})


def with_latents(node, heads, rotary, latent, dtype):
    """The same pass, over a latent cache."""
    slots, _, capacity, _ = node.inputs["keys"].shape
    arrays = {
        "qkv": normal(len(node.inputs["qkv"]), (heads + 1) * (rotary + latent)),
        "keys": normal(slots, 1, capacity, rotary, dtype=dtype),
        "cached_values": normal(slots, 1, capacity, latent, dtype=dtype),
    }
    return node.changed(**arrays, heads=heads, latent=1, scale=latent**-0.5)


LATENT = with_latents(ATTENTION, 3, 8, 72, np.float32)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_each_head_meets_its_own_matrix(dtype):
    x, weights = HEAD_LINEAR.inputs["x"], HEAD_LINEAR.inputs["weights"].astype(dtype)
    (y,) = HEAD_LINEAR.changed(weights=weights).run()
    expected = np.einsum("thk,hkn->thn", x.reshape(70, 3, 100).astype(float), weights)
    np.testing.assert_allclose(y, expected.reshape(70, -1), atol=1e-4)
    np.testing.assert_array_equal(HEAD_LINEAR.changed(x=x[69:], weights=weights).run(threads=1)[0], y[69:])


@pytest.mark.parametrize(
    ("heads", "rotary", "latent"),
    [(3, 8, 72), pytest.param(128, 64, 512, marks=pytest.mark.long)],
    ids=["odd", "DeepSeek V3"],
)
def test_the_latent_vector_is_both_key_and_value(heads, rotary, latent):
    node = with_latents(ATTENTION, heads, rotary, latent, np.float32)
    # What lies past a sequence's end must not count.
    node = node.changed(**{name: node.inputs[name] * np.nan for name in ("keys", "cached_values")})
    pieces = np.split(node.inputs["qkv"][2:].astype(float), [(heads + 1) * rotary], axis=1)
    rotated, latents = (piece.reshape(150, heads + 1, -1) for piece in pieces)
    turned = (rotated[..., :4] + 1j * rotated[..., 4:8]) * np.exp(1j * ANGLES[:150, None])
    whole = np.concatenate([turned.real, turned.imag, rotated[..., 8:], latents], axis=-1)
    y, _, values = node.run()
    for token in (0, 31, 64, 149):
        weights = np.exp(whole[token, :heads] @ whole[: token + 1, heads].T * latent**-0.5)
        expected = weights / weights.sum(axis=1, keepdims=True) @ latents[: token + 1, heads]
        np.testing.assert_allclose(y[2 + token], expected.ravel(), atol=2e-5)
    np.testing.assert_array_equal(values[0, 0, :150], latents[:, heads])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_branch_gets_the_bits_of_a_chain(dtype):
    assert_branches_are_as_chains(with_latents(TREE_ATTENTION, 5, 8, 72, dtype).changed(sinks=None))


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        (LATENT.changed(latent=None), "no cache"),
        (ATTENTION.changed(latent=1), "one head"),
        (with_latents(ATTENTION, 3, 8, 513, np.float32), "too large"),
        (LATENT.changed(heads=4), "projection does not fit"),
        (HEAD_LINEAR.changed(x=normal(70, 299)), "do not fit the inputs"),
        (HEAD_LINEAR.changed(weights=ints(np.zeros((3, 100, 41)))), "matrix of floats"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.kind,
)
def test_a_misfit_is_refused(node, complaint):
    with pytest.raises(REFUSALS, match=complaint):
        node.run()


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
def test_random_damage_ends_in_a_result_or_an_error():
    assert_damage_is_survived(LATENT)
