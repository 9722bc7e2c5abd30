"""The interface that every drafter implements."""

from collections.abc import Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from specdec.core.draft import Outcome
from specdec.core.sequence import Sequence
from specdec.kv_cache import ModelCache, SequenceInput
from specdec.model import Scores
from specdec.sampling.distribution import Distribution, RandomGenerator
from specdec.sampling.draft_token import DraftToken

SKIMMED = 128
"""A draft model that skims reads only this many of its unread tokens."""


class Offer(NamedTuple):
    """What a drafter proposes for one position, before any token is drawn.

    Whether it gets a row is decided on the offer alone, because a decision that depended on the draw would
    bias the output.
    """

    origin: str
    token: int | None
    """The draft token, or None if it is to be drawn from `q`."""
    evidence: Hashable
    """The offer's class, such as the length of an n-gram match. Each class learns its own weight, unless
    the offer has `probabilities`, which say more."""
    prior: float
    """The acceptance rate to assume for that class until outcomes are known."""
    q: Distribution | None = None
    probabilities: Mapping[int, float] = MappingProxyType({})
    """A model's likeliest tokens, from the top down, with its own probabilities. Each may become a node."""

    def draw(self, rng: RandomGenerator) -> int:
        token = self.token if self.q is None else self.q.draw(rng)
        assert token is not None
        return token

    def acceptance(self, token: int, p: float) -> float:
        """Estimate the acceptance rate, without bias, from the target's `token` and its probability `p`."""
        if self.q is None:
            return float(token == self.token)
        return min(1.0, self.q.probability(token) / p)


class Budget(NamedTuple):
    """Where a sequence's draft starts, and how long it may be."""

    guesses: list[DraftToken]
    """The draft tokens that the new draft follows: the path to a node of this round's tree."""
    length: int
    steps: int = 1
    """How many passes a drafter that runs a model should chain in one run, if it can."""


class ModelRun(NamedTuple):
    """What a drafter's model did in one call of `propose`."""

    num_sequences: int
    num_tokens: int
    """Those of its first pass."""
    start: int
    steps: int
    is_behind: bool
    """It read only a part of a long text, and so drafted nothing."""


class Drafter:
    """A source of draft tokens. It keeps its own state for each sequence, and never changes a sequence."""

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        """Return a draft for each sequence, with one offer a position. It may be short, empty or lazy.

        The draft is merged with the other drafters' into a tree, as far as its tokens are likely enough. A
        drafter is asked again after each likely node that it did not propose itself.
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

    takes_trees = False
    """True if one pass can go on after several nodes. `propose` may then get one sequence once for each."""
    num_masks = 0
    """How many mask tokens end each input of a model that drafts a block at a time."""

    def __init__(self, cache: ModelCache) -> None:
        self.cache = cache
        self.last_run: ModelRun | None = None

    def max_steps(self, sequences: list[Sequence]) -> int:
        """Return how many passes can be chained on the device, which can only pick the top token."""
        most = self.cache.model.max_chained_passes
        return most if most > 1 and all(sequence.sampler.is_plain_greedy for sequence in sequences) else 1

    def run(
        self, inputs: list[SequenceInput], budgets: list[Budget], extras: Mapping[str, Any] | None = None
    ) -> list[Scores]:
        """Run one pass. If every input reaches the end of its text, chain the budget's further steps."""
        cache = self.cache
        is_behind = not all(item.num_logits for item in inputs)
        steps = 1 if is_behind else budgets[0].steps
        for item in inputs if steps > 1 else ():
            end = item.start + len(item.tokens)
            steps = min(steps, cache.model.context_length - end + 1)
            if not cache.reserve(cache.tables[item.slot], end + steps - 1):
                steps = 1
        # A block of masks is always read whole, so it is a part of the step and counts as one token.
        num_tokens = sum([len(item.tokens) - self.num_masks * bool(item.num_logits) for item in inputs])
        self.last_run = ModelRun(len(inputs), num_tokens, inputs[0].start, steps, is_behind)
        if steps == 1:
            return [cache.forward(inputs, extras).wait()]
        return cache.forward_greedily(inputs, steps, extras)

    def unread(self, sequence: Sequence, drafted: list[DraftToken]) -> range | None:
        """Return the positions that the model must read before it can draft, or None if it cannot.

        One call of `propose` is one `run`, and gives an empty draft for a sequence that is still behind.
        """
        raise NotImplementedError

    def seconds_to_encode(self, sequence: Sequence) -> float:
        """What its own vision encoder would take, before the model could read on."""
        return 0.0

    def skip_images(self, sequence: Sequence) -> None:
        """Read the text without its images. `release` undoes that."""

    def skim(self, sequence: Sequence, drafted: list[DraftToken]) -> None:
        """Skip all but about `SKIMMED` of the unread tokens. `release` undoes that.

        A head ignores this and reads everything, which costs a small part of the target's own prefill.
        """
