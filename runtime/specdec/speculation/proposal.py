"""The one interface behind which every drafter sits."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from specdec.core.draft import Outcome
from specdec.core.sequence import Sequence
from specdec.sampling.distribution import Distribution
from specdec.sampling.guess import Guess

SKIMMED = 128
"""The tokens that a draft model reads of a backlog that it skims."""


class Offer(NamedTuple):
    """What a drafter would put at one position, before anything is drawn.

    The planner decides on this alone, which is why it cannot peek at a random guess.
    """

    origin: str
    token: int | None
    """A point mass, or None: then the guess will be drawn from `q`."""
    evidence: Hashable
    """One of a few classes of offers, such as the length of a match. Each learns its own acceptance rate."""
    prior: float
    """The acceptance rate to assume for that class at first."""
    q: Distribution | None = None
    belief: Callable[[int], float] | None = None
    """A model's probability for any token: a second opinion on the other drafters' offers."""
    leaders: Callable[[], Iterable[tuple[int, float]]] = tuple
    """A model's few likeliest tokens, with their probabilities. Only a search for alternatives asks."""

    def acceptance(self, token: int, p: float) -> float:
        """Given the target's `token`, which had probability `p`: an unbiased estimate of the rate."""
        if self.q is None:
            return float(token == self.token)
        return min(1.0, self.q.probability(token) / p)


class Budget(NamedTuple):
    """Where a sequence's draft starts, and how long it may be."""

    guesses: list[Guess]
    """What this round has already guessed after the sequence's tokens. The draft follows these."""
    length: int


class Drafter:
    """A source of guesses. It keeps its own state for each sequence, and never changes a sequence."""

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        """A whole draft for each sequence, an offer for each position. It may be short, empty or lazy.

        The planner takes offers while they pay. If it wants more, or takes another drafter's token at some
        position, it asks again from there.
        """
        raise NotImplementedError

    def on_verified(self, outcome: Outcome) -> None:
        """A pass of the target has been committed, whoever drafted for it. Chunks of a prefill come too."""

    def release(self, sequence: Sequence) -> None:
        """The sequence has ended, or has been preempted and will start again."""


class ModelBasedDrafter(Drafter):
    """A drafter that runs a model, and so is asked only when the planner expects a pass of that to pay."""

    def unread(self, sequence: Sequence, guesses: list[Guess]) -> range | None:
        """The positions of its cache that it must fill before it can propose; None if it cannot serve.

        One call of `propose` is one pass, and gives an empty draft for a sequence that is still behind.
        """
        raise NotImplementedError

    def skim(self, sequence: Sequence, guesses: list[Guess]) -> None:
        """Leave all but about `SKIMMED` of the unread tokens out. `release` undoes that.

        A head reads all the same, at a small part of the target's own cost.
        """
