"""The probability that the target picks a draft token, from what all drafters say of its position.

It is one softmax over the tokens on offer and "none of these". A token's score is a weighted sum of the draft
model's log odds for it, and of a term for each drafter that names it. So two drafters that agree are right
more often than either alone. The weights are learned from every committed token, with a row or without.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from specdec.speculation.proposal import Offer

Rule = Literal["greedy", "seeded", "rejection"]

WINDOW = 200
"""An estimate follows about this many of the latest outcomes."""
PRIOR_WEIGHT = 4
"""A prior counts as this many outcomes."""
INHERITED_RATE = 20
"""A new request counts the draft model's rate over earlier requests as at most this many outcomes."""
INHERITED_WEIGHTS = 100
"""The same for the softmax's weights, which vary less from text to text."""
LEAST_PROBABILITY = 0.02
"""A token to which the draft model gives less is no candidate, unless a drafter names it."""

_UNLISTED = 0.002
"""Added to the draft model's probabilities, since a token that it does not list may still come."""
_ROLES = {"first": (0.9, 0.4), "other": (0.85, 0.1), "drawn": (0.45, 0.6), "beside": (0.7, -0.8)}
"""The priors of the slope and the bias on the draft model's log odds. A token is its first choice or another,
or under rejection sampling the token that was drawn or one beside that."""
_AGREEMENT = 0.8
"""Beside the draft model, a drafter's prior log odds only shift the model's. This is added to them."""
_BIAS_VARIANCE = 1.0
_SLOPE_VARIANCE = 0.05
_LARGEST_SCORE = 20.0


@dataclass(slots=True)
class Rate:
    """A running mean of acceptance for one request. Its outcomes also feed the mean over all requests."""

    value: float
    weight: float
    overall: "Rate | None" = None

    def observe(self, hit: float) -> None:
        if self.weight < WINDOW:
            self.weight += 1
        self.value += (hit - self.value) / self.weight
        if self.overall is not None:
            self.overall.observe(hit)

    def discount(self) -> None:
        """Let the next few outcomes outweigh the old ones."""
        self.weight = min(self.weight, PRIOR_WEIGHT)
        if self.overall is not None:
            self.overall.discount()


@dataclass(slots=True, eq=False)
class Weight:
    """One weight of the softmax for one request. Its updates also feed the weight for all requests."""

    value: float
    variance: float
    least_variance: float
    overall: "Weight | None" = None


@dataclass(slots=True, eq=False)
class AcceptanceStats:
    """The planner's view of one sequence: numbers, and no text."""

    rule: Rule
    num_tokens: int = 1
    """The tokens in this sequence's input to the coming pass, with the draft tokens that have a row."""
    skimmed: bool = False
    """True if the draft model skipped a part of the text, which makes its draft tokens less reliable."""
    model_rate: Rate | None = None
    weights: dict[Hashable, Weight] = field(default_factory=dict)


class Estimate(NamedTuple):
    """The candidates for one position."""

    probabilities: dict[int, float]
    terms: list[tuple[Weight, Mapping[int, float]]]
    """Each weight, and what it is multiplied by in the scores of the tokens that it bears on."""

    def learn(self, token: int) -> None:
        """Take a Newton step on the log likelihood of this token, which the target has picked."""
        probabilities = self.probabilities
        steps = []
        damping = 1.0  # Several weights explain one error, and must not each correct all of it.
        for weight, factors in self.terms:
            mean = square = 0.0
            for candidate, x in factors.items():
                mean += probabilities[candidate] * x
                square += probabilities[candidate] * x * x
            curvature = square - mean * mean
            damping += weight.variance * curvature
            steps.append((weight, factors.get(token, 0.0) - mean, curvature))
        for own, gradient, curvature in steps:
            for weight in (own, own.overall) if own.overall else (own,):
                weight.value += weight.variance * gradient / damping
                if weight.variance > weight.least_variance:
                    weight.variance /= 1 + weight.variance * curvature


class AcceptanceRates:
    """What all requests have taught. A request starts from that and then learns its own."""

    def __init__(self) -> None:
        self._model_rates: dict[Rule, Rate] = {}
        self._weights: dict[tuple[Rule, Hashable], Weight] = {}

    def of_model(self, stats: AcceptanceStats) -> Rate:
        """The acceptance rate of the draft model's own token, as it is known before the model runs."""
        if stats.model_rate is None:
            overall = self._model_rates.setdefault(stats.rule, Rate(0.6, PRIOR_WEIGHT))
            stats.model_rate = Rate(
                overall.value, min(overall.weight, _inherited(stats, INHERITED_RATE)), overall
            )
        return stats.model_rate

    def estimate(
        self, stats: AcceptanceStats, offers: Sequence[Offer], drawn: int | None, least: float
    ) -> Estimate:
        """Return the probability of each token on offer.

        `drawn` is the token drawn from an offer's q. The model's runners-up below `least` are left out.
        """
        model = None
        for offer in offers:
            if offer.probabilities:
                model = offer
        terms: list[tuple[Weight, Mapping[int, float]]] = []
        scores: dict[int, float] = {}
        for offer in offers:
            if offer is not model and offer.token is not None:
                key = offer.origin, offer.evidence, model is None
                weight = stats.weights.get(key)
                if weight is None:
                    prior = _log_odds(offer.prior) + (_AGREEMENT if model else 0.0)
                    weight = self._inherit(stats, key, prior, _BIAS_VARIANCE)
                terms.append((weight, {offer.token: 1.0}))
                scores[offer.token] = scores.get(offer.token, 0.0) + weight.value
        if model is not None:
            for role, log_odds in _model_log_odds(model, drawn, scores, max(least, LEAST_PROBABILITY)):
                slope = stats.weights.get((role, "slope"))
                if slope is None:
                    slope = self._inherit(stats, (role, "slope"), _ROLES[role][0], _SLOPE_VARIANCE)
                    self._inherit(stats, (role, "bias"), _ROLES[role][1], _BIAS_VARIANCE)
                bias = stats.weights[role, "bias"]
                terms += (slope, log_odds), (bias, dict.fromkeys(log_odds, 1.0))
                for token, x in log_odds.items():
                    scores[token] = scores.get(token, 0.0) + slope.value * x + bias.value
        total = 1.0  # "None of these" has the score 0.
        for token, score in scores.items():
            scores[token] = odds = math.exp(score if score < _LARGEST_SCORE else _LARGEST_SCORE)
            total += odds
        for token, odds in scores.items():
            scores[token] = odds / total
        return Estimate(scores, terms)

    def _inherit(self, stats: AcceptanceStats, key: Hashable, prior: float, variance: float) -> Weight:
        least = variance * PRIOR_WEIGHT / WINDOW
        overall = self._weights.setdefault((stats.rule, key), Weight(prior, variance, least))
        variance = max(overall.variance, variance * PRIOR_WEIGHT / _inherited(stats, INHERITED_WEIGHTS))
        weight = stats.weights[key] = Weight(overall.value, variance, least, overall)
        return weight


def _model_log_odds(
    offer: Offer, drawn: int | None, named: Iterable[int], least: float
) -> list[tuple[str, dict[int, float]]]:
    """For each role, the model's log odds of its candidates against all tokens that are no candidate."""
    probabilities = offer.probabilities
    others = {token: p for token, p in probabilities.items() if p >= least}
    for token in named:
        others[token] = probabilities.get(token, 0.0)
    if drawn is None or offer.q is None:
        roles = "first", "other"
        first = next(iter(probabilities))
        first_probability = probabilities[first]
    else:
        roles = "drawn", "beside"
        first = drawn
        first_probability = offer.q.probability(drawn)
    others.pop(first, None)
    rest = max(1 - first_probability - sum(others.values()), LEAST_PROBABILITY)
    result = [(roles[0], {first: math.log((first_probability + _UNLISTED) / rest)})]
    if others:
        result.append((roles[1], {token: math.log((p + _UNLISTED) / rest) for token, p in others.items()}))
    return result


def _inherited(stats: AcceptanceStats, outcomes: int) -> int:
    """The harm of skimming varies widely from text to text, so then other requests count for less."""
    return PRIOR_WEIGHT if stats.skimmed else outcomes


def _log_odds(probability: float) -> float:
    bounded = min(max(probability, 0.001), 0.999)
    return math.log(bounded / (1 - bounded))
