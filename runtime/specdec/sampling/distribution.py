"""A distribution over tokens, and the two ways to draw from one."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from specdec.model import Floats, Ids


class RandomGenerator(Protocol):
    """A request's own randomness. The exactness tests put in one that walks every branch."""

    def succeeds(self, probability: float) -> bool: ...

    def pick(self, weights: Floats) -> int:
        """An index, in proportion to `weights`."""


class NumpyGenerator:
    def __init__(self, generator: np.random.Generator | None = None) -> None:
        self._generator = generator or np.random.default_rng()

    def succeeds(self, probability: float) -> bool:
        return self._generator.random() < probability

    def pick(self, weights: Floats) -> int:
        cumulative = weights.cumsum()
        # A point in (0, total], so that a weight of zero is never picked, not even at the ends.
        return int(cumulative.searchsorted((1.0 - self._generator.random()) * cumulative[-1]))


class Distribution(NamedTuple):
    """The tokens that survive sampling's filters."""

    ids: Ids  # rising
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
    """Gumbel-max as a race: the token with the largest result is a sample of `distribution`.

    Each probability is divided by exponential noise that depends on the arguments and the token id alone.
    So a position's winner is the same whichever round reaches it, and a draft with a distribution near the
    target's mostly has the same winner.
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
