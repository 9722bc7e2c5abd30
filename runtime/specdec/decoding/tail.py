"""Sampling from the whole vocabulary, mostly without its logits.

A graph reports its top candidates and the softmax denominator. That gives p for each candidate, and the total
of all other tokens: the tail. So the row is needed only when a draw falls in the tail, or a guess lies there.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from specdec.decoding import acceptance
from specdec.decoding.distribution import Chance, Distribution
from specdec.model import Floats, Scores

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
        mass = float(scores.mass[index])
        head = np.exp((logits[above][order].astype(np.float64) - top) / temperature) / mass
        # The bound keeps the denominator's rounding from lending a share to tokens that have next to none.
        bound = vocab_size * math.exp((self._floor - top) / temperature) / mass
        tail = max(0.0, min(bound, 1.0 - float(head.sum())))
        self._coarse = Distribution(np.append(_TAIL, ids[order]), np.append(tail, head))

    def probability(self, token: int) -> float:
        return self._coarse.probability(token) or self._whole.probability(token)

    def draw(self, chance: Chance) -> int:
        token = self._coarse.draw(chance)
        return self._tail.draw(chance) if token == _TAIL else token

    def race(self, run: Callable[[Distribution], Floats]) -> int:
        """The winner of a seeded race. The tail runs as one token, and if it wins, its tokens run again."""
        token = int(self._coarse.ids[run(self._coarse).argmax()])
        return int(self._tail.ids[run(self._tail).argmax()]) if token == _TAIL else token

    def resolve(self, guess: int, q: Distribution, chance: Chance) -> int:
        """As `acceptance.resolve`."""
        if chance.succeeds(min(1.0, self.probability(guess) / q.probability(guess))):
            return guess
        # Draw from the residual as if q took nothing from the tail. Where it does take something, the draw
        # is void with that share and is made again, which leaves each token in the right proportion.
        token = acceptance.residual(self._coarse, q).draw(chance)
        if token != _TAIL:
            return token
        in_tail = self._row[q.ids] <= self._floor
        taken = np.minimum(self._whole.probabilities[q.ids], q.probabilities)[in_tail].sum()
        if chance.succeeds(min(1.0, taken / self._coarse.probabilities[0])):
            return acceptance.residual(self._whole, q).draw(chance)
        left = Distribution(self._tail.ids, self._whole.probabilities[self._tail.ids])
        return acceptance.residual(left, q).draw(chance)

    @cached_property
    def _row(self) -> Floats:
        return self._scores.logits(self._index)

    @cached_property
    def _tail(self) -> Distribution:
        """The tokens outside the head, given that one of them is drawn."""
        ids = np.flatnonzero(self._row <= self._floor)
        logits = self._row[ids].astype(np.float64)
        if (largest := logits.max()) == -math.inf:  # only rounding gave the tail a share
            return Distribution.point(int(self._row.argmax()))
        weights = np.exp((logits - largest) / self._temperature)
        return Distribution(ids, weights / weights.sum())

    @cached_property
    def _whole(self) -> Distribution:
        probabilities = np.zeros(len(self._row))
        probabilities[self._coarse.ids[1:]] = self._coarse.probabilities[1:]
        probabilities[self._tail.ids] += self._coarse.probabilities[0] * self._tail.probabilities
        return Distribution(np.arange(len(probabilities)), probabilities)
