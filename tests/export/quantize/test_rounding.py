"""The rotated integer matmuls: exact before rounding, and better than plain rounding after it."""

import numpy as np
import pytest

from specdec_export.quantize.blocks import round_to_blocks
from specdec_export.quantize.conditioning import GROUP, Conditioner, rotation
from specdec_export.quantize.rounding import round_to_nearest, round_with_gptq

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(96, 256)).astype(np.float32)
LOUDNESS = np.where(np.arange(256) % 50 == 3, 300, RANDOM.lognormal(size=256))
SEEN, UNSEEN = (RANDOM.normal(size=(2, 200, 256)) * LOUDNESS).astype(np.float32)


def by_row(matrix):
    step = np.abs(matrix).max(axis=1, keepdims=True) / 127
    return np.rint(matrix / step) * step


def conditioned_product(rounding):
    fitted = Conditioner.fit(WEIGHT, SEEN)
    rotated = ((UNSEEN * fitted.factors).reshape(-1, GROUP) @ rotation()).reshape(UNSEEN.shape)
    aside = UNSEEN[:, fitted.outliers] @ WEIGHT[:, fitted.outliers].T
    return rounding(rotated) @ rounding(fitted.condition(WEIGHT)).T + aside


def test_conditioning_leaves_the_product_as_it_is():
    np.testing.assert_allclose(conditioned_product(lambda matrix: matrix), UNSEEN @ WEIGHT.T, atol=2e-3)


def test_conditioning_removes_most_of_the_error_of_one_scale_a_row():
    exact = UNSEEN @ WEIGHT.T
    assert (
        np.std(conditioned_product(by_row) - exact) < np.std(by_row(UNSEEN) @ by_row(WEIGHT).T - exact) / 20
    )


def test_gptq_beats_rounding_to_nearest_on_unseen_inputs_that_are_correlated():
    random = np.random.default_rng(1)
    common = random.normal(size=(2, 200, 16)) @ random.normal(size=(16, 256))
    seen, unseen = (common + random.normal(size=common.shape)).astype(np.float32)
    weight = np.vstack([WEIGHT, np.zeros((1, 256), np.float32)])

    def error(rounded):
        restored = (rounded.codes - 8.0) * rounded.scales.repeat(64, axis=1)
        assert rounded.codes.max() == 15 and not restored[-1].any()
        return np.var(unseen @ (restored - weight).T)

    assert error(round_with_gptq(weight, seen, 4, 64, 0.9)) < error(round_to_nearest(weight, 4, 64, 0.9)) / 4


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.007), (4, 0.1)])
def test_blocks_come_back_near_their_weights_and_zeros_stay_zero(bits, bound):
    weight = np.vstack([WEIGHT, np.zeros((1, 256), np.float32)])
    codes, scales = round_to_blocks(weight, bits, 32)
    levels = codes if bits == 8 else np.stack([codes & 15, codes >> 4], axis=-1).reshape(97, 8, 32)
    restored = ((levels - 2.0 ** (bits - 1)) * scales[..., None]).reshape(weight.shape)
    assert np.std(restored - weight) < bound and not restored[-1].any()
