"""The operator ReduceLogits."""

import numpy as np
import pytest

from cuda import reference
from cuda.nodes import Node, assert_same_bits, generator, normal
from specdec.backend.kernels.cuda.call import Refusal


def reduction(logits, inverse_temperature=0.7):
    inverse_temperatures = np.broadcast_to(np.float32(inverse_temperature), len(logits))[:, None]
    inputs = {"logits": np.float32(logits), "inverse_temperature": inverse_temperatures}
    return Node("ReduceLogits", "float16", inputs, {})


def check(machine, node):
    top, ids, mass = results = node.run(machine)
    expected_top, expected_ids, expected_mass = node.expected(reference.reduce_logits)
    np.testing.assert_array_equal(ids, expected_ids, strict=True)
    np.testing.assert_array_equal(top, expected_top)
    np.testing.assert_allclose(mass, expected_mass, rtol=1e-5)
    return results


@pytest.mark.parametrize("size", [1, 5, 63, 64, 65, 257, 4096, 4097, 20_011, 262_208])
def test_a_row_has_the_same_bits_alone_and_in_either_order(machine, size):
    logits = normal(generator(), "float32", 1 + (size < 100_000), size, spread=4)
    logits[-1, -1] = 17  # the very last is among the largest
    together = check(machine, reduction(logits, [3, 0.5][-len(logits) :]))
    alone = reduction(logits[-1:], 0.5).run(machine, backwards=True)
    for first, second in zip(together, alone, strict=True):
        assert_same_bits(first[-1:], second)


SIZE = 8300
_IDS = np.arange(SIZE)
ROWS = {
    "all equal": np.full(SIZE, -3),
    "many ties": generator().integers(-90, 90, SIZE),
    "rising": _IDS / 100,
    "falling": -_IDS / 100,
    "zeros of both signs": np.where(_IDS % 3, 0.0, -0.0),
    "the largest in few threads": np.where(_IDS % 256 < 3, 9, 0) + np.sin(_IDS),
    "a whole chunk at minus infinity": np.where(_IDS < 8200, -np.inf, np.sin(_IDS)),
    "three finite": np.where(_IDS % 4000 == 7, -1e4, -np.inf),
    "far apart": np.where(_IDS % 2, 1e38, -1e38),
}


@pytest.mark.parametrize("row", ROWS)
def test_hard_rows(machine, row):
    check(machine, reduction([ROWS[row]]))


def test_the_lowest_and_the_highest_temperature(machine):
    logits = np.stack([ROWS["many ties"], ROWS["a whole chunk at minus infinity"]] * 2)
    check(machine, reduction(logits, [3.4028234e38, 3.4028234e38, 1e-30, 1e-30]))


@pytest.mark.parametrize("place", [0, 5000, SIZE - 1])
def test_a_row_with_nan_or_infinity_has_no_denominator_and_spoils_no_other(machine, place):
    logits = normal(generator(), "float32", 6, SIZE)
    logits[1:4, place] = np.nan, -np.nan, np.inf
    logits[4] = np.uint32(0xFFFFFFFF).view(np.float32)
    logits[5] = -np.inf
    _, ids, mass = reduction(logits).run(machine)
    assert np.isnan(mass[:, 0]).tolist() == [False] + [True] * 5
    assert ids[3, 0] == place
    assert all(len(set(row)) == 64 and 0 <= row.min() <= row.max() < SIZE for row in ids)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"logits": np.ones((2, 9), np.float16)}, "logits is no tensor"),
        ({"logits": np.ones((2, 0), np.float32)}, "logits has the wrong shape"),
        ({"logits": np.ones((3, 9), np.float32)}, "inverse_temperature has the wrong shape"),
        ({"logits": np.ones((2, (1 << 20) + 1), np.float32)}, "too large"),
    ],
)
def test_what_does_not_fit_is_refused(changes, complaint):
    with pytest.raises(Refusal, match=complaint):
        reduction(np.ones((2, 9))).but(**changes).plan()
