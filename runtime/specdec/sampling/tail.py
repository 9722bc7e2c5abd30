"""Sampling from the whole vocabulary, mostly without copying the full logits from the GPU.

A graph reports its top candidates and the softmax denominator. That gives p for each candidate, and the total
of all other tokens: the tail. So the full logits are needed only when a draw or a draft token falls in the
tail.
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
    """softmax(logits / temperature) at one position, split into the top candidates and the tail."""

    def __init__(self, scores: Scores, index: int, temperature: float, vocab_size: int) -> None:
        self._scores = scores
        self._index = index
        self._temperature = temperature
        ids, logits = scores.top_ids[index], scores.top_logits[index]
        top = float(logits[0])
        self._floor = float(logits[-1])
        # The lowest candidates go into the tail, since they might tie with tokens that were left out.
        above = logits > self._floor
        ids = ids[above]
        order = ids.argsort()
        denominator = float(scores.denominator[index])
        head = np.exp((logits[above][order].astype(np.float64) - top) / temperature) / denominator
        # The tail holds the last candidate and no likelier token. That bounds its total from both sides,
        # however the denominator was rounded.
        self._last = math.exp((self._floor - top) / temperature) / denominator
        tail = max(self._last, min(vocab_size * self._last, 1.0 - float(head.sum())))
        self._coarse = Distribution(np.append(_TAIL, ids[order]), np.append(tail, head))

    def probability(self, token: int) -> float:
        return self._coarse.probability(token) or (self._last and float(self._in_tail(np.array([token]))[0]))

    def draw(self, rng: RandomGenerator) -> int:
        token = self._coarse.draw(rng)
        return self._tail.draw(rng) if token == _TAIL else token

    def gumbel_max(self, score: Callable[[Distribution], Floats]) -> int:
        """Sample by Gumbel-max, with the tail as one token. If the tail wins, sample again within it."""
        token = int(self._coarse.ids[score(self._coarse).argmax()])
        return int(self._tail.ids[score(self._tail).argmax()]) if token == _TAIL else token

    def resolve(self, draft_token: int, q: Distribution, rng: RandomGenerator) -> int:
        """Accept the draft token or resample, as `acceptance.accepts` and `acceptance.residual` would."""
        # A draft token in the tail is no likelier than the last candidate. Testing against that bound first
        # rejects most such tokens without the full logits.
        ceiling = self._coarse.probability(draft_token) or self._last
        first = min(1.0, ceiling / q.probability(draft_token))
        if rng.succeeds(first):
            second = min(1.0, self.probability(draft_token) / q.probability(draft_token) / first)
            if rng.succeeds(second):
                return draft_token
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
        """Return p for the ids that lie in the tail, and 0 for the others."""
        probabilities: Floats = self._coarse.probabilities[0] * self._tail.probabilities[ids]
        return probabilities

    @cached_property
    def _tail(self) -> Distribution:
        """The distribution over all tokens, given a draw in the tail. Only this reads the full logits."""
        logits = self._scores.logits(self._index)
        shifted = logits - self._floor
        shifted[self._coarse.ids[1:]] = -math.inf
        weights = np.exp(shifted / self._temperature)
        return Distribution(
            np.arange(len(logits)), np.divide(weights, weights.sum(dtype=np.float64), dtype=np.float64)
        )
