"""Merges the drafters' offers into one draft for each sequence, for as long as the planner says it pays."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from specdec.core.draft import Batch, Draft, Outcome
from specdec.core.sequence import Sequence
from specdec.errors import InvalidRequest, Overloaded
from specdec.model import Alternative, Model
from specdec.options import MAX_DRAFT_TOKENS
from specdec.sampling.draft_token import DraftToken
from specdec.speculation.acceptance_stats import AcceptanceStats
from specdec.speculation.planner import Planner, Question
from specdec.speculation.proposal import SKIMMED, Budget, Drafter, ModelBasedDrafter, Offer

log = logging.getLogger("specdec.speculation")

HORIZON = 96
"""An answer is expected to go on for this many tokens, or for its length so far if that is more."""
CARRIED_RATE = 0.7
"""The acceptance rate assumed for a draft token that was drafted during the previous round."""
LEAST_CHANCE = 0.02
"""Less likely alternatives are ignored: each costs the host some time, even if verifying it is free."""

_Candidate = tuple[float, Draft, Alternative, str]
"""The chance that the target reaches and picks an alternative, its draft, the alternative and its origin."""


@dataclass(slots=True, eq=False)
class _State:
    """What the proposer keeps for one running sequence."""

    sequence: Sequence
    stats: AcceptanceStats
    drafters: list[Drafter]
    """The drafters that the request allows, less any that has failed on it."""
    has_mask: Callable[[Sequence], bool] = lambda _: True
    draft: Draft = field(default_factory=Draft)
    carried: list[DraftToken] = field(default_factory=list)
    """Draft tokens that were drafted during the last pass. The next draft starts with them."""
    offered: dict[Drafter, tuple[Offer, Iterator[Offer]]] = field(default_factory=dict)
    """Each drafter's offer for the position being drafted, and the rest of its draft."""
    best: Offer | None = None
    rate: float = 0.0
    """The best offer's expected acceptance rate."""

    def give_up(self) -> None:
        """Stop drafting for this request, after a draft token led its grammar to a dead end or a limit.

        Such a failure is slow, so it is not risked again.
        """
        self.drafters = []
        self.offered = {}
        self.best = None

    def can_grow(self) -> bool:
        """True if the token that would follow one more draft token could still be committed.

        A draft also ends where its grammar's mask is late.
        """
        sequence = self.sequence
        drafted = self.draft.tokens
        ended = not self.drafters or (drafted and drafted[-1].token in sequence.end_tokens)
        is_full = len(sequence.tokens) + len(drafted) + 1 >= sequence.max_length
        return not (ended or is_full) and self.has_mask(sequence)

    def budget(self, steps: int = 1) -> Budget:
        fixed = self.sequence.options.draft_tokens
        drafted = self.draft.tokens
        return Budget(drafted, (MAX_DRAFT_TOKENS if fixed is None else fixed) - len(drafted), steps)


def _count_first_draft_token(outcome: Outcome) -> None:
    if outcome.choices and outcome.draft.tokens:
        stats = outcome.sequence.stats
        origin = outcome.draft.tokens[0].origin
        stats.first_drafted_by[origin] = stats.first_drafted_by.get(origin, 0) + 1
        stats.first_accepted_by[origin] = stats.first_accepted_by.get(origin, 0) + (outcome.accepted > 0)


class PlannedProposer:
    """Builds each round's drafts from the drafters' offers, under the planner's control.

    It implements `specdec.core.draft.Proposer`. A drafter that fails is dropped for that request, even by a
    panic in a Rust library such as the tokenizer, which is no `Exception`.
    """

    def __init__(
        self,
        target: Model,
        planner: Planner,
        drafters: Mapping[str, Drafter],
        clock: Callable[[], float],
        side_by_side: bool = False,
    ) -> None:
        """`side_by_side` is True if the draft model can run while the target does."""
        self._side_by_side = side_by_side
        self._steps_ahead = 0
        self.planner = planner
        self._target = target
        self._drafters = drafters
        self._clock = clock
        self._model = next((d for d in drafters.values() if isinstance(d, ModelBasedDrafter)), None)
        self.drafter_names = tuple(drafters)
        self._states: dict[Sequence, _State] = {}
        self._began = 0.0
        self._context = 0
        self._has_prefills = False
        self._overlap_seconds: float | None = None

    def propose(self, batch: Batch) -> dict[Sequence, Draft]:
        planner = self.planner
        states = [self._start_draft(sequence, batch) for sequence in batch.decoding]
        self._began = self._clock()
        self._has_prefills = bool(batch.prefills)
        if not states:
            return {}
        self._context = sum([len(sequence.tokens) for sequence in batch.decoding])
        prefill_tokens = sum([self._target.padded(len(chunk.tokens)) for chunk in batch.prefills.values()])
        planner.begin([state.stats for state in states], self._context, prefill_tokens)
        room = self._carry_over(states, batch.room)

        candidates: list[_Candidate] = []
        growing = [state for state in states if state.drafters]
        while room > 0:
            growing = [state for state in growing if self._has_room(state)]
            if not growing:
                break
            self._gather_offers(growing, batch.alone)
            if not batch.alone:
                # The likeliest offers go first, in case the pass fills up.
                growing.sort(key=lambda state: -state.stats.survival * state.rate)
            offered = growing
            growing = []
            from_model = [state.best is not None and self._is_model(state.best.origin) for state in offered]
            undecided = sum(from_model)
            for state, is_models in zip(offered, from_model, strict=True):
                model_offers = undecided if is_models else 0
                undecided -= is_models
                # The decision comes before the draw and is never undone, because dropping a draft token for
                # its value would bias the output.
                if room and state.best is not None and self._pays(state, model_offers):
                    candidates += self._alternatives(state, state.best)
                    self._take(state, state.best)
                    planner.add(state.stats, state.rate)
                    growing.append(state)
                    room -= 1

        candidates.sort(key=lambda candidate: -candidate[0])
        count = planner.add_alternatives([chance for chance, *_ in candidates[:room]])
        for _, draft, alternative, origin in candidates[:count]:
            draft.alternatives[alternative] = origin
        return {state.sequence: state.draft for state in states}

    def plans_to_draft_ahead(self, batch: Batch) -> bool:
        if not (self._side_by_side and batch.alone and batch.decoding):
            return False
        if batch.decoding[0].options.draft_tokens is not None:
            return False
        state = self._states[batch.decoding[0]]
        is_drafting = any(self._is_model(draft_token.origin) for draft_token in state.draft.tokens)
        self._steps_ahead = self.planner.overlap_steps(state.stats) if is_drafting else 0
        return self._steps_ahead > 0

    def draft_ahead(self, batch: Batch) -> dict[Sequence, Draft]:
        state = self._states[batch.decoding[0]]
        state.draft = Draft(list(state.draft.tokens), state.draft.alternatives)
        for _ in range(self._steps_ahead):
            if not state.can_grow():
                break
            self._gather_offers([state], alone=False, force=True)
            if state.best is None:
                break
            self._take(state, state.best)
        return {state.sequence: state.draft}

    def on_pass(self, batch: Batch, seconds: float, overlapped: bool) -> None:
        if overlapped:
            batch.decoding[0].stats.overlapped_rounds += 1
            self._overlap_seconds = seconds
        elif not batch.prefills:
            self.planner.target_cost.observe(
                self.planner.num_tokens, len(batch.decoding), self._context, seconds
            )

    def on_verified(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            state = self._state(outcome.sequence)
            choices = outcome.choices
            accepted = outcome.accepted
            first = len(outcome.sequence.tokens) - len(choices)
            for position, choice in enumerate(choices[: accepted + 1], first):
                state.stats.settle(position, choice.token, choice.probability)
            _count_first_draft_token(outcome)
            # If the bonus token equals the token drafted ahead for it, the later ones are still valid.
            state.carried = outcome.draft.tokens[accepted:] if accepted == len(choices) else []
            if not state.carried:
                state.stats.predictions.clear()
            for drafter in state.drafters:
                try:
                    drafter.on_verified(outcome)
                except BaseException:
                    self._drop(drafter, [state])
        if self._overlap_seconds is not None:
            self.planner.observe_overlap(
                self._overlap_seconds, len(self._states[outcomes[0].sequence].carried)
            )
            self._overlap_seconds = None
        if not self._has_prefills:
            tokens = sum([len(outcome.choices) for outcome in outcomes])
            self.planner.observe_round(tokens, self._clock() - self._began)

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        for drafter in self._drafters.values():
            try:
                drafter.release(sequence)
            except BaseException:
                self._drop(drafter, [])

    def _state(self, sequence: Sequence) -> _State:
        if sequence not in self._states:
            allowed = [
                drafter
                for name, drafter in self._drafters.items()
                if sequence.options.speculate in ("auto", name) and drafter.serves(sequence)
            ]
            self._states[sequence] = _State(sequence, AcceptanceStats(not sequence.sampler.greedy), allowed)
        return self._states[sequence]

    def _start_draft(self, sequence: Sequence, batch: Batch) -> _State:
        state = self._state(sequence)
        state.has_mask = batch.has_mask
        state.draft = Draft()
        state.offered = {}
        state.stats.num_tokens = len(sequence.tokens) - sequence.num_computed_tokens
        state.stats.survival = 1.0
        return state

    def _carry_over(self, states: list[_State], room: int) -> int:
        """Start each draft with the tokens carried from the last round, and return the room left."""
        for state in states:
            for draft_token in state.carried:
                if room and self.planner.fits(state.stats):
                    self._append(state, draft_token)
                    self.planner.add(state.stats, CARRIED_RATE)
                    room -= 1
        return room

    def _has_room(self, state: _State) -> bool:
        return state.budget().length > 0 and self.planner.fits(state.stats) and state.can_grow()

    def _pays(self, state: _State, model_offers: int) -> bool:
        if not self.planner.fits(state.stats):
            return False
        fixed = bool(state.sequence.options.draft_tokens)
        return fixed or self.planner.worth_verifying(state.stats, state.rate, model_offers)

    def _is_model(self, origin: str) -> bool:
        return self._model is not None and self._drafters.get(origin) is self._model

    def _gather_offers(self, states: list[_State], alone: bool, force: bool = False) -> None:
        """Find each sequence's best offer for its next position. With `force`, the draft model must run."""
        began = self._clock()
        rates = self.planner.rates
        model = self._model
        for state in states:
            free = [d for d in state.drafters if d is not model]
            for drafter in free:
                if drafter in state.drafters and drafter not in state.offered:
                    self._ask(drafter, [state])
            offers = [state.offered[drafter][0] for drafter in free if drafter in state.offered]
            state.best, state.rate = rates.best(state.stats, state.sequence.sampler.position, offers)
        if model is None:
            return
        askers = [state for state in states if model in state.drafters and model not in state.offered]
        try:
            if askers:
                self._run_model(model, askers if force else self._worth_asking(model, askers), alone, began)
        except BaseException:
            self._drop(model, askers)
        for state in states:
            if model in state.offered:
                position = state.sequence.sampler.position
                offer = state.offered[model][0]
                state.best, state.rate = rates.better(state.stats, position, state.best, state.rate, offer)

    def _worth_asking(self, model: ModelBasedDrafter, states: list[_State]) -> list[_State]:
        fixed = []
        planned = []
        questions = []
        for state in states:
            sequence = state.sequence
            length = len(sequence.tokens)
            horizon = min(sequence.max_length - length, max(HORIZON, length - sequence.prompt_length))
            if sequence.options.draft_tokens:
                fixed.append(state)
            elif not self.planner.draft_disabled:
                unread = self._backlog(model, state, horizon)
                if unread is not None:
                    planned.append(state)
                    questions.append(Question(state.stats, state.rate, unread, horizon))
        answers = self.planner.worth_asking(questions) if questions else []
        return fixed + [state for state, asks in zip(planned, answers, strict=True) if asks]

    def _backlog(self, model: ModelBasedDrafter, state: _State, horizon: int) -> range | None:
        """Return the positions that the draft model would read: all unread ones, or a few if it skims."""
        sequence = state.sequence
        drafted = state.draft.tokens
        worth_reading = self.planner.worth_reading
        if state.stats.skimmed and not drafted and worth_reading(range(len(sequence.tokens)), horizon // 2):
            # The answer has turned out long, so reading the whole text pays after all.
            state.stats.skimmed = False
            model.release(sequence)
        unread = model.unread(sequence, drafted)
        if unread is None or len(unread) <= 2 * SKIMMED or worth_reading(unread, horizon):
            return unread
        state.stats.skimmed = True
        model.skim(sequence, drafted)
        return model.unread(sequence, drafted)

    def _run_model(self, model: ModelBasedDrafter, states: list[_State], alone: bool, began: float) -> None:
        """Run one draft pass for all. A lone sequence gets as many as the model needs to catch up."""

        def unread(state: _State) -> range:
            return model.unread(state.sequence, state.draft.tokens) or range(0)

        while states:
            backlogs = [unread(state) for state in states]
            start = self._clock()
            model.steps_taken = 1
            self._ask(model, states, self._steps_to_chain(model, states))
            end = self._clock()
            left = [0 if model in state.offered else len(unread(state)) for state in states]
            read = sum(map(len, backlogs)) - sum(left)
            if len(states) > 1:
                # Timed from `began`, since the host's work on each sequence is part of a step's cost.
                self.planner.draft_cost.observe_shared(len(states), read, (end - began) / model.steps_taken)
            elif read > 0:
                self.planner.draft_cost.observe(read, end - start, backlogs[0].start, model.steps_taken)
            states = states if alone and 1 < left[0] < len(backlogs[0]) else []

    def _steps_to_chain(self, model: ModelBasedDrafter, states: list[_State]) -> int:
        """Return how many draft steps to chain. On a GPU that saves waiting for each token."""
        most = model.max_steps([state.sequence for state in states])
        if most == 1:
            return 1
        most = min(most, max(state.budget().length for state in states))
        if any(state.sequence.options.draft_tokens for state in states):
            return most
        return self.planner.steps_worth_taking([state.stats for state in states], most)

    def _ask(self, drafter: Drafter, states: list[_State], steps: int = 1) -> None:
        try:
            drafts = drafter.propose([s.sequence for s in states], [s.budget(steps) for s in states])
            for state, draft in zip(states, drafts, strict=True):
                self._open(state, drafter, draft)
        except BaseException:
            self._drop(drafter, states)

    def _open(self, state: _State, drafter: Drafter, draft: Iterable[Offer]) -> None:
        """Enter the draft's first offer for the position being drafted, if the sampler allows its token."""
        rest = iter(draft)
        try:
            offer = next(rest, None)
            if offer is not None and (offer.token is None or state.sequence.sampler.allows(offer.token)):
                state.offered[drafter] = offer, rest
        except (InvalidRequest, Overloaded):
            state.give_up()
        except BaseException:
            self._drop(drafter, [state])

    def _take(self, state: _State, taken: Offer) -> None:
        token = taken.token if taken.q is None else taken.q.draw(state.sequence.sampler.rng)
        assert token is not None
        self._append(state, DraftToken(token, taken.origin, taken.q))
        offered = state.offered
        state.offered = {}
        for drafter, (offer, rest) in offered.items():
            # A drafter that offered the token taken can go on with the rest of its draft.
            if (offer is taken or offer.token == token) and state.can_grow():
                self._open(state, drafter, rest)

    @staticmethod
    def _append(state: _State, draft_token: DraftToken) -> None:
        state.draft.tokens.append(draft_token)
        try:
            state.sequence.sampler.advance(draft_token.token)
        except BaseException:
            # The token stays in the draft: once drawn, it must be verified to keep the output exact.
            state.give_up()

    def _alternatives(self, state: _State, taken: Offer) -> list[_Candidate]:
        """Return the candidates for alternatives to the offer taken.

        Only greedy and seeded requests get any. Choosing them looks at the draft token, which rejection
        sampling forbids.
        """
        sequence = state.sequence
        sampler = sequence.sampler
        options = sequence.options
        may_peek = sampler.greedy or options.seed is not None
        if taken.token is None or options.draft_tokens or not (may_peek and self._target.takes_alternatives):
            return []
        candidates: list[_Candidate] = []
        for offer, rate in self.planner.rates.runners_up(state.stats, sampler.position, taken.token):
            chance = state.stats.survival * rate
            token = offer.token
            if chance < LEAST_CHANCE or token is None:
                continue
            if token < sampler.vocab_size and token not in sequence.end_tokens:
                candidates.append((chance, state.draft, Alternative(sampler.position, token), offer.origin))
        return candidates

    @staticmethod
    def _drop(drafter: Drafter, states: list[_State]) -> None:
        """Log the exception that is being handled, and stop using the drafter for these sequences."""
        log.warning("%s failed, and its requests go on without it.", type(drafter).__name__, exc_info=True)
        for state in states:
            state.drafters = [other for other in state.drafters if other is not drafter]
            state.offered.pop(drafter, None)
