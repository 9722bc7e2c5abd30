"""Guesses from a small model that shares the target's tokenizer."""

import math
from bisect import bisect_right
from functools import partial

from specdec.decoding.ledger import Ledger, common_prefix
from specdec.decoding.proposal import Offer
from specdec.decoding.sampler import Sampler
from specdec.decoding.sequence import Sequence
from specdec.errors import SpecdecError
from specdec.model import Floats, Ids, Model, Row, Scores, fitting, not_a_number

_CONFIDENCE_CLASSES = (0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98)
_PRIORS = (0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94)


class ModelDrafter:
    origin = "draft"

    def __init__(self, model: Model, prefix_cache: bool = True) -> None:
        self._model = model
        self._ledger = Ledger(model, prefix_cache)

    def lag(self, sequence: Sequence) -> int | None:
        length = len(sequence.tokens) + len(sequence.guesses)
        if length > self._model.context_length:  # the target goes on alone
            return None
        return length - self._read(sequence)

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

    def _read(self, sequence: Sequence) -> int:
        """How much of the sequence and its guesses is cached. Never all: the last is to be scored."""
        tokens, guesses, held = sequence.tokens, sequence.guesses, self._ledger.held[sequence.slot]
        agreed: int | None = sequence.notes.get(self.origin)
        if agreed is None:
            agreed = self._ledger.adopt(sequence.slot, tokens, sequence.options.cache_key)
        read = sequence.notes[self.origin] = common_prefix(held, tokens, min(agreed, len(held)))
        if read == len(tokens):
            for guess in guesses:
                if read == len(held) or held[read] != guess.token:
                    break
                read += 1
        return min(read, len(tokens) + len(guesses) - 1)

    def _row(self, sequence: Sequence, room: int) -> Row | None:
        """The tokens to read next: all that are unread, if they fit in `room`."""
        start = self._read(sequence)
        unread = sequence.tokens[start : start + room + 1]
        unread += [guess.token for guess in sequence.guesses[max(0, start - len(sequence.tokens)) :]]
        size = fitting(self._model, len(unread), room)
        if not size or start + len(unread) > self._model.context_length:
            return None
        return Row(
            sequence.slot, start, unread[:size], int(size == len(unread)), sequence.sampler.temperature
        )

    def _offer(self, sampler: Sampler, scores: Scores, index: int) -> Offer | None:
        mass = scores.mass.item(index)
        if not math.isfinite(mass):
            raise not_a_number(self._model)
        q, token = None, None
        if sampler.is_plain_greedy:
            token, confidence = scores.top_ids.item(index, 0), 1 / mass
            belief = partial(_belief_from_scores, scores, index)
        elif (view := sampler.draft_view(scores, index)) is not None:
            ids, weights, q = view
            weights = weights / weights.sum()
            leader = weights.argmax()
            confidence, belief = float(weights[leader]), partial(_belief, ids, weights)
            token = int(ids[leader]) if q is None else None
        else:
            return None
        level = bisect_right(_CONFIDENCE_CLASSES, confidence)
        return Offer(self.origin, token, level, _PRIORS[level], q, belief)


def _belief(ids: Ids, weights: Floats, token: int) -> float:
    known = ids.tolist()
    return float(weights[known.index(token)]) if token in known else 0.0


def _belief_from_scores(scores: Scores, index: int, token: int) -> float:
    leaders = scores.top_ids[index, :8].tolist()
    if token not in leaders:
        return 0.0
    gap = scores.top_logits.item(index, leaders.index(token)) - scores.top_logits.item(index, 0)
    return math.exp(gap) / float(scores.mass.item(index))
