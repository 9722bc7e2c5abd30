"""Sampling from the whole vocabulary, mostly without its logits.

A graph reports its top candidates and the softmax denominator. That gives p for each candidate, and the total
of all other tokens: the tail. So the row is needed only when a draw falls in the tail, or a guess lies there.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from specdec.model import Floats, Ids, Scores
from specdec.sampling import acceptance
from specdec.sampling.distribution import Distribution, RandomGenerator

_ALL = slice(None)
_TAIL = -1
"""The id under which the tail takes part in a draw, as if it were one token."""


class SplitDistribution:
    """softmax(logits / temperature) at one position."""

    def __init__(self, scores: Scores, index: int, temperature: float, vocab_size: int) -> None:
        self._scores, self._index, self._temperature = scores, index, temperature
        ids, logits = scores.top_ids[index], scores.top_logits[index]
        top, self._floor = float(logits[0]), float(logits[-1])
        above = logits > self._floor  # the last candidates might tie with tokens that were left out
        ids = ids[above]
        order = ids.argsort()
        denominator = float(scores.denominator[index])
        head = np.exp((logits[above][order].astype(np.float64) - top) / temperature) / denominator
        # The last candidate bounds the tail both ways, whatever the denominator's rounding.
        self._last = math.exp((self._floor - top) / temperature) / denominator
        tail = max(self._last, min(vocab_size * self._last, 1.0 - float(head.sum())))
        self._coarse = Distribution(np.append(_TAIL, ids[order]), np.append(tail, head))

    def probability(self, token: int) -> float:
        return self._coarse.probability(token) or (self._last and float(self._in_tail(np.array([token]))[0]))

    def draw(self, rng: RandomGenerator) -> int:
        token = self._coarse.draw(rng)
        return self._tail.draw(rng) if token == _TAIL else token

    def gumbel_max(self, run: Callable[[Distribution], Floats]) -> int:
        """The winner of a seeded race. The tail runs as one token, and if it wins, its tokens run again."""
        token = int(self._coarse.ids[run(self._coarse).argmax()])
        return int(self._tail.ids[run(self._tail).argmax()]) if token == _TAIL else token

    def resolve(self, guess: int, q: Distribution, rng: RandomGenerator) -> int:
        """As `acceptance.resolve`."""
        # A guess in the tail is no likelier than the last candidate, which mostly settles it without the row.
        ceiling = self._coarse.probability(guess) or self._last
        if rng.succeeds(first := min(1.0, ceiling / q.probability(guess))) and rng.succeeds(
            min(1.0, self.probability(guess) / q.probability(guess) / first)
        ):
            return guess
        # Draw from the residual as if q took nothing from the tail. Where it does take something, the draw
        # is void with that share and is made again, which leaves each token in the right proportion.
        token = acceptance.residual(self._coarse, q).draw(rng)
        if token != _TAIL:
            return token
        taken = np.minimum(self._in_tail(q.ids), q.probabilities).sum()
        p = self._in_tail(_ALL)
        if rng.succeeds(min(1.0, taken / self._coarse.probabilities[0])):
            p[self._coarse.ids[1:]] = self._coarse.probabilities[1:]
        return acceptance.residual(Distribution(np.arange(len(p)), p), q).draw(rng)

    def _in_tail(self, ids: Ids | slice) -> Floats:
        """p for those that lie in the tail, and 0 for the others."""
        probabilities: Floats = self._coarse.probabilities[0] * self._tail.probabilities[ids]
        return probabilities

    @cached_property
    def _tail(self) -> Distribution:
        """Over all tokens, given that the draw falls in the tail. This is what fetches the row."""
        row = self._scores.logits(self._index)
        shifted = row - self._floor
        shifted[self._coarse.ids[1:]] = -math.inf
        weights = np.exp(shifted / self._temperature)
        return Distribution(
            np.arange(len(row)), np.divide(weights, weights.sum(dtype=np.float64), dtype=np.float64)
        )
