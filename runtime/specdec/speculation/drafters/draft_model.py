"""Guesses from a small model that shares the target's tokenizer."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from specdec.core.prefix_cache import Ledger, common_prefix
from specdec.core.sequence import Sequence
from specdec.errors import SpecdecError
from specdec.model import Floats, Ids, Model, Row, Scores, fitting, not_a_number
from specdec.sampling.sampler import Sampler
from specdec.speculation.drafters.skimming import skim
from specdec.speculation.proposal import Offer

_CONFIDENCE_CLASSES = (0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98)
_PRIORS = (0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94)
_LEADERS = 5
"""The guess and its runners-up."""


@dataclass(slots=True)
class _Notes:
    text: list[int]
    """The committed tokens as the draft reads them: without the `skipped` ones."""
    agreed: int
    """The draft's cache is known to hold this many of them."""
    skipped: int = 0


class ModelDrafter:
    origin = "draft"

    def __init__(self, model: Model, prefix_cache: bool = True) -> None:
        self._model = model
        self._ledger = Ledger(model, prefix_cache)

    def unread(self, sequence: Sequence) -> range | None:
        notes = self._notes(sequence)
        length = len(notes.text) + len(sequence.guesses)
        if length > self._model.context_length:  # the target goes on alone
            return None
        return range(self._read(sequence, notes), length)

    def skim(self, sequence: Sequence) -> None:
        notes = self._notes(sequence)
        notes.skipped += skim(notes.text, notes.agreed)

    def offer(self, sequences: list[Sequence]) -> list[Offer | None]:
        model = self._model
        rows: dict[Sequence, Row] = {}
        room = model.max_width
        for sequence in sequences:
            if len(rows) < model.max_rows and (row := self._row(sequence, room)) is not None:
                rows[sequence] = row
                room -= model.padded(len(row.tokens))
        offers: dict[Sequence, Offer | None] = {}
        if rows:
            scores = self._ledger.forward(list(rows.values()))
            for index, sequence in enumerate([sequence for sequence, row in rows.items() if row.wanted]):
                try:
                    offers[sequence] = self._offer(sequence.sampler, scores, index)
                except SpecdecError as error:
                    self.release(sequence.slot)
                    sequence.fail(error)
        return [offers.get(sequence) for sequence in sequences]

    def release(self, slot: int) -> None:
        self._ledger.release(slot)

    def _notes(self, sequence: Sequence) -> _Notes:
        """The request's notes, brought up to its committed tokens."""
        tokens = sequence.tokens
        notes: _Notes | None = sequence.notes.get(self.origin)
        if notes is None:
            agreed = self._ledger.adopt(sequence.slot, tokens, sequence.options.cache_key)
            notes = sequence.notes[self.origin] = _Notes([], agreed)
        text, held = notes.text, self._ledger.held[sequence.slot]
        text += tokens[len(text) + notes.skipped :]
        notes.agreed = common_prefix(held, text, min(notes.agreed, len(held)))
        return notes

    def _read(self, sequence: Sequence, notes: _Notes) -> int:
        """How much of the text and the guesses is cached. Never all: the last is to be scored."""
        read, held = notes.agreed, self._ledger.held[sequence.slot]
        if read == len(notes.text):
            for guess in sequence.guesses:
                if read == len(held) or held[read] != guess.token:
                    break
                read += 1
        return min(read, len(notes.text) + len(sequence.guesses) - 1)

    def _row(self, sequence: Sequence, room: int) -> Row | None:
        """The tokens to read next: all that are unread, if they fit in `room`."""
        notes = self._notes(sequence)
        start = self._read(sequence, notes)
        unread = notes.text[start : start + room + 1]
        unread += [guess.token for guess in sequence.guesses[max(0, start - len(notes.text)) :]]
        size = fitting(self._model, len(unread), room)
        if not size or start + len(unread) > self._model.context_length:
            return None
        return Row(
            sequence.slot, start, unread[:size], int(size == len(unread)), sequence.sampler.temperature
        )

    def _offer(self, sampler: Sampler, scores: Scores, index: int) -> Offer | None:
        mass = scores.mass.item(index)
        if not 0 < mass < math.inf:
            raise not_a_number(self._model)
        q, token = None, None
        if sampler.is_plain_greedy:
            token, confidence = scores.top_ids.item(index, 0), 1 / mass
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
            return None
        level = bisect_right(_CONFIDENCE_CLASSES, confidence)
        return Offer(self.origin, token, level, _PRIORS[level], q, belief, leaders)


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
    return math.exp(gap) / float(scores.mass.item(index))
