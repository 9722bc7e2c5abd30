"""Acceptance statistics: how often each class of offer turns out right, learned as the text goes."""

from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import dataclass, field

from specdec.speculation.proposal import Offer

WINDOW = 200
"""An average follows about this many of the latest outcomes."""
PRIOR_WEIGHT = 4
"""A drafter's prior counts as this many outcomes."""
INHERITED_WEIGHT = 20
"""What other requests have shown counts as this many outcomes, at most, in a new one."""
_LEAST_PROBABILITY = 0.02
_RUNNER_UP_CLASSES = (0.04, 0.08, 0.15, 0.25)


@dataclass(slots=True)
class Rate:
    """A running mean for one request. Its outcomes also feed the mean over all requests."""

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
    width: int = 1
    """Its row in the coming pass, so far."""
    survival: float = 1.0
    """The chance that all its guesses so far will be accepted."""
    skimmed: bool = False
    """The draft model has left a part of the text out."""
    rates: dict[Hashable, Rate] = field(default_factory=dict)
    predictions: dict[int, list[tuple[Offer, Rate]]] = field(default_factory=dict)
    """By position: the offers made there, taken or not, with the rates that they will inform."""

    contenders: dict[str, tuple[Offer, float]] = field(default_factory=dict)
    """By origin: the offers for the position that is being drafted, with their expected rates."""

    def settle(self, position: int, token: int, p: float) -> None:
        """Score the offers for a position against the target's token, which had probability `p`."""
        for offer, rate in self.predictions.pop(position, ()):
            rate.observe(offer.acceptance(token, p))


class AcceptanceRates:
    """The means over all requests. A request starts from them and then follows its own text."""

    def __init__(self) -> None:
        self._overall: dict[Hashable, Rate] = {}

    def get(self, stats: AcceptanceStats, key: Hashable, prior: float) -> Rate:
        rate = stats.rates.get(key)
        if rate is None:
            overall = self._overall.setdefault((stats.sampled, key), Rate(prior, PRIOR_WEIGHT))
            # Skimming may have cost the draft model nothing or everything, so other texts say less.
            weight = min(overall.weight, PRIOR_WEIGHT if stats.skimmed else INHERITED_WEIGHT)
            rate = stats.rates[key] = Rate(overall.value, weight, overall)
        return rate

    def of_model(self, stats: AcceptanceStats) -> Rate:
        """The draft model's acceptance rate, whatever its confidence."""
        return self.get(stats, "model", 0.6)

    def best(self, stats: AcceptanceStats, position: int, offers: list[Offer]) -> tuple[Offer | None, float]:
        """The likeliest of some offers that cost nothing, and its acceptance rate."""
        best, best_rate = None, 0.0
        predictions, stats.contenders = stats.predictions.setdefault(position, []), {}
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
        """The likelier of a free offer and the draft model's, each judged in the light of the other."""
        predictions = stats.predictions[position]
        agreement = None if free is None or model.token is None else free.token == model.token
        rate = self.get(stats, (model.origin, model.evidence, agreement), model.prior)
        predictions += (model, self.of_model(stats)), (model, rate)
        stats.contenders[model.origin] = model, rate.value
        if free is None or free.token is None:
            return model, rate.value
        if model.draft_probability is not None:
            draft_probability = model.draft_probability(free.token)
            level = (
                (draft_probability > 0.02)
                + (draft_probability > 0.15)
                + (draft_probability > 0.5)
                + (draft_probability > 0.85)
            )
            odds = (
                (free_rate + 0.02)
                / (1.02 - free_rate)
                * (draft_probability + 0.05)
                / (1.05 - draft_probability)
            )
            seconded = self.get(stats, (free.origin, free.evidence, level), odds / (1 + odds))
            predictions.append((free, seconded))
            free_rate = seconded.value
            stats.contenders[free.origin] = free, free_rate
        return (free, free_rate) if free_rate > rate.value else (model, rate.value)

    def runners_up(self, stats: AcceptanceStats, position: int, taken: int) -> list[tuple[Offer, float]]:
        """The other tokens in view at a position, with their rates: offers that lost, and runners-up."""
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
