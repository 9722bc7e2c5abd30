"""Step one, speculate: grow each sequence's proposal from the drafters' offers, a position at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from specdec.core.sequence import Sequence
from specdec.errors import SpecdecError
from specdec.model import Alternative
from specdec.options import MAX_DRAFT_TOKENS
from specdec.speculation.planner import Planner, Question
from specdec.speculation.proposal import SKIMMED, CostlyDrafter, Drafter, Guess, Offer

HORIZON = 96
"""A text is expected to go on for this many tokens, or for as many as it has, unless it must end sooner."""

Choice = tuple[Offer | None, float]
"""The best offer for a position, and its hit rate."""
LEAST_CHANCE = 0.02
"""Even a row that the planner takes for free costs the host some time."""


class Rival(NamedTuple):
    """A token that could be verified as an alternative to a guess."""

    chance: float
    """That the guesses before its position are accepted, and the target then chooses it."""
    sequence: Sequence
    alternative: Alternative
    origin: str


class Proposer:
    def __init__(
        self,
        planner: Planner,
        free_drafters: Iterable[Drafter],
        model_drafter: CostlyDrafter | None,
        clock: Callable[[], float],
    ) -> None:
        self.planner, self.model_drafter = planner, model_drafter
        self._free_drafters = list(free_drafters)
        self._clock = clock

    def propose(self, sequences: list[Sequence], room: int, alone: bool, alternatives: bool) -> None:
        """Add up to `room` guesses in all. If `alone`, nobody waits on the draft's prefill."""
        planner = self.planner
        rivals: list[Rival] = []
        growing = [sequence for sequence in sequences if sequence.options.speculate != "off"]
        while room > 0 and (growing := [sequence for sequence in growing if self._can_grow(sequence)]):
            began = self._clock()
            choices = {sequence: self._free_choice(sequence) for sequence in growing}
            if self.model_drafter is not None:
                self._ask_model(self._askers(self.model_drafter, choices), choices, alone, began)
            growing = []
            # The likeliest first, in case the pass fills up.
            for sequence in (
                choices if alone else sorted(choices, key=lambda s: -s.track.survival * choices[s][1])
            ):
                offer, rate = choices[sequence]
                track = sequence.track
                if offer is None or not room or not planner.fits(track):
                    continue
                # Decided before the draw and never undone: dropping a guess for its value would bias.
                if sequence.options.draft_tokens or planner.worth_verifying(
                    track, rate, self._from_model(offer)
                ):
                    if alternatives:
                        rivals += self._rivals(sequence, offer)
                    self._take(sequence, offer)
                    planner.add(track, rate)
                    growing.append(sequence)
                    room -= 1

        rivals.sort(key=lambda rival: -rival.chance)
        for rival in rivals[: planner.add_alternatives([rival.chance for rival in rivals[:room]])]:
            rival.sequence.alternatives[rival.alternative] = rival.origin

    def run_ahead(self, sequence: Sequence, steps: int) -> None:
        """Guess on while the target verifies, as if it were going to accept everything."""
        for _ in range(steps):
            if not sequence.can_guess():
                return
            choices = {sequence: self._free_choice(sequence)}
            self._ask_model([sequence], choices, False, self._clock())
            if (offer := choices[sequence][0]) is None:
                return
            self._take(sequence, offer)

    def _rivals(self, sequence: Sequence, taken: Offer) -> list[Rival]:
        """Choosing among them looks at the guess, which rejection sampling forbids."""
        sampler, options, track = sequence.sampler, sequence.options, sequence.track
        if taken.token is None or options.draft_tokens or not (sampler.greedy or options.seed is not None):
            return []
        return [
            Rival(chance, sequence, Alternative(sampler.position, token), offer.origin)
            for offer, rate in self.planner.hit_rates.rivals(track, sampler.position, taken.token)
            if (chance := track.survival * rate) >= LEAST_CHANCE
            and (token := offer.token) is not None
            and token < sampler.vocab_size
            and token not in sequence.end_tokens
        ]

    def _can_grow(self, sequence: Sequence) -> bool:
        fixed = sequence.options.draft_tokens
        limit = MAX_DRAFT_TOKENS if fixed is None else fixed
        return len(sequence.guesses) < limit and sequence.can_guess() and self.planner.fits(sequence.track)

    def _free_choice(self, sequence: Sequence) -> Choice:
        offers = []
        try:
            for drafter in self._free_drafters:
                if sequence.options.speculate in ("auto", drafter.origin):
                    offer = drafter.offer([sequence])[0]
                    if offer is not None and (offer.token is None or sequence.sampler.allows(offer.token)):
                        offers.append(offer)
        except SpecdecError as error:
            sequence.fail(error)
        return self.planner.hit_rates.best(sequence.track, sequence.sampler.position, offers)

    def _askers(self, drafter: CostlyDrafter, choices: dict[Sequence, Choice]) -> list[Sequence]:
        """The sequences for which the draft model runs a step."""
        fixed, planned, questions = [], [], []
        for sequence, (_, rate) in choices.items():
            options = sequence.options
            if options.speculate not in ("auto", drafter.origin):
                continue
            if options.draft_tokens:
                fixed.append(sequence)
                continue
            if self.planner.draft_rests:
                continue
            length = len(sequence.tokens)
            horizon = min(sequence.max_length - length, max(HORIZON, length - sequence.prompt_length))
            if (unread := self._backlog(drafter, sequence, horizon)) is not None:
                planned.append(sequence)
                questions.append(Question(sequence.track, rate, unread, horizon))
        answers = self.planner.worth_asking(questions) if questions else []
        return fixed + [sequence for sequence, asks in zip(planned, answers, strict=True) if asks]

    def _backlog(self, drafter: CostlyDrafter, sequence: Sequence, horizon: int) -> range | None:
        """What the draft model would read for this sequence: everything, or as little as it can."""
        track, worth_reading = sequence.track, self.planner.worth_reading
        if (
            track.skimmed
            and not sequence.guesses
            and worth_reading(range(len(sequence.tokens)), horizon // 2)
        ):
            track.skimmed = False  # the answer turns out long
            del sequence.notes[drafter.origin]
        unread = drafter.unread(sequence)
        if unread is None or len(unread) <= 2 * SKIMMED or worth_reading(unread, horizon):
            return unread
        track.skimmed = True
        drafter.skim(sequence)
        return drafter.unread(sequence)

    def _ask_model(
        self, askers: list[Sequence], choices: dict[Sequence, Choice], alone: bool, began: float
    ) -> None:
        """`began` is when the work on this position started: all of it is the price of going on."""
        drafter = self.model_drafter
        while askers and drafter is not None:
            backlogs = [drafter.unread(sequence) or range(0) for sequence in askers]
            start = self._clock()
            offers = drafter.offer(askers)
            seconds = self._clock() - start
            read, behind = sum(map(len, backlogs)), []
            for sequence, backlog, offer in zip(askers, backlogs, offers, strict=True):
                if offer is None:
                    left = len(drafter.unread(sequence) or ())
                    read -= left
                    if alone and 1 < left < len(backlog):
                        behind.append(sequence)
                elif offer.token is None or sequence.sampler.allows(offer.token):
                    choices[sequence] = self.planner.hit_rates.better(
                        sequence.track, sequence.sampler.position, *choices[sequence], offer
                    )
            if len(askers) > 1:
                self.planner.draft_cost.observe_shared(len(askers), read, self._clock() - began)
            elif read > 0:
                self.planner.draft_cost.observe(read, seconds, backlogs[0].start)
            askers = behind

    def _from_model(self, offer: Offer) -> bool:
        return self.model_drafter is not None and offer.origin == self.model_drafter.origin

    @staticmethod
    def _take(sequence: Sequence, offer: Offer) -> None:
        token = offer.token if offer.q is None else offer.q.draw(sequence.sampler.chance)
        assert token is not None
        try:
            sequence.propose(Guess(token, offer.origin, offer.q))
        except SpecdecError as error:
            sequence.fail(error)
