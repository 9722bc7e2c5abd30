"""Mamba-2 against NumPy, and the recurrent operators with damaged inputs. tests/backend has whole layers."""

import contextlib
import random

import numpy as np
import pytest

from kernel.test_operators import ACTIVATIONS, REFUSALS, Node, damaged, ints, normal

# Two slots with three rows of history each, and three tokens: row 9 is the neutral one.
RUN = {
    "x": normal(3, 68),
    "history": normal(2, 3, 68),
    "weight": normal(2, 40),
    "bias": normal(40),
    "history_index": ints([[0, 6, 7], [8, 4, 5]]),
    "run_index": ints([0, 6, 7, 4, 5, 8, 9, 9]),
    "run_offsets": ints([0, 8]),
}
RULE = {
    "matrix": normal(2, 2, 12, 8),
    "a_log": normal(2),
    "dt_bias": normal(2),
    "settled_index": ints([1, 4, 7]),
    "settled_offsets": ints([0, 1, 3]),
    "open_index": ints([2, 5]),
    "open_offsets": ints([0, 1, 2]),
    "result_index": ints([0, 3, 4]),
}
MAMBA = Node("Mamba", RUN | RULE | {"skip": normal(2), "step_limits": np.float32([0.3, 1.2])}, {}).changed(
    x=normal(3, 66), history=normal(2, 3, 66)
)
NODES = [
    Node("Convolve", RUN | {"token_index": ints([1, 2, 5])}, {}),
    Node("DeltaNet", RUN | RULE, {}),
    MAMBA,
]


@pytest.mark.parametrize(("heads", "groups", "size", "state_size"), [(6, 2, 40, 12), (4, 2, 128, 256)])
def test_mamba_scans_and_keeps_only_the_settled_positions(heads, groups, size, state_size):
    """One slot, with an empty state and five tokens, of which three are settled."""
    keys, values = groups * state_size, heads * size
    channels = 2 * keys + values
    node = MAMBA.changed(
        x=normal(5, channels + values + heads),
        history=normal(1, 3, channels + values + heads),
        weight=normal(4, channels) / 2,
        bias=normal(channels),
        history_index=ints([[5, 6, 7]]),
        run_index=ints(range(8)),
        matrix=np.zeros((1, heads, size, state_size), np.float32),
        **{name: normal(heads) for name in ("a_log", "dt_bias", "skip")},
        settled_index=ints([3, 4, 5]),
        settled_offsets=ints([0, 3]),
        open_index=ints([6, 7]),
        open_offsets=ints([0, 2]),
    )
    given, silu = node.inputs, ACTIVATIONS["silu"]
    y, gate, history, matrix = node.run()
    rows, state = np.concatenate([given["history"][0], given["x"]]).astype(float), 0
    for token in range(5):
        mixed = silu((rows[token : token + 4, :channels] * given["weight"]).sum(axis=0) + given["bias"])
        c, b = mixed[: 2 * keys].reshape(2, groups, state_size).repeat(heads // groups, axis=1)
        x = mixed[2 * keys :].reshape(heads, size)
        step = np.logaddexp(0, rows[token + 3, -heads:] + given["dt_bias"]).clip(0.3, 1.2)
        decay = np.exp(-np.exp(given["a_log"]) * step)
        state = decay[:, None, None] * state + np.einsum("h,hp,hn->hpn", step, x, b)
        expected = np.einsum("hpn,hn->hp", state, c) + given["skip"][:, None] * x
        np.testing.assert_allclose(y.reshape(5, heads, size)[token], expected, rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose(gate.reshape(5, -1), silu(given["x"][:, channels:-heads]), atol=1e-5)
    np.testing.assert_array_equal(history[0], given["x"][2:])
    replay = node.changed(matrix=matrix, settled_offsets=ints([0, 0]))
    np.testing.assert_array_equal(replay.run(threads=1)[0][3 * heads :], y[3 * heads :])


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("node", NODES, ids=lambda node: node.kind)
def test_random_damage_ends_in_a_result_or_an_error(node):
    node.run()
    chance, results = random.Random(0), 0
    for name in chance.choices(list(node.inputs), k=200):
        with contextlib.suppress(*REFUSALS):
            node.changed(**{name: damaged(node.inputs[name], chance)}).run()
            results += 1
    assert 0 < results < 100
