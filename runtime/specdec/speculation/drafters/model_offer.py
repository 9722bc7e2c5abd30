"""Turns the scores of a draft model or a head into offers."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from specdec.model import Floats, Ids, Model, Scores, not_a_number
from specdec.sampling.sampler import Sampler
from specdec.speculation.proposal import Offer

_CONFIDENCE_CLASSES = (0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98)
_PRIORS = (0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94)
_LEADERS = 5
"""How many of the model's top tokens an offer reports: the draft token and its runners-up."""


def model_offers(
    origin: str, model: Model, sampler: Sampler, positions: Iterable[tuple[Scores, int]]
) -> Iterator[Offer]:
    """Yield an offer for each scored position.

    This is lazy, so that the sampler has advanced to each offer's position, and so that an error affects only
    one sequence.
    """
    for scores, index in positions:
        if not 0 < scores.denominator.item(index) < math.inf:
            raise not_a_number(model)
        if (offer := _offer(origin, sampler, scores, index)) is None:
            return
        yield offer


def _offer(origin: str, sampler: Sampler, scores: Scores, index: int) -> Offer | None:
    """Return the offer for the sampler's position, or None if it allows none of the top candidates."""
    q = None
    token = None
    if sampler.is_plain_greedy:
        token = scores.top_ids.item(index, 0)
        confidence = 1 / scores.denominator.item(index)
        draft_probability = partial(_probability_from_scores, scores, index)
        leaders = partial(_leaders_from_scores, scores, index)
    elif (view := sampler.draft_view(scores, index)) is not None:
        ids, weights, q = view
        weights = weights / weights.sum()
        leader = weights.argmax()
        confidence = float(weights[leader])
        draft_probability = partial(_probability, ids, weights)
        token = int(ids[leader]) if q is None else None
        leaders = partial(_leaders, ids, weights)
    else:
        return None
    level = bisect_right(_CONFIDENCE_CLASSES, confidence)
    return Offer(origin, token, level, _PRIORS[level], q, draft_probability, leaders)


def _leaders(ids: Ids, weights: Floats) -> Iterable[tuple[int, float]]:
    order = np.argsort(-weights)[:_LEADERS]
    return zip(ids[order].tolist(), weights[order].tolist(), strict=True)


def _leaders_from_scores(scores: Scores, index: int) -> Iterable[tuple[int, float]]:
    tokens = scores.top_ids[index, :_LEADERS].tolist()
    return [(token, _probability_from_scores(scores, index, token)) for token in tokens]


def _probability(ids: Ids, weights: Floats, token: int) -> float:
    known = ids.tolist()
    return float(weights[known.index(token)]) if token in known else 0.0


def _probability_from_scores(scores: Scores, index: int, token: int) -> float:
    leaders = scores.top_ids[index, :8].tolist()
    if token not in leaders:
        return 0.0
    gap = scores.top_logits.item(index, leaders.index(token)) - scores.top_logits.item(index, 0)
    return math.exp(gap) / float(scores.denominator.item(index))
