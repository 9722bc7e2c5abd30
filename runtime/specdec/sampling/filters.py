"""Temperature, top-k, top-p and min-p, without a sort of the whole vocabulary."""

import math
from typing import NamedTuple

import numpy as np

from specdec.model import Floats, Ids
from specdec.options import Options
from specdec.sampling.distribution import Distribution


class Candidates(NamedTuple):
    """Some or all of one position's logits."""

    ids: Ids
    logits: Floats
    floor: float = -math.inf
    """No token left out has a logit above this."""
    denominator: float | None = None
    """sum(exp((logit - max) / temperature)) over all tokens, those left out too, where it is known."""


def best(candidates: Candidates) -> int | None:
    """The greedy choice, or None if a token that was left out might be it. A tie goes to the lowest id."""
    top = candidates.logits.max()
    return int(candidates.ids[candidates.logits == top].min()) if top > candidates.floor else None


def filtered(candidates: Candidates, options: Options) -> Distribution | None:
    """Return what the filters keep, or None if that might include a token outside the candidates."""
    ids, logits, floor, denominator = candidates
    # The order is by falling logit, and a tie goes to the lowest id.
    order = np.lexsort((ids, -logits))
    # Candidates at or below the floor are dropped, since a token that was left out might equal them.
    order = order[: np.count_nonzero(logits > floor)]
    if not len(order):
        return None
    complete = floor == -math.inf
    if 0 < options.top_k <= len(order):
        order = order[: options.top_k]
        complete = True
    top = float(logits[order[0]])
    weights = np.exp((logits[order].astype(np.float64) - top) / options.temperature)

    count = len(order)
    if options.top_p < 1:
        if not complete and (denominator is None or options.top_k):
            # Top-p takes a share of the total weight, which is not known here.
            return None
        cumulative = weights.cumsum()
        total = cumulative[-1] if complete or denominator is None else denominator
        count = int(cumulative.searchsorted(options.top_p * total)) + 1
        complete |= count <= len(order)
    if options.min_p > 0:
        count = min(count, int(np.count_nonzero(weights >= options.min_p)))
        complete |= math.exp((floor - top) / options.temperature) < options.min_p
    if not complete:
        return None
    ids, weights = ids[order[:count]], weights[:count]
    by_id = ids.argsort()
    return Distribution(ids[by_id], weights[by_id] / weights.sum())


def filtered_logits(logits: Floats, options: Options) -> Distribution:
    """Return what the filters keep of a full logits vector, sorting only as many top logits as needed."""
    size = len(logits)
    truncates = 0 < options.top_k < size or options.top_p < 1 or options.min_p > 0
    weights = np.exp((logits - logits.max()) / options.temperature)
    denominator = float(weights.sum(dtype=np.float64))
    if not truncates:
        return Distribution(np.arange(size), np.divide(weights, denominator, dtype=np.float64))
    count = max(512, options.top_k + 1)
    while True:
        floor = float(np.partition(logits, size - count)[size - count]) if count < size else -math.inf
        ids = np.flatnonzero(logits > floor)
        kept = filtered(Candidates(ids, logits[ids], floor, denominator), options)
        if kept is not None:
            return kept
        if count >= size:
            raise FloatingPointError("no token has a finite logit")
        count *= 8
