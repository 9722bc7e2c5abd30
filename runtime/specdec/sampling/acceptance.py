"""Rejection sampling (Leviathan et al. 2023; Chen et al. 2023): the step that keeps the output exact."""

import numpy as np

from specdec.sampling.distribution import Distribution, RandomGenerator


def accepts(guess: int, p: Distribution, q: Distribution, rng: RandomGenerator) -> bool:
    """Keep a guess drawn from q with probability min(1, p / q).

    A token x then comes out this way with probability min(p(x), q(x)).
    """
    return rng.succeeds(min(1.0, p.probability(guess) / q.probability(guess)))


def residual(p: Distribution, q: Distribution) -> Distribution:
    """max(p - q, 0), normalised: what each token still lacks of p, and so what follows a rejection."""
    places = np.minimum(p.ids.searchsorted(q.ids), len(p.ids) - 1)
    shared = p.ids[places] == q.ids
    weights = p.probabilities.copy()
    weights[places[shared]] -= q.probabilities[shared]
    np.maximum(weights, 0.0, out=weights)
    total = weights.sum()
    # Nothing is left only where p equals q, and then only rounding could have rejected the guess.
    return Distribution(p.ids, weights / total) if total > 0 else p


def resolve(guess: int, p: Distribution, q: Distribution, rng: RandomGenerator) -> int:
    """A sample of p that equals `guess` as often as can be. After a rejection it never does."""
    return guess if accepts(guess, p, q, rng) else residual(p, q).draw(rng)
