"""The interface that every drafter implements."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from specdec.core.draft import Outcome
from specdec.core.sequence import Sequence
from specdec.kv_cache import ModelCache, SequenceInput
from specdec.model import Scores
from specdec.sampling.distribution import Distribution
from specdec.sampling.draft_token import DraftToken

SKIMMED = 128
"""A draft model that skims reads only this many of its unread tokens."""


class Offer(NamedTuple):
    """What a drafter proposes for one position, before any token is drawn.

    The planner decides on the offer alone. It never sees a randomly drawn draft token, because a decision
    that depended on the draw would bias the output.
    """

    origin: str
    token: int | None
    """The draft token, or None if it is to be drawn from `q`."""
    evidence: Hashable
    """The offer's class, such as the length of an n-gram match. Each class learns its own acceptance rate."""
    prior: float
    """The acceptance rate to assume for that class until outcomes are known."""
    q: Distribution | None = None
    draft_probability: Callable[[int], float] | None = None
    """The draft model's probability for any token, which helps to judge the other drafters' offers."""
    leaders: Callable[[], Iterable[tuple[int, float]]] = tuple
    """The draft model's likeliest tokens and their probabilities. It is called only to find alternatives."""

    def acceptance(self, token: int, p: float) -> float:
        """Estimate the acceptance rate, without bias, from the target's `token` and its probability `p`."""
        if self.q is None:
            return float(token == self.token)
        return min(1.0, self.q.probability(token) / p)


class Budget(NamedTuple):
    """Where a sequence's draft starts, and how long it may be."""

    guesses: list[DraftToken]
    """The draft tokens that this round has already taken for the sequence. The new draft follows them."""
    length: int
    steps: int = 1
    """How many passes a drafter that runs a model should chain in one run."""


class Drafter:
    """A source of draft tokens. It keeps its own state for each sequence, and never changes a sequence."""

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        """Return a draft for each sequence, with one offer a position. It may be short, empty or lazy.

        The planner takes offers while they pay. If it wants more, or takes another drafter's token at some
        position, it asks again from there.
        """
        raise NotImplementedError

    def serves(self, sequence: Sequence) -> bool:
        """Whether it could ever draft for this request. If not, it is never asked."""
        return True

    def on_verified(self, outcome: Outcome) -> None:
        """Called after each committed pass of the target, whoever drafted. Chunked prefill calls it too."""

    def release(self, sequence: Sequence) -> None:
        """Called when the sequence has ended, or has been preempted and will start again."""


class ModelBasedDrafter(Drafter):
    """A drafter that runs a model, and so is asked only when the planner expects a pass of that to pay."""

    def __init__(self, cache: ModelCache) -> None:
        self.cache = cache
        self.steps_taken = 1
        """How many passes the last `run` made."""

    def max_steps(self, sequences: list[Sequence]) -> int:
        """Return how many passes can be chained on the device, which can only pick the top token."""
        most = self.cache.model.max_chained_passes
        return most if most > 1 and all(sequence.sampler.is_plain_greedy for sequence in sequences) else 1

    def run(
        self, inputs: list[SequenceInput], budgets: list[Budget], extras: Mapping[str, Any] | None = None
    ) -> list[Scores]:
        """Run one pass. If every input reaches the end of its text, chain the budget's further steps."""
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
        """Return the positions that the model must read before it can draft, or None if it cannot.

        One call of `propose` is one `run`, and gives an empty draft for a sequence that is still behind.
        """
        raise NotImplementedError

    def skim(self, sequence: Sequence, drafted: list[DraftToken]) -> None:
        """Skip all but about `SKIMMED` of the unread tokens. `release` undoes that.

        A head ignores this and reads everything, which costs a small part of the target's own prefill.
        """
