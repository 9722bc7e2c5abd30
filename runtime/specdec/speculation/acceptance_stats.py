"""The probability that the target picks a draft token, from what all drafters say of its position.

It is one softmax over the tokens on offer and "none of these". A token's score is a weighted sum of the draft
model's log odds for it, and of a term for each drafter that names it. So two drafters that agree are right
more often than either alone. The weights are learned from every committed token, with a row or without.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from specdec.speculation.proposal import Offer

Rule = Literal["greedy", "seeded", "rejection"]

WINDOW = 200
"""An estimate follows about this many of the latest outcomes."""
PRIOR_WEIGHT = 4
"""A prior counts as this many outcomes."""
INHERITED_WEIGHT = 20
"""A new request counts what earlier requests have taught as at most this many outcomes."""
LEAST_PROBABILITY = 0.02
"""A token to which the draft model gives less is no candidate, unless a drafter names it."""

_UNLISTED = 0.002
"""The draft model's probability for a token that is not among its likeliest."""
_ROLES = {"first": (0.9, 0.4), "other": (0.85, 0.1), "drawn": (0.45, 0.6), "beside": (0.7, -0.8)}
"""The priors of the slope and the bias on the draft model's log odds. A token is its first choice or another,
or under rejection sampling the token that was drawn or one beside that."""
_AGREEMENT = 0.8
"""Beside the draft model, a drafter's prior log odds only shift the model's. This is added to them."""
_BIAS_VARIANCE, _SLOPE_VARIANCE = 1.0, 0.05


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

    def update(self, gradient: float, curvature: float) -> None:
        """Take a Newton step on the log likelihood of one outcome."""
        self.value += self.variance * gradient
        self.variance = max(self.variance / (1 + self.variance * curvature), self.least_variance)
        if self.overall is not None:
            self.overall.update(gradient, curvature)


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
    terms: dict[int, list[tuple[Weight, float]]]
    """For each token, the weights in its score and what each is multiplied by."""

    def learn(self, token: int) -> None:
        """Update the weights, now that the target has picked this token."""
        gradients: dict[Weight, float] = {}
        curvatures: dict[Weight, float] = {}
        damping = 1.0  # Several weights explain one error, and must not each correct all of it.
        for candidate, probability in self.probabilities.items():
            error = (candidate == token) - probability
            spread = probability * (1 - probability)
            for weight, x in self.terms[candidate]:
                curvature = spread * x * x
                gradients[weight] = gradients.get(weight, 0.0) + error * x
                curvatures[weight] = curvatures.get(weight, 0.0) + curvature
                damping += weight.variance * curvature
        for weight, gradient in gradients.items():
            weight.update(gradient / damping, curvatures[weight])


class AcceptanceRates:
    """What all requests have taught. A request starts from that and then learns its own."""

    def __init__(self) -> None:
        self._model_rates: dict[Rule, Rate] = {}
        self._weights: dict[tuple[Rule, Hashable], Weight] = {}

    def of_model(self, stats: AcceptanceStats) -> Rate:
        """The acceptance rate of the draft model's own token, as it is known before the model runs."""
        if stats.model_rate is None:
            overall = self._model_rates.setdefault(stats.rule, Rate(0.6, PRIOR_WEIGHT))
            stats.model_rate = Rate(overall.value, min(overall.weight, _inherited(stats)), overall)
        return stats.model_rate

    def estimate(self, stats: AcceptanceStats, offers: Sequence[Offer], drawn: int | None = None) -> Estimate:
        """Return the probability of each token on offer. `drawn` is the token drawn from an offer's q."""
        terms: dict[int, list[tuple[Weight, float]]] = {}
        model = next((offer for offer in offers if offer.probabilities), None)
        for offer in offers:
            if offer is not model and offer.token is not None:
                key = offer.origin, offer.evidence, model is None
                weight = stats.weights.get(key)
                if weight is None:
                    prior = _log_odds(offer.prior) + (_AGREEMENT if model else 0.0)
                    weight = self._inherit(stats, key, prior, _BIAS_VARIANCE)
                terms.setdefault(offer.token, []).append((weight, 1.0))
        if model is not None:
            self._add_model_terms(stats, model, drawn, terms)
        odds = {}
        for token, own in terms.items():
            score = 0.0
            for weight, x in own:
                score += weight.value * x
            odds[token] = math.exp(min(score, 20.0))
        total = 1.0 + sum(odds.values())  # "None of these" has the score 0.
        return Estimate({token: value / total for token, value in odds.items()}, terms)

    def _add_model_terms(
        self,
        stats: AcceptanceStats,
        offer: Offer,
        drawn: int | None,
        terms: dict[int, list[tuple[Weight, float]]],
    ) -> None:
        probabilities = offer.probabilities
        first = next(iter(probabilities)) if drawn is None else drawn
        if drawn is not None and drawn not in probabilities:
            assert offer.q is not None
            probabilities = {**probabilities, drawn: offer.q.probability(drawn)}
        rest = 1.0
        for token, probability in probabilities.items():
            if probability >= LEAST_PROBABILITY or token == first:
                terms.setdefault(token, [])
                rest -= probability
        rest = max(rest, LEAST_PROBABILITY)
        roles = ("first", "other") if drawn is None else ("drawn", "beside")
        weights = stats.weights
        for token, own in terms.items():
            role = roles[token != first]
            slope = weights.get((role, "slope")) or self._inherit(
                stats, (role, "slope"), _ROLES[role][0], _SLOPE_VARIANCE
            )
            bias = weights.get((role, "bias")) or self._inherit(
                stats, (role, "bias"), _ROLES[role][1], _BIAS_VARIANCE
            )
            own += (slope, math.log(max(probabilities.get(token, 0.0), _UNLISTED) / rest)), (bias, 1.0)
        key = offer.origin, offer.evidence, roles[0]
        terms[first].append((weights.get(key) or self._inherit(stats, key, 0.0, _BIAS_VARIANCE / 4), 1.0))

    def _inherit(self, stats: AcceptanceStats, key: Hashable, prior: float, variance: float) -> Weight:
        least = variance * PRIOR_WEIGHT / WINDOW
        overall = self._weights.setdefault((stats.rule, key), Weight(prior, variance, least))
        variance = max(overall.variance, variance * PRIOR_WEIGHT / _inherited(stats))
        weight = stats.weights[key] = Weight(overall.value, variance, least, overall)
        return weight


def _inherited(stats: AcceptanceStats) -> int:
    """The harm of skimming varies widely from text to text, so then other requests count for less."""
    return PRIOR_WEIGHT if stats.skimmed else INHERITED_WEIGHT


def _log_odds(probability: float) -> float:
    bounded = min(max(probability, 0.001), 0.999)
    return math.log(bounded / (1 - bounded))
