"""A node's probability is learned from what all drafters say of its position."""

import numpy as np
import pytest

from specdec.speculation.acceptance_stats import AcceptanceRates, AcceptanceStats
from specdec.speculation.proposal import Offer

MODEL = Offer("draft", 1, 0, 0.5, probabilities={1: 0.6, 2: 0.3})
AGREES, DIFFERS = (Offer("lookup", token, "a match", 0.5) for token in (1, 2))
# The target's odds for token 1, token 2 and any other. The model is too sure of itself.
TRUTH = [
    ([MODEL], [0.3, 0.15, 0.55]),
    ([AGREES, MODEL], [0.72, 0.06, 0.22]),
    ([DIFFERS, MODEL], [0.17, 0.51, 0.32]),
]


def test_the_probabilities_become_the_targets_and_a_new_request_starts_from_them():
    rates, stats, random = AcceptanceRates(), AcceptanceStats("greedy"), np.random.default_rng(0)
    for offers, odds in TRUTH * 400:
        rates.estimate(stats, offers, None, 0.0).learn(1 + random.choice(3, p=odds))
    for request in (stats, AcceptanceStats("greedy")):
        for offers, odds in TRUTH:
            found = rates.estimate(request, offers, None, 0.0).probabilities
            assert [found[1], found[2]] == pytest.approx(odds[:2], abs=0.09)
    assert rates.estimate(AcceptanceStats("seeded"), [MODEL], None, 0.0).probabilities[1] > 0.5
