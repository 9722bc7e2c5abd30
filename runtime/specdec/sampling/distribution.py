"""A distribution over tokens, and the two ways to draw from one."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from specdec.model import Floats, Ids


class RandomGenerator(Protocol):
    """A request's own source of randomness. The exactness tests substitute one that walks every branch."""

    def succeeds(self, probability: float) -> bool: ...

    def pick(self, weights: Floats) -> int:
        """Return a random index, with probability in proportion to `weights`."""


class NumpyGenerator:
    """The `RandomGenerator` that requests use, backed by NumPy."""

    def __init__(self, generator: np.random.Generator | None = None) -> None:
        self._generator = generator or np.random.default_rng()

    def succeeds(self, probability: float) -> bool:
        return self._generator.random() < probability

    def pick(self, weights: Floats) -> int:
        cumulative = weights.cumsum()
        # The point lies in (0, total], so that a weight of zero is never picked, not even at the ends.
        return int(cumulative.searchsorted((1.0 - self._generator.random()) * cumulative[-1]))


class Distribution(NamedTuple):
    """The tokens that sampling's filters keep, and their probabilities."""

    ids: Ids  # in rising order
    probabilities: Floats  # float64; they sum to 1

    @classmethod
    def point(cls, token: int) -> "Distribution":
        return cls(np.array([token]), np.ones(1))

    def probability(self, token: int) -> float:
        index = self.ids.searchsorted(token)
        return float(self.probabilities[index]) if index < len(self.ids) and self.ids[index] == token else 0.0

    def draw(self, rng: RandomGenerator) -> int:
        return int(self.ids[rng.pick(self.probabilities)])


_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def gumbel_max(distribution: Distribution, seed: int, choice: int, position: int) -> Floats:
    """Return the Gumbel-max scores: the token with the largest is a sample of `distribution`.

    Each probability is divided by exponential noise, which ranks tokens as adding Gumbel noise to their
    logits does. The noise depends only on the seed, the choice, the position and the token id. So a position
    gives the same token whichever round reaches it, and a draft model whose distribution is near the target's
    mostly picks that token too.
    """
    key = 0
    for counter in (seed, choice, position):
        key = _scramble((key + _GOLDEN + counter) & _MASK)
    bits = _scramble(distribution.ids.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(key))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52  # strictly between 0 and 1
    result: Floats = distribution.probabilities / -np.log(uniform)
    return result


def _scramble(bits: Any) -> Any:
    """SplitMix64's output function, for a Python int or an array of uint64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB & _MASK
    return bits ^ (bits >> 31)
