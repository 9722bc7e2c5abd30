"""Guesses from a head: a layer or a few, which read the target's own hidden states.

EAGLE-3 (Li et al., 2025) and multi-token prediction (DeepSeek-AI, 2024) draft step by step. DFlash
(Chen et al., 2026) drafts a whole block in one pass.
"""

from collections.abc import Iterable, Iterator

from specdec.core.draft import Outcome
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.sequence import Sequence
from specdec.model import Alternative, Head, Row, Scores, fitting, not_a_number
from specdec.sampling.guess import Guess
from specdec.speculation.drafters.model_offer import is_finite, model_offer
from specdec.speculation.proposal import Budget, ModelBasedDrafter, Offer


class HeadDrafter(ModelBasedDrafter):
    """What both kinds share. The target has a hidden state for each token of a text but the last.

    Those positions are the head's *context*. Whatever it computes after them rests on guesses, and is dropped
    after the round, even where the guesses held: the target's own hidden states are better.
    """

    def __init__(self, head: Head, manager: KVCacheManager) -> None:
        self._head, self._manager, self._cache = head, manager, manager.add_model(head.model)
        self._slots: dict[Sequence, int] = {}

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        asked, size = list(zip(sequences, budgets, strict=True)), self._head.model.max_rows
        drafts: dict[Sequence, Iterable[Offer]] = {}
        for first in range(0, len(asked), size):
            drafts |= self._pass(asked[first : first + size])
        return [drafts.get(sequence, ()) for sequence in sequences]

    def _pass(self, asked: list[tuple[Sequence, Budget]]) -> dict[Sequence, Iterable[Offer]]:
        model, rows = self._head.model, {}
        room, logits = model.max_width, model.max_logits
        for sequence, (guesses, _) in asked:
            if (unread := self.unread(sequence, guesses)) is None:
                continue
            row = self._row(sequence, guesses, unread.start, room)
            if row.tokens and row.num_logits <= logits:
                rows[sequence] = row
                room, logits = room - model.padded(len(row.tokens)), logits - row.num_logits
        drafts: dict[Sequence, Iterable[Offer]] = {}
        if rows:
            scores, first = self._cache.forward(list(rows.values())), 0
            if self._head.block:  # a block's offers are read one by one, with other sequences' passes between
                scores = Scores(
                    scores.top_ids.copy(), scores.top_logits.copy(), scores.denominator.copy(), scores.logits
                )
            for sequence, row in rows.items():
                drafts[sequence] = self._draft(sequence, scores, range(first, first + row.num_logits))
                first += row.num_logits
        return drafts

    def on_verified(self, outcome: Outcome) -> None:
        sequence, row = outcome.sequence, outcome.row
        length = len(sequence.tokens) - len(outcome.choices)
        if sequence in self._slots:
            del self._cache.tokens[row.slot][length - 1 :]
        if len(outcome.choices) > outcome.accepted + 1:  # an alternative held, and gave a bonus token
            position = length + outcome.accepted
            self._head.keep(row.slot, Alternative(position, sequence.tokens[position]))

    def release(self, sequence: Sequence) -> None:
        if (slot := self._slots.pop(sequence, None)) is not None:
            del self._cache.tokens[slot][len(sequence.tokens) - 1 :]

    def _cached(self, sequence: Sequence) -> list[int]:
        """What the head's cache holds for this sequence: at first, the longest prefix that any slot has."""
        if sequence not in self._slots:
            slot = self._slots[sequence] = self._manager.slot(sequence)
            context = self._context(sequence, 0, len(sequence.tokens) - 1)
            self._cache.adopt(slot, context or [0], sequence.options.cache_key)
        return self._cache.tokens[self._slots[sequence]]

    def _draft(self, sequence: Sequence, scores: Scores, positions: range) -> Iterator[Offer]:
        """Lazy, so that each offer meets the sampler at its own position."""
        for index in positions:
            if not is_finite(scores, index):
                self._cache.release(self._slots[sequence])
                raise not_a_number(self._head.model)
            if (offer := model_offer("head", sequence.sampler, scores, index)) is None:
                return
            yield offer

    def _context(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """The ids that go with the hidden states of these positions."""
        raise NotImplementedError

    def _row(self, sequence: Sequence, guesses: list[Guess], start: int, room: int) -> Row:
        """The tokens to read next: all that are unread, if they fit in `room`."""
        raise NotImplementedError


class StepHeadDrafter(HeadDrafter):
    """From the hidden state at one position and the token at the next, it predicts the state and the token
    after those. So a guess takes a pass, and a pass can read only one guess."""

    def unread(self, sequence: Sequence, guesses: list[Guess]) -> range | None:
        cached, context = self._cached(sequence), len(sequence.tokens) - 1
        end = context + len(guesses)
        if not 0 < end <= self._head.model.context_length:
            return None
        if guesses and (len(cached) < end - 1 or cached[context : end - 1] != _tokens(guesses[:-1])):
            return None  # another drafter went on without it
        return range(min(len(cached), end - 1), end)

    def _context(self, sequence: Sequence, start: int, end: int) -> list[int]:
        return sequence.tokens[start + 1 : end + 1]

    def _row(self, sequence: Sequence, guesses: list[Guess], start: int, room: int) -> Row:
        unread = _tokens(guesses[-1:]) or self._context(sequence, start, start + room + 1)
        size = fitting(self._head.model, len(unread), room)
        scored = int(size == len(unread))
        return Row(self._slots[sequence], start, unread[:size], scored, sequence.sampler.temperature)


class BlockHeadDrafter(HeadDrafter):
    """After the context it reads the text's last token and some masks, and guesses at all of them at once."""

    def unread(self, sequence: Sequence, guesses: list[Guess]) -> range | None:
        context = len(sequence.tokens) - 1
        if guesses or context + self._head.block > self._head.model.context_length:
            return None
        return range(min(len(self._cached(sequence)), context), context + 1)  # the block counts as one step

    def _context(self, sequence: Sequence, start: int, end: int) -> list[int]:
        offset = self._head.context_offset
        return [offset + token for token in sequence.tokens[start:end]]

    def _row(self, sequence: Sequence, guesses: list[Guess], start: int, room: int) -> Row:
        head, slot, end = self._head, self._slots[sequence], len(sequence.tokens) - 1
        context = self._context(sequence, start, min(end, start + room))
        if end - start + head.block > room:
            return Row(slot, start, context, 0)
        block = [sequence.tokens[-1], *[head.mask_token] * (head.block - 1)]
        return Row(slot, start, context + block, head.guesses, sequence.sampler.temperature)


def _tokens(guesses: list[Guess]) -> list[int]:
    return [guess.token for guess in guesses]
