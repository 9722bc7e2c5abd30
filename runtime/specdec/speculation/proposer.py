"""Propose: merge the drafters' drafts into one for each sequence, as long as the planner says that pays."""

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
"""A text is expected to go on for this many tokens, or for as many as it has, unless it must end sooner."""
CARRIED_RATE = 0.7
"""The acceptance rate assumed for a guess that was drafted during the round before."""
LEAST_CHANCE = 0.02
"""Even an alternative whose row the planner takes for free costs the host some time."""

_Candidate = tuple[float, Draft, Alternative, str]
"""An alternative: the chance that the target reaches and chooses it, its draft, itself and its origin."""


@dataclass(slots=True, eq=False)
class _State:
    """What the proposer keeps for one running sequence."""

    sequence: Sequence
    stats: AcceptanceStats
    drafters: list[Drafter]
    """Those that the request allows, less any that has failed on it."""
    draft: Draft = field(default_factory=Draft)
    carried: list[DraftToken] = field(default_factory=list)
    """Guesses drafted during the last pass, which open the next draft."""
    offered: dict[Drafter, tuple[Offer, Iterator[Offer]]] = field(default_factory=dict)
    """Each drafter's offer for the open position, and the rest of its draft."""
    best: Offer | None = None
    rate: float = 0.0
    """The best offer's expected acceptance rate."""

    def give_up(self) -> None:
        """A guess has led the grammar nowhere, or past a limit. That takes long, so there are no more."""
        self.drafters, self.offered, self.best = [], {}, None

    def can_grow(self) -> bool:
        """A guess is of use only if the token that it leads to may still be committed."""
        sequence, guesses = self.sequence, self.draft.tokens
        ended = not self.drafters or (guesses and guesses[-1].token in sequence.end_tokens)
        return len(sequence.tokens) + len(guesses) + 1 < sequence.max_length and not ended

    def budget(self, steps: int = 1) -> Budget:
        fixed, guesses = self.sequence.options.draft_tokens, self.draft.tokens
        return Budget(guesses, (MAX_DRAFT_TOKENS if fixed is None else fixed) - len(guesses), steps)


def _count_first_guess(outcome: Outcome) -> None:
    if outcome.choices and outcome.draft.tokens:
        stats, origin = outcome.sequence.stats, outcome.draft.tokens[0].origin
        stats.first_drafted_by[origin] = stats.first_drafted_by.get(origin, 0) + 1
        stats.first_accepted_by[origin] = stats.first_accepted_by.get(origin, 0) + (outcome.accepted > 0)


class PlannedProposer:
    """Implements `specdec.core.draft.Proposer`. A drafter that fails is dropped for that request."""

    def __init__(
        self,
        target: Model,
        planner: Planner,
        drafters: Mapping[str, Drafter],
        clock: Callable[[], float],
        side_by_side: bool = False,
    ) -> None:
        """`side_by_side`: the draft model can run while the target does."""
        self._side_by_side = side_by_side
        self._steps_ahead = 0
        self.planner, self._target, self._drafters, self._clock = planner, target, drafters, clock
        self._model = next((d for d in drafters.values() if isinstance(d, ModelBasedDrafter)), None)
        self.drafter_names = tuple(drafters)
        self._states: dict[Sequence, _State] = {}
        self._began, self._context, self._has_prefills = 0.0, 0, False
        self._overlap_seconds: float | None = None

    def propose(self, batch: Batch) -> dict[Sequence, Draft]:
        planner, states = self.planner, [self._start_draft(sequence) for sequence in batch.decoding]
        self._began, self._has_prefills = self._clock(), bool(batch.prefills)
        if not states:
            return {}
        self._context = sum([len(sequence.tokens) for sequence in batch.decoding])
        prefill_width = sum([self._target.padded(len(chunk.tokens)) for chunk in batch.prefills.values()])
        planner.begin([state.stats for state in states], self._context, prefill_width)
        room = self._carry_over(states, batch.room)

        candidates: list[_Candidate] = []
        growing = [state for state in states if state.drafters]
        while room > 0 and (growing := [state for state in growing if self._has_room(state)]):
            self._gather_offers(growing, batch.alone)
            if not batch.alone:  # the likeliest first, in case the pass fills up
                growing.sort(key=lambda state: -state.stats.survival * state.rate)
            offered, growing = growing, []
            for state in offered:
                # Decided before the draw and never undone: dropping a guess for its value would bias.
                if room and state.best is not None and self._pays(state, state.best):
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
        is_drafting = any(self._is_model(guess.origin) for guess in state.draft.tokens)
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
            self.planner.target_cost.observe(self.planner.width, len(batch.decoding), self._context, seconds)

    def on_verified(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            state, choices, accepted = self._state(outcome.sequence), outcome.choices, outcome.accepted
            first = len(outcome.sequence.tokens) - len(choices)
            for position, choice in enumerate(choices[: accepted + 1], first):
                state.stats.settle(position, choice.token, choice.probability)
            _count_first_guess(outcome)
            # If even the guess at the bonus position held, those drafted beyond it are still good.
            state.carried = outcome.draft.tokens[accepted:] if accepted == len(choices) else []
            if not state.carried:
                state.stats.predictions.clear()
            for drafter in state.drafters:
                try:
                    drafter.on_verified(outcome)
                except Exception:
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
            except Exception:
                self._drop(drafter, [])

    def _state(self, sequence: Sequence) -> _State:
        if sequence not in self._states:
            allowed = [
                d for name, d in self._drafters.items() if sequence.options.speculate in ("auto", name)
            ]
            self._states[sequence] = _State(sequence, AcceptanceStats(not sequence.sampler.greedy), allowed)
        return self._states[sequence]

    def _start_draft(self, sequence: Sequence) -> _State:
        state = self._state(sequence)
        state.draft, state.offered = Draft(), {}
        state.stats.width, state.stats.survival = len(sequence.tokens) - sequence.num_computed_tokens, 1.0
        return state

    def _carry_over(self, states: list[_State], room: int) -> int:
        """Open each draft with the guesses carried from the last round. Returns the room that is left."""
        for state in states:
            for guess in state.carried:
                if room and self.planner.fits(state.stats):
                    self._append(state, guess)
                    self.planner.add(state.stats, CARRIED_RATE)
                    room -= 1
        return room

    def _has_room(self, state: _State) -> bool:
        return state.budget().length > 0 and state.can_grow() and self.planner.fits(state.stats)

    def _pays(self, state: _State, offer: Offer) -> bool:
        if not self.planner.fits(state.stats):
            return False
        fixed = bool(state.sequence.options.draft_tokens)
        return fixed or self.planner.worth_verifying(state.stats, state.rate, self._is_model(offer.origin))

    def _is_model(self, origin: str) -> bool:
        return self._model is not None and self._drafters.get(origin) is self._model

    def _gather_offers(self, states: list[_State], alone: bool, force: bool = False) -> None:
        """Find each sequence's best offer for its open position. With `force`, the draft model must run."""
        began, rates, model = self._clock(), self.planner.rates, self._model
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
            self._run_model(model, askers if force else self._worth_asking(model, askers), alone, began)
        except Exception:
            self._drop(model, askers)
        for state in states:
            if model in state.offered:
                position, offer = state.sequence.sampler.position, state.offered[model][0]
                state.best, state.rate = rates.better(state.stats, position, state.best, state.rate, offer)

    def _worth_asking(self, model: ModelBasedDrafter, states: list[_State]) -> list[_State]:
        fixed, planned, questions = [], [], []
        for state in states:
            sequence, length = state.sequence, len(state.sequence.tokens)
            horizon = min(sequence.max_length - length, max(HORIZON, length - sequence.prompt_length))
            if sequence.options.draft_tokens:
                fixed.append(state)
            elif (
                not self.planner.draft_rests and (unread := self._backlog(model, state, horizon)) is not None
            ):
                planned.append(state)
                questions.append(Question(state.stats, state.rate, unread, horizon))
        answers = self.planner.worth_asking(questions) if questions else []
        return fixed + [state for state, asks in zip(planned, answers, strict=True) if asks]

    def _backlog(self, model: ModelBasedDrafter, state: _State, horizon: int) -> range | None:
        """What the draft model would read for this sequence: everything, or as little as it can."""
        sequence, guesses, worth_reading = state.sequence, state.draft.tokens, self.planner.worth_reading
        if state.stats.skimmed and not guesses and worth_reading(range(len(sequence.tokens)), horizon // 2):
            state.stats.skimmed = False  # the answer turns out long
            model.release(sequence)
        unread = model.unread(sequence, guesses)
        if unread is None or len(unread) <= 2 * SKIMMED or worth_reading(unread, horizon):
            return unread
        state.stats.skimmed = True
        model.skim(sequence, guesses)
        return model.unread(sequence, guesses)

    def _run_model(self, model: ModelBasedDrafter, states: list[_State], alone: bool, began: float) -> None:
        """One pass for all. A lone sequence gets as many as the model needs to catch up with it."""

        def unread(state: _State) -> range:
            return model.unread(state.sequence, state.draft.tokens) or range(0)

        while states:
            backlogs, start = [unread(state) for state in states], self._clock()
            model.steps_taken = 1
            self._ask(model, states, self._steps_to_buy(model, states))
            end = self._clock()
            left = [0 if model in state.offered else len(unread(state)) for state in states]
            read = sum(map(len, backlogs)) - sum(left)
            if len(states) > 1:  # all the work on this position is the price of going on
                self.planner.draft_cost.observe_shared(len(states), read, (end - began) / model.steps_taken)
            elif read > 0:
                self.planner.draft_cost.observe(read, end - start, backlogs[0].start, model.steps_taken)
            states = states if alone and 1 < left[0] < len(backlogs[0]) else []

    def _steps_to_buy(self, model: ModelBasedDrafter, states: list[_State]) -> int:
        """Where a wait for the device is dear, the number of draft tokens is fixed before any is seen."""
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
        except Exception:
            self._drop(drafter, states)

    def _open(self, state: _State, drafter: Drafter, draft: Iterable[Offer]) -> None:
        """Put the draft's first offer up for the open position, if the target could take its token."""
        rest = iter(draft)
        try:
            offer = next(rest, None)
            if offer is not None and (offer.token is None or state.sequence.sampler.allows(offer.token)):
                state.offered[drafter] = offer, rest
        except (InvalidRequest, Overloaded):
            state.give_up()
        except Exception:
            self._drop(drafter, [state])

    def _take(self, state: _State, taken: Offer) -> None:
        token = taken.token if taken.q is None else taken.q.draw(state.sequence.sampler.rng)
        assert token is not None
        self._append(state, DraftToken(token, taken.origin, taken.q))
        offered, state.offered = state.offered, {}
        for drafter, (offer, rest) in offered.items():
            if (offer is taken or offer.token == token) and state.can_grow():  # its draft still applies
                self._open(state, drafter, rest)

    @staticmethod
    def _append(state: _State, guess: DraftToken) -> None:
        state.draft.tokens.append(guess)
        try:
            state.sequence.sampler.advance(guess.token)
        except InvalidRequest:  # it is still verified, like any guess that has been drawn
            state.give_up()

    def _alternatives(self, state: _State, taken: Offer) -> list[_Candidate]:
        """Choosing among them looks at the guess, which rejection sampling forbids."""
        sequence, sampler, options = state.sequence, state.sequence.sampler, state.sequence.options
        may_peek = sampler.greedy or options.seed is not None
        if taken.token is None or options.draft_tokens or not (may_peek and self._target.takes_alternatives):
            return []
        return [
            (chance, state.draft, Alternative(sampler.position, token), offer.origin)
            for offer, rate in self.planner.rates.runners_up(state.stats, sampler.position, taken.token)
            if (chance := state.stats.survival * rate) >= LEAST_CHANCE
            and (token := offer.token) is not None
            and token < sampler.vocab_size
            and token not in sequence.end_tokens
        ]

    @staticmethod
    def _drop(drafter: Drafter, states: list[_State]) -> None:
        """Called while an exception is being handled."""
        log.warning("%s failed, and its requests go on without it.", type(drafter).__name__, exc_info=True)
        for state in states:
            state.drafters = [other for other in state.drafters if other is not drafter]
            state.offered.pop(drafter, None)
