"""Rejection sampling (Leviathan et al. 2023; Chen et al. 2023): the step that keeps the output exact."""

import numpy as np

from specdec.sampling.distribution import Distribution, RandomGenerator


def accepts(draft_token: int, p: Distribution, q: Distribution, rng: RandomGenerator) -> bool:
    """Accept a draft token drawn from q with probability min(1, p / q).

    A token x then comes out this way with probability min(p(x), q(x)).
    """
    return rng.succeeds(min(1.0, p.probability(draft_token) / q.probability(draft_token)))


def residual(p: Distribution, q: Distribution) -> Distribution:
    """Return max(p - q, 0), normalised. Drawing from it after a rejection makes the output follow p."""
    places = np.minimum(p.ids.searchsorted(q.ids), len(p.ids) - 1)
    shared = p.ids[places] == q.ids
    weights = p.probabilities.copy()
    weights[places[shared]] -= q.probabilities[shared]
    np.maximum(weights, 0.0, out=weights)
    total = weights.sum()
    # The total is 0 only where p equals q, and then only rounding could have caused the rejection.
    return Distribution(p.ids, weights / total) if total > 0 else p
