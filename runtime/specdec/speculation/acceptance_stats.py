"""How often each class of offer turns out right, learned as the text goes."""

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

    def doubt(self) -> None:
        """Let the next few outcomes outweigh the old ones."""
        self.weight = min(self.weight, PRIOR_WEIGHT)
        if self.overall is not None:
            self.overall.doubt()


@dataclass(slots=True)
class Track:
    """The planner's view of one sequence: numbers, and no text."""

    sampled: bool
    width: int = 1
    """Its row in the coming pass, so far."""
    survival: float = 1.0
    """The chance that all its guesses so far will be accepted."""
    skimmed: bool = False
    """The draft model has left a part of the text out."""
    rates: dict[Hashable, Rate] = field(default_factory=dict)
    bets: dict[int, list[tuple[Offer, Rate]]] = field(default_factory=dict)
    """By position: the offers made there, taken or not, with the rates that they will inform."""

    def settle(self, position: int, token: int, p: float) -> None:
        """Score the offers for a position against the target's token, which had probability `p`."""
        for offer, rate in self.bets.pop(position, ()):
            rate.observe(offer.hit(token, p))


class HitRates:
    """The means over all requests. A request starts from them and then follows its own text."""

    def __init__(self) -> None:
        self._overall: dict[Hashable, Rate] = {}

    def get(self, track: Track, key: Hashable, prior: float) -> Rate:
        rate = track.rates.get(key)
        if rate is None:
            overall = self._overall.setdefault((track.sampled, key), Rate(prior, PRIOR_WEIGHT))
            # Skimming may have cost the draft model nothing or everything, so other texts say less.
            weight = min(overall.weight, PRIOR_WEIGHT if track.skimmed else INHERITED_WEIGHT)
            rate = track.rates[key] = Rate(overall.value, weight, overall)
        return rate

    def of_model(self, track: Track) -> Rate:
        """The draft model's hit rate, whatever its confidence."""
        return self.get(track, "model", 0.6)

    def best(self, track: Track, position: int, offers: list[Offer]) -> tuple[Offer | None, float]:
        """The likeliest of some offers that cost nothing, and its hit rate."""
        best, best_rate = None, 0.0
        bets = track.bets[position] = []
        for offer in offers:
            rate = self.get(track, (offer.origin, offer.evidence), offer.prior)
            bets.append((offer, rate))
            if best is None or rate.value > best_rate:
                best, best_rate = offer, rate.value
        return best, best_rate

    def better(
        self, track: Track, position: int, free: Offer | None, free_rate: float, model: Offer
    ) -> tuple[Offer, float]:
        """The likelier of a free offer and the draft model's, each judged in the light of the other."""
        bets = track.bets[position]
        agreement = None if free is None or model.token is None else free.token == model.token
        rate = self.get(track, (model.origin, model.evidence, agreement), model.prior)
        bets += (model, self.of_model(track)), (model, rate)
        if free is None or free.token is None:
            return model, rate.value
        if model.belief is not None:
            belief = model.belief(free.token)
            level = (belief > 0.02) + (belief > 0.15) + (belief > 0.5) + (belief > 0.85)
            odds = (free_rate + 0.02) / (1.02 - free_rate) * (belief + 0.05) / (1.05 - belief)
            seconded = self.get(track, (free.origin, free.evidence, level), odds / (1 + odds))
            bets.append((free, seconded))
            free_rate = seconded.value
        return (free, free_rate) if free_rate > rate.value else (model, rate.value)

    def rivals(self, track: Track, position: int, taken: int) -> list[tuple[Offer, float]]:
        """The other tokens in view at a position, with their hit rates: offers that lost, and runners-up."""
        bets = track.bets[position]
        offers = {offer.origin: (offer, rate.value) for offer, rate in bets}  # the last bet knows most
        by_token = {offer.token: (offer, rate) for offer, rate in offers.values()}
        for offer, _ in offers.values():
            for token, probability in offer.leaders():
                if token not in by_token and probability >= _LEAST_PROBABILITY:
                    level = bisect_right(_RUNNER_UP_CLASSES, probability)
                    runner_up = Offer(offer.origin, token, ("runner-up", level), probability)
                    rate = self.get(track, (runner_up.origin, runner_up.evidence), runner_up.prior)
                    bets.append((runner_up, rate))
                    by_token[token] = runner_up, rate.value
        return [rival for token, rival in by_token.items() if token != taken]
