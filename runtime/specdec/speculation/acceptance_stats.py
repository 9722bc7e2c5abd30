"""Acceptance rates for each class of offer, learned while the text is generated."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from dataclasses import dataclass, field

from specdec.speculation.proposal import Offer

WINDOW = 200
"""A running mean follows about this many of the latest outcomes."""
PRIOR_WEIGHT = 4
"""A drafter's prior counts as this many outcomes."""
INHERITED_WEIGHT = 20
"""A new request counts the mean over earlier requests as at most this many outcomes."""
_LEAST_PROBABILITY = 0.02
_RUNNER_UP_CLASSES = (0.04, 0.08, 0.15, 0.25)
_DRAFT_PROBABILITY_CLASSES = (0.02, 0.15, 0.5, 0.85)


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


@dataclass(slots=True)
class AcceptanceStats:
    """The planner's view of one sequence: numbers, and no text."""

    sampled: bool
    num_tokens: int = 1
    """The tokens in this sequence's input to the coming pass, with the draft tokens taken so far."""
    survival: float = 1.0
    """The probability that the target accepts all the draft tokens taken so far."""
    skimmed: bool = False
    """True if the draft model skipped a part of the text, which makes its draft tokens less reliable."""
    rates: dict[Hashable, Rate] = field(default_factory=dict)
    predictions: dict[int, list[tuple[Offer, Rate]]] = field(default_factory=dict)
    """For each position, the offers made there, taken or not, and the rate that each outcome updates."""
    contenders: dict[str, tuple[Offer, float]] = field(default_factory=dict)
    """For each drafter, its offer for the position being drafted and that offer's expected rate."""

    def settle(self, position: int, token: int, p: float) -> None:
        """Score the offers for a position against the target's token, which had probability `p`."""
        for offer, rate in self.predictions.pop(position, ()):
            rate.observe(offer.acceptance(token, p))


class AcceptanceRates:
    """The acceptance rates over all requests. A request starts from them and then learns its own."""

    def __init__(self) -> None:
        self._overall: dict[Hashable, Rate] = {}

    def get(self, stats: AcceptanceStats, key: Hashable, prior: float) -> Rate:
        rate = stats.rates.get(key)
        if rate is None:
            overall = self._overall.setdefault((stats.sampled, key), Rate(prior, PRIOR_WEIGHT))
            # The harm of skimming varies widely from text to text, so other requests get less weight.
            weight = min(overall.weight, PRIOR_WEIGHT if stats.skimmed else INHERITED_WEIGHT)
            rate = stats.rates[key] = Rate(overall.value, weight, overall)
        return rate

    def of_model(self, stats: AcceptanceStats) -> Rate:
        """The draft model's acceptance rate, whatever its confidence."""
        return self.get(stats, "model", 0.6)

    def best(self, stats: AcceptanceStats, position: int, offers: list[Offer]) -> tuple[Offer | None, float]:
        """Return the likeliest of the free offers, which need no model pass, and its acceptance rate."""
        best, best_rate = None, 0.0
        stats.contenders = {}
        predictions = stats.predictions.setdefault(position, [])
        predictions.clear()
        for offer in offers:
            rate = self.get(stats, (offer.origin, offer.evidence), offer.prior)
            predictions.append((offer, rate))
            stats.contenders[offer.origin] = offer, rate.value
            if best is None or rate.value > best_rate:
                best, best_rate = offer, rate.value
        return best, best_rate

    def better(
        self, stats: AcceptanceStats, position: int, free: Offer | None, free_rate: float, model: Offer
    ) -> tuple[Offer, float]:
        """Return the likelier of a free offer and the draft model's offer, and its acceptance rate.

        Each is evidence about the other: two drafters that agree are right more often than either alone.
        """
        predictions = stats.predictions[position]
        agreement = None if free is None or model.token is None else free.token == model.token
        rate = self.get(stats, (model.origin, model.evidence, agreement), model.prior)
        predictions += (model, self.of_model(stats)), (model, rate)
        stats.contenders[model.origin] = model, rate.value
        if free is None or free.token is None:
            return model, rate.value
        if model.draft_probability is not None:
            draft_probability = model.draft_probability(free.token)
            level = bisect_left(_DRAFT_PROBABILITY_CLASSES, draft_probability)
            # The prior multiplies the odds of the two estimates. The offsets keep both finite and above 0.
            free_odds = (free_rate + 0.02) / (1.02 - free_rate)
            odds = free_odds * (draft_probability + 0.05) / (1.05 - draft_probability)
            combined = self.get(stats, (free.origin, free.evidence, level), odds / (1 + odds))
            predictions.append((free, combined))
            free_rate = combined.value
            stats.contenders[free.origin] = free, free_rate
        return (free, free_rate) if free_rate > rate.value else (model, rate.value)

    def runners_up(self, stats: AcceptanceStats, position: int, taken: int) -> list[tuple[Offer, float]]:
        """Return the candidates for alternatives at a position, with their acceptance rates.

        They are the offers that were not taken, and the draft model's next likeliest tokens.
        """
        predictions = stats.predictions[position]
        offers = stats.contenders
        by_token = {offer.token: (offer, rate) for offer, rate in offers.values()}
        for offer, _ in offers.values():
            for token, probability in offer.leaders():
                if token not in by_token and probability >= _LEAST_PROBABILITY:
                    level = bisect_right(_RUNNER_UP_CLASSES, probability)
                    runner_up = Offer(offer.origin, token, ("runner-up", level), probability)
                    rate = self.get(stats, (runner_up.origin, runner_up.evidence), runner_up.prior)
                    predictions.append((runner_up, rate))
                    by_token[token] = runner_up, rate.value
        return [pair for token, pair in by_token.items() if token != taken]
