"""The one interface behind which every drafter sits."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from specdec.core.draft import Outcome
from specdec.core.sequence import Sequence
from specdec.kv_cache import ModelCache, SequenceInput
from specdec.model import Scores
from specdec.sampling.distribution import Distribution
from specdec.sampling.draft_token import DraftToken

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
    draft_probability: Callable[[int], float] | None = None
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

    guesses: list[DraftToken]
    """What this round has already guessed after the sequence's tokens. The draft follows these."""
    length: int
    steps: int = 1
    """For a drafter that runs a model: how many passes the planner buys at once."""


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

    def __init__(self, cache: ModelCache) -> None:
        self.cache = cache
        self.steps_taken = 1
        """How many passes the last `run` made."""

    def max_steps(self, sequences: list[Sequence]) -> int:
        """How many passes it can make with no trip to the host. The device picks only the top candidate."""
        most = self.cache.model.max_chained_passes
        return most if most > 1 and all(sequence.sampler.is_plain_greedy for sequence in sequences) else 1

    def run(
        self, inputs: list[SequenceInput], budgets: list[Budget], extras: Mapping[str, Any] | None = None
    ) -> list[Scores]:
        """One pass over the inputs, and if all of them have caught up, the further steps that were bought."""
        cache = self.cache
        steps = budgets[0].steps if all(item.num_logits for item in inputs) else 1
        for item in inputs if steps > 1 else ():
            end = item.start + len(item.tokens)
            steps = min(steps, cache.model.context_length - end + 1)
            if not cache.reserve(cache.tables[item.slot], end + steps - 1):
                steps = 1
        self.steps_taken = steps
        if steps == 1:
            return [cache.forward(inputs, extras).wait()]
        return cache.forward_greedily(inputs, steps, extras)

    def unread(self, sequence: Sequence, drafted: list[DraftToken]) -> range | None:
        """The positions of its cache that it must fill before it can propose; None if it cannot serve.

        One call of `propose` is one `run`, and gives an empty draft for a sequence that is still behind.
        """
        raise NotImplementedError

    def skim(self, sequence: Sequence, drafted: list[DraftToken]) -> None:
        """Leave all but about `SKIMMED` of the unread tokens out. `release` undoes that.

        A head reads all the same, at a small part of the target's own cost.
        """
