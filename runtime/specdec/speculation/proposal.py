"""Guesses, and the one interface behind which every drafter sits."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from specdec.sampling.distribution import Distribution

if TYPE_CHECKING:
    from specdec.core.sequence import Sequence

SKIMMED = 128
"""The tokens that a draft model reads of a backlog that it skims."""


class Offer(NamedTuple):
    """What a drafter could put at a sequence's next position, before anything is drawn.

    The planner decides on this alone, which is why it cannot peek at a random guess.
    """

    origin: str
    token: int | None
    """A point mass, or None: then the guess will be drawn from `q`."""
    evidence: Hashable
    """One of a few classes of offers, such as the length of a match. Each class learns its own hit rate."""
    prior: float
    """The hit rate to assume for that class at first."""
    q: Distribution | None = None
    belief: Callable[[int], float] | None = None
    """A model's probability for any token: a second opinion on the other drafters' offers."""
    leaders: Callable[[], Iterable[tuple[int, float]]] = tuple
    """A model's few likeliest tokens, with their probabilities. Only a search for alternatives asks."""

    def hit(self, token: int, p: float) -> float:
        """Given the target's `token`, which had probability `p`: an unbiased estimate of acceptance."""
        if self.q is None:
            return float(token == self.token)
        return min(1.0, self.q.probability(token) / p)


class Guess(NamedTuple):
    token: int
    origin: str
    q: Distribution | None = None
    """The very distribution that the token was drawn from. None for a point mass."""


class Drafter(Protocol):
    origin: str
    """Its name in statistics and traces, and the value of `speculate` that selects it alone."""

    def offer(self, sequences: list[Sequence]) -> list[Offer | None]:
        """For each sequence, an offer for the position after `sequence.tokens` and `sequence.guesses`.

        Nothing tells a drafter of commits and rejections: it catches up with those lists when asked.
        What it keeps about one request goes in `sequence.notes`, under its origin.
        """


class CostlyDrafter(Drafter, Protocol):
    """A drafter that runs a model, and so is asked only when the planner expects that to pay."""

    def unread(self, sequence: Sequence) -> range | None:
        """The positions of its cache that it must fill before it can offer; None if it cannot serve.

        One call of `offer` reads no more than fits a pass, and gives None for a sequence still behind.
        """

    def skim(self, sequence: Sequence) -> None:
        """Leave all but about `SKIMMED` of the unread tokens out. Dropping its notes undoes that."""

    def release(self, slot: int) -> None:
        """Forget what is cached for a slot."""
