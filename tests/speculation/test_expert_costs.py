"""The cost of verifying with a mixture of experts, where each further token wakes more of them."""

import numpy as np
import pytest

from scripted import ScriptedModel, random_logits
from specdec.speculation.calibration import calibrate
from specdec.speculation.costs import TargetCost
from specdec.speculation.planner import Planner

WIDTHS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 32, 64])


def seconds(width, different, share):
    """A pass of `width` tokens that choose their experts as so many different ones would."""
    woken = (1 - (1 - share) ** different) / share
    return 0.01 * (0.3 + 0.7 * woken + 0.02 * width)


class Mixture(ScriptedModel):
    def run(self, batch):
        self.cost = lambda width, _: seconds(width, len(set(batch.tokens)), self.share)
        return super().run(batch)


@pytest.mark.parametrize("share", [1 / 4, 1 / 16])
def test_the_curve_is_concave_from_the_load_on(share):
    target = Mixture(random_logits(64, 0), 64, share=share)
    planner = Planner(target.padded, target.max_batch_tokens)
    calibrate(planner, target, None, target.clock, share)
    curve = np.array(planner.target_cost.curve(1, 0, 64))
    assert curve[WIDTHS] == pytest.approx(seconds(WIDTHS, WIDTHS, share), rel=0.15)
    slopes = np.diff(curve[[1, 4, 8, 16, 64]]) / [3, 4, 8, 48]
    assert (np.diff(slopes) < 0).all()


def test_the_curve_follows_tokens_that_choose_alike():
    cost, random = TargetCost(1 / 4), np.random.default_rng(0)
    for width in (1, 3, 8, 24):
        cost.observe(width, 1, 0, seconds(width, width, 1 / 4))
    for width in random.choice([1, 1, 1, 2, 5, 9], 100):
        cost.observe(width, 1, 0, seconds(width, 0.5 + width / 2, 1 / 4) * random.lognormal(0, 0.05))
    expected = seconds(WIDTHS, 0.5 + WIDTHS / 2, 1 / 4)
    assert np.array(cost.curve(1, 0, 64))[WIDTHS] == pytest.approx(expected, rel=0.15)
