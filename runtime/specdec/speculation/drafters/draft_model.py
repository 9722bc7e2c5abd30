"""Guesses from a small model that shares the target's tokenizer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from specdec.core.draft import Outcome
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.prefix_cache import common_prefix
from specdec.core.sequence import Sequence
from specdec.model import Model, Row, Scores, fitting, not_a_number
from specdec.sampling.guess import Guess
from specdec.speculation.drafters.model_offer import is_finite, model_offer
from specdec.speculation.drafters.skimming import skim
from specdec.speculation.proposal import Budget, ModelBasedDrafter, Offer


@dataclass(slots=True)
class _State:
    slot: int
    text: list[int]
    """The committed tokens as the draft model reads them, which is without those that it skimmed over."""
    agreed: int
    """Its cache is known to hold this many of them."""


class DraftModelDrafter(ModelBasedDrafter):
    """Each position takes a pass, which the planner buys one at a time. So a draft has one offer."""

    def __init__(self, model: Model, manager: KVCacheManager) -> None:
        self._model, self._manager, self._cache = model, manager, manager.add_model(model)
        self._states: dict[Sequence, _State] = {}

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        model, room = self._model, self._model.max_width
        rows: dict[Sequence, Row] = {}
        for sequence, budget in zip(sequences, budgets, strict=True):
            if len(rows) < model.max_rows and (row := self._row(sequence, budget.guesses, room)) is not None:
                rows[sequence] = row
                room -= model.padded(len(row.tokens))
        if not rows:
            return [()] * len(sequences)
        settled = [len(self._states[sequence].text) - 1 for sequence in rows]  # the last may be scored again
        scores = self._cache.forward(list(rows.values()), settled)
        scored = [sequence for sequence, row in rows.items() if row.num_logits]
        drafts = {sequence: self._draft(sequence, scores, index) for index, sequence in enumerate(scored)}
        return [drafts.get(sequence, ()) for sequence in sequences]

    def on_verified(self, outcome: Outcome) -> None:
        if state := self._states.get(outcome.sequence):
            state.text += [choice.token for choice in outcome.choices]

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def unread(self, sequence: Sequence, guesses: list[Guess]) -> range | None:
        state = self._state(sequence)
        if not self._can_read(state, guesses):  # the target goes on alone
            return None
        return range(self._cached(state, guesses), len(state.text) + len(guesses))

    def skim(self, sequence: Sequence, guesses: list[Guess]) -> None:
        state = self._state(sequence)
        skim(state.text, state.agreed)

    def _state(self, sequence: Sequence) -> _State:
        if sequence not in self._states:
            slot = self._manager.slot(sequence)
            agreed = self._cache.adopt(slot, sequence.tokens, sequence.options.cache_key)
            self._states[sequence] = _State(slot, list(sequence.tokens), agreed)
        return self._states[sequence]

    def _can_read(self, state: _State, guesses: list[Guess]) -> bool:
        """Whether the guesses fit its context, and could all be taken back."""
        model = self._model
        return len(state.text) + len(guesses) <= model.context_length and len(guesses) < model.max_rollback

    def _cached(self, state: _State, guesses: list[Guess]) -> int:
        """How much of the text and the guesses the cache holds. Never all: the last is to be scored."""
        held = self._cache.tokens[state.slot]
        count = state.agreed = common_prefix(held, state.text, min(state.agreed, len(held)))
        if count == len(state.text):
            for guess in guesses:
                if count == len(held) or held[count] != guess.token:
                    break
                count += 1
        return self._model.resume_point(state.slot, min(count, len(state.text) + len(guesses) - 1))

    def _row(self, sequence: Sequence, guesses: list[Guess], room: int) -> Row | None:
        """The tokens to read next: all that are unread, if they fit in `room`."""
        state = self._state(sequence)
        start = self._cached(state, guesses)
        unread = state.text[start : start + room + 1]
        unread += [guess.token for guess in guesses[max(0, start - len(state.text)) :]]
        size = self._cache.chunk(state.slot, start, fitting(self._model, len(unread), room))
        if not size or not self._can_read(state, guesses):
            return None
        return Row(state.slot, start, unread[:size], int(size == len(unread)), sequence.sampler.temperature)

    def _draft(self, sequence: Sequence, scores: Scores, index: int) -> Iterator[Offer]:
        """Lazy, so that what goes wrong here concerns this sequence alone."""
        if not is_finite(scores, index):
            self._cache.release(self._states[sequence].slot)
            raise not_a_number(self._model)
        if offer := model_offer("draft", sequence.sampler, scores, index):
            yield offer
