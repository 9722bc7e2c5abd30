"""Turns the scores of a draft model or a head into offers."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from specdec.model import Model, Scores, not_a_number
from specdec.sampling.sampler import Sampler
from specdec.speculation.proposal import Offer

_CONFIDENCE_CLASSES = (0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98)
_PRIORS = (0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94)
_LEADERS = 6
"""How many of the model's top tokens an offer reports."""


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
    if sampler.is_plain_greedy:
        q = None
        logits = scores.top_logits[index, :_LEADERS].tolist()
        offset = logits[0] + math.log(scores.denominator.item(index))
        tokens = scores.top_ids[index, :_LEADERS].tolist()
        weights = [math.exp(logit - offset) for logit in logits]
    elif (view := sampler.draft_view(scores, index)) is not None:
        ids, all_weights, q = view
        order = (-all_weights).argsort(kind="stable")[:_LEADERS]
        tokens = ids[order].tolist()
        weights = (all_weights[order] / all_weights.sum()).tolist()
    else:
        return None
    probabilities = dict(zip(tokens, weights, strict=True))
    if not weights[-1] or max(tokens) >= sampler.vocab_size:
        probabilities = {token: p for token, p in probabilities.items() if p and token < sampler.vocab_size}
    level = bisect_right(_CONFIDENCE_CLASSES, weights[0])
    return Offer(origin, None if q else tokens[0], level, _PRIORS[level], q, probabilities)
