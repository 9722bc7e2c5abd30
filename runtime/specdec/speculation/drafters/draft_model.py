"""Guesses from a small model that shares the target's tokenizer."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from specdec.core.draft import Outcome
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.prefix_cache import common_prefix
from specdec.core.sequence import Sequence
from specdec.model import Floats, Ids, Model, Row, Scores, fitting, not_a_number
from specdec.sampling.guess import Guess
from specdec.speculation.drafters.skimming import skim
from specdec.speculation.proposal import Budget, ModelBasedDrafter, Offer

_CONFIDENCE_CLASSES = (0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98)
_PRIORS = (0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94)
_LEADERS = 5
"""The guess and its runners-up."""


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
        scores = self._cache.forward(list(rows.values()))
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
        length = len(state.text) + len(guesses)
        if length > self._model.context_length:  # the target goes on alone
            return None
        return range(self._cached(state, guesses), length)

    def skim(self, sequence: Sequence, guesses: list[Guess]) -> None:
        state = self._state(sequence)
        skim(state.text, state.agreed)

    def _state(self, sequence: Sequence) -> _State:
        if sequence not in self._states:
            slot = self._manager.slot(sequence)
            agreed = self._cache.adopt(slot, sequence.tokens, sequence.options.cache_key)
            self._states[sequence] = _State(slot, list(sequence.tokens), agreed)
        return self._states[sequence]

    def _cached(self, state: _State, guesses: list[Guess]) -> int:
        """How much of the text and the guesses the cache holds. Never all: the last is to be scored."""
        held = self._cache.tokens[state.slot]
        count = state.agreed = common_prefix(held, state.text, min(state.agreed, len(held)))
        if count == len(state.text):
            for guess in guesses:
                if count == len(held) or held[count] != guess.token:
                    break
                count += 1
        return min(count, len(state.text) + len(guesses) - 1)

    def _row(self, sequence: Sequence, guesses: list[Guess], room: int) -> Row | None:
        """The tokens to read next: all that are unread, if they fit in `room`."""
        state = self._state(sequence)
        start = self._cached(state, guesses)
        unread = state.text[start : start + room + 1]
        unread += [guess.token for guess in guesses[max(0, start - len(state.text)) :]]
        size = fitting(self._model, len(unread), room)
        if not size or start + len(unread) > self._model.context_length:
            return None
        return Row(state.slot, start, unread[:size], int(size == len(unread)), sequence.sampler.temperature)

    def _draft(self, sequence: Sequence, scores: Scores, index: int) -> Iterator[Offer]:
        """Lazy, so that what goes wrong here concerns this sequence alone."""
        sampler, denominator = sequence.sampler, scores.denominator.item(index)
        if not 0 < denominator < math.inf:
            self._cache.release(self._states[sequence].slot)
            raise not_a_number(self._model)
        q, token = None, None
        if sampler.is_plain_greedy:
            token, confidence = scores.top_ids.item(index, 0), 1 / denominator
            belief = partial(_belief_from_scores, scores, index)
            leaders = partial(_leaders_from_scores, scores, index)
        elif (view := sampler.draft_view(scores, index)) is not None:
            ids, weights, q = view
            weights = weights / weights.sum()
            leader = weights.argmax()
            confidence, belief = float(weights[leader]), partial(_belief, ids, weights)
            token = int(ids[leader]) if q is None else None
            leaders = partial(_leaders, ids, weights)
        else:
            return
        level = bisect_right(_CONFIDENCE_CLASSES, confidence)
        yield Offer("draft", token, level, _PRIORS[level], q, belief, leaders)


def _leaders(ids: Ids, weights: Floats) -> Iterable[tuple[int, float]]:
    order = np.argsort(-weights)[:_LEADERS]
    return zip(ids[order].tolist(), weights[order].tolist(), strict=True)


def _leaders_from_scores(scores: Scores, index: int) -> Iterable[tuple[int, float]]:
    tokens = scores.top_ids[index, :_LEADERS].tolist()
    return [(token, _belief_from_scores(scores, index, token)) for token in tokens]


def _belief(ids: Ids, weights: Floats, token: int) -> float:
    known = ids.tolist()
    return float(weights[known.index(token)]) if token in known else 0.0


def _belief_from_scores(scores: Scores, index: int, token: int) -> float:
    leaders = scores.top_ids[index, :8].tolist()
    if token not in leaders:
        return 0.0
    gap = scores.top_logits.item(index, leaders.index(token)) - scores.top_logits.item(index, 0)
    return math.exp(gap) / float(scores.denominator.item(index))
