"""Which drafters serve each request. Every call to one goes through here, so that no failure gets further.

A drafter that fails is dropped for that request, even by a panic in a Rust library such as the tokenizer,
which is no `Exception`.
"""

import logging
from collections.abc import Callable, Iterator, Mapping

from specdec.core.draft import Outcome
from specdec.core.sequence import Sequence
from specdec.errors import InvalidRequest, Overloaded
from specdec.speculation.proposal import Budget, Drafter, ModelBasedDrafter, ModelRun, Offer

log = logging.getLogger("specdec.speculation")


class Roster:
    def __init__(
        self,
        drafters: Mapping[str, Drafter],
        clock: Callable[[], float],
        on_model_run: Callable[[ModelRun, float], None],
    ) -> None:
        """`on_model_run` hears of each run of the draft model, and of its seconds."""
        self.drafters = drafters
        self.model = next((d for d in drafters.values() if isinstance(d, ModelBasedDrafter)), None)
        self._on_model_run = on_model_run
        self.clock = clock
        self._serving: dict[Sequence, list[Drafter]] = {}

    def of(self, sequence: Sequence) -> list[Drafter]:
        """The drafters that the request allows, less any that has failed on it."""
        if sequence not in self._serving:
            self._serving[sequence] = [
                drafter
                for name, drafter in self.drafters.items()
                if sequence.options.speculate in ("auto", name) and drafter.serves(sequence)
            ]
        return self._serving[sequence]

    def ask(
        self, drafter: Drafter, sequences: list[Sequence], budgets: list[Budget], alone: bool = False
    ) -> list[Iterator[Offer]]:
        """Return the drafter's draft for each budget. Read them with `next_offer`.

        If a sequence runs `alone`, a model gets as many passes as it needs to catch up with its text.
        """
        try:
            if drafter is self.model:
                return self._run_model(sequences, budgets, alone)
            return [
                iter(draft) for draft, _ in zip(drafter.propose(sequences, budgets), budgets, strict=True)
            ]
        except BaseException:
            self.drop(drafter, sequences)
            return [iter(()) for _ in budgets]

    def next_offer(self, drafter: Drafter, sequence: Sequence, draft: Iterator[Offer]) -> Offer | None:
        """Return the draft's offer for the sampler's position, unless the sampler forbids its token."""
        try:
            offer = next(draft, None)
            if offer is not None and (offer.token is None or sequence.sampler.allows(offer.token)):
                return offer
        except (InvalidRequest, Overloaded):
            self._give_up(sequence)
        except BaseException:
            self.drop(drafter, [sequence])
        return None

    def advance(self, sequence: Sequence, token: int) -> None:
        """Move the sampler past a draft token. If that fails, the token must still be verified."""
        try:
            sequence.sampler.advance(token)
        except BaseException:
            self._give_up(sequence)

    def rewind(self, sequence: Sequence, depth: int) -> None:
        """Move the sampler back, to the position after so many draft tokens."""
        try:
            sequence.sampler.rewind(len(sequence.tokens) + depth)
        except BaseException:
            self._give_up(sequence)

    def on_verified(self, outcome: Outcome) -> None:
        for drafter in self.of(outcome.sequence):
            try:
                drafter.on_verified(outcome)
            except BaseException:
                self.drop(drafter, [outcome.sequence])

    def release(self, sequence: Sequence) -> None:
        self._serving.pop(sequence, None)
        for drafter in self.drafters.values():
            try:
                drafter.release(sequence)
            except BaseException:
                self.drop(drafter, [])

    def drop(self, drafter: Drafter, sequences: list[Sequence]) -> None:
        """Log the exception that is being handled, and stop using the drafter for these sequences."""
        log.warning("%s failed, and its requests go on without it.", type(drafter).__name__, exc_info=True)
        for sequence in sequences:
            self._serving[sequence] = [other for other in self.of(sequence) if other is not drafter]

    def _give_up(self, sequence: Sequence) -> None:
        """A draft token led the grammar to a dead end or a limit. That is slow, so it is not risked again."""
        self._serving[sequence] = []

    def _run_model(
        self, sequences: list[Sequence], budgets: list[Budget], alone: bool
    ) -> list[Iterator[Offer]]:
        model = self.model
        assert model is not None
        if budgets[0].steps > 1:
            steps = min(budgets[0].steps, model.max_steps(sequences))
            budgets = [budget._replace(steps=steps) for budget in budgets]
        while True:
            start = self.clock()
            model.last_run = None
            drafts = model.propose(sequences, budgets)
            if (run := model.last_run) is not None:
                self._on_model_run(run, self.clock() - start)
            if not (alone and run and run.is_behind):
                return [iter(draft) for draft, _ in zip(drafts, budgets, strict=True)]
