"""Draft tokens from a head: a layer or a few, which read the target's own hidden states.

EAGLE-3 (Li et al., 2025) and multi-token prediction (DeepSeek-AI, 2024) draft step by step, as Gemma 4's
assistants do. DFlash (Chen et al., 2026), DFlash 2, DSpark and P-EAGLE draft a whole block in one pass.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from specdec.core.draft import Outcome
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.sequence import Sequence
from specdec.kv_cache import BlockTable, SequenceInput
from specdec.model import TARGET_BLOCKS, TARGET_LENGTHS, BlockScores, Head, Scores, fitting
from specdec.sampling.draft_token import DraftToken
from specdec.speculation.drafters.model_offer import model_offers
from specdec.speculation.proposal import Budget, ModelBasedDrafter, Offer


@dataclass(slots=True)
class _State:
    table: BlockTable
    context_read: int
    """How many of the table's positions were computed from the target's own hidden states."""
    drafted: list[int] = field(default_factory=list)
    """For an assistant: the draft tokens that it has read in this round."""


class HeadDrafter(ModelBasedDrafter):
    """The base of every kind of head drafter.

    The target has a hidden state for each token of a text but the last. Those positions are the head's
    *context*. Whatever the head computes after them rests on draft tokens, and is dropped after the round
    even where those were accepted, because the target's own hidden states are better.
    """

    def __init__(self, head: Head, manager: KVCacheManager) -> None:
        super().__init__(manager.add_model(head.model))
        self._head = head
        self.num_masks = max(0, head.block - 1)
        self._manager = manager
        self._states: dict[Sequence, _State] = {}

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        size = self._head.model.max_batch_sequences
        drafts: dict[Sequence, Iterable[Offer]] = {}
        for first in range(0, len(sequences), size):
            drafts |= self._pass(sequences[first : first + size], budgets[first : first + size])
        return [drafts.get(sequence, ()) for sequence in sequences]

    def _pass(self, sequences: list[Sequence], budgets: list[Budget]) -> dict[Sequence, Iterable[Offer]]:
        model = self._head.model
        inputs = self._inputs(sequences, budgets)
        if not inputs:
            return {}
        extras = {
            TARGET_BLOCKS: [self._manager.table(sequence).ids for sequence in inputs],
            TARGET_LENGTHS: [self._from_target(sequence) for sequence in inputs],
        }
        steps = self.run(list(inputs.values()), budgets, extras)
        if len(steps) > 1 or self._head.block or model.max_batch_sequences == 1:
            # The scores are copied, because another pass may overwrite them before all are read.
            steps = [_copied(scores) for scores in steps]
        drafts: dict[Sequence, Iterable[Offer]] = {}
        first = 0
        for sequence, item in inputs.items():
            state = self._states[sequence]
            state.context_read = min(len(state.table.tokens), self._from_target(sequence))
            self.cache.commit(state.table, state.context_read)
            positions = self._positions(sequence, steps, range(first, first + item.num_logits))
            drafts[sequence] = model_offers("head", model, sequence.sampler, positions)
            first += item.num_logits
        return drafts

    def _from_target(self, sequence: Sequence) -> int:
        """Up to which position the next pass reads the target's hidden states."""
        return len(sequence.tokens) - 1

    def _positions(
        self, sequence: Sequence, steps: list[Scores], indices: range
    ) -> Iterable[tuple[Scores, int]]:
        """Where the scores of each draft token lie."""
        if self._head.condition and indices:
            block = self._head.condition(steps[0], indices, sequence.sampler.temperature)
            return _conditioned(block, sequence, len(indices))
        return [(scores, index) for scores in steps for index in indices]

    def _inputs(self, sequences: list[Sequence], budgets: list[Budget]) -> dict[Sequence, SequenceInput]:
        model = self._head.model
        token_room = model.max_batch_tokens
        logit_room = model.max_logits
        inputs = {}
        for sequence, budget in zip(sequences, budgets, strict=True):
            if (unread := self.unread(sequence, budget.guesses)) is None:
                continue
            item = self._input(sequence, budget.guesses, unread.start, token_room)
            end = item.start + len(item.tokens)
            if (
                item.tokens
                and item.num_logits <= logit_room
                and self.cache.reserve(self._table(sequence), end)
            ):
                inputs[sequence] = item
                token_room -= model.padded(len(item.tokens))
                logit_room -= item.num_logits
        return inputs

    def on_verified(self, outcome: Outcome) -> None:
        sequence = outcome.sequence
        if state := self._states.get(sequence):
            del state.table.tokens[state.context_read :]

    def release(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence, None):
            self.cache.close(state.table, state.context_read)

    def _table(self, sequence: Sequence) -> BlockTable:
        """The head's own cache of this sequence, which starts from the longest cached prefix."""
        if sequence not in self._states:
            context = self._context(sequence, 0, len(sequence.tokens) - 1)
            boundaries = sequence.boundaries and sequence.boundaries.translated(
                context[: sequence.prompt_length - 1]
            )
            table = self.cache.open(sequence.owner, context, boundaries=boundaries)
            self._states[sequence] = _State(table, len(table.tokens))
        return self._states[sequence].table

    def _context(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """The ids that go with the hidden states of these positions."""
        raise NotImplementedError

    def _input(self, sequence: Sequence, drafted: list[DraftToken], start: int, room: int) -> SequenceInput:
        """The tokens to read next: all that are unread, if they fit in `room`."""
        raise NotImplementedError


class StepHeadDrafter(HeadDrafter):
    """Drafts one token a pass, as EAGLE-3 and multi-token prediction do.

    From the hidden state at one position and the token at the next, the head predicts the state and the token
    after those. So a draft can only go on from the head's own last prediction.
    """

    def unread(self, sequence: Sequence, drafted: list[DraftToken]) -> range | None:
        cached = self._table(sequence).tokens
        context = len(sequence.tokens) - 1
        end = context + len(drafted)
        if not 0 < end <= self._head.model.context_length:
            return None
        if drafted and (len(cached) != end - 1 or cached[context:] != _ids(drafted[:-1])):
            # Another drafter extended the draft, so the head has no hidden state to go on from.
            return None
        return range(min(len(cached), end - 1), end)

    def _context(self, sequence: Sequence, start: int, end: int) -> list[int]:
        return sequence.cache_tokens[start + 1 : end + 1]

    def _input(self, sequence: Sequence, drafted: list[DraftToken], start: int, room: int) -> SequenceInput:
        unread = _ids(drafted[-1:]) or self._context(sequence, start, start + room + 1)
        size = fitting(self._head.model, len(unread), room)
        slot = self._table(sequence).slot
        return SequenceInput(
            slot, start, unread[:size], int(size == len(unread)), sequence.sampler.temperature
        )


class AssistantDrafter(StepHeadDrafter):
    """Drafts one token a pass, as Gemma 4's assistants do.

    An assistant attends to the target's keys and values alone, and its position stands still. So each further
    step reads the context's last position again, with the newest draft token and its own last prediction.
    """

    def max_steps(self, sequences: list[Sequence]) -> int:
        return 1  # A chained pass would move on by a position.

    def unread(self, sequence: Sequence, drafted: list[DraftToken]) -> range | None:
        if not drafted:
            return super().unread(sequence, drafted)
        cached = len(self._table(sequence).tokens)
        context = len(sequence.tokens) - 1
        if not 0 < cached == context or self._states[sequence].drafted != _ids(drafted[:-1]):
            return None
        return range(context - 1, context)

    def _inputs(self, sequences: list[Sequence], budgets: list[Budget]) -> dict[Sequence, SequenceInput]:
        inputs = super()._inputs(sequences, budgets)
        for sequence, budget in zip(sequences, budgets, strict=True):
            if sequence in inputs:
                self._states[sequence].drafted = _ids(budget.guesses)
        return inputs

    def _from_target(self, sequence: Sequence) -> int:
        return super()._from_target(sequence) - bool(self._states[sequence].drafted)


class BlockHeadDrafter(HeadDrafter):
    """Drafts a whole block in one pass, as DFlash, DFlash 2 and DSpark do.

    After the context, the head reads the text's last token and some mask tokens, and predicts all of them at
    once.
    """

    def max_steps(self, sequences: list[Sequence]) -> int:
        return 1

    def unread(self, sequence: Sequence, drafted: list[DraftToken]) -> range | None:
        context = len(sequence.tokens) - 1
        if drafted or context + self._head.block > self._head.model.context_length:
            return None
        cached = len(self._table(sequence).tokens)
        return range(min(cached, context), context + 1)  # The whole block counts as one position.

    def _context(self, sequence: Sequence, start: int, end: int) -> list[int]:
        offset = self._head.context_offset
        return [offset + token for token in sequence.cache_tokens[start:end]]

    def _input(self, sequence: Sequence, drafted: list[DraftToken], start: int, room: int) -> SequenceInput:
        head = self._head
        slot = self._table(sequence).slot
        end = len(sequence.tokens) - 1
        context = self._context(sequence, start, min(end, start + room))
        if end - start + head.block > room:
            return SequenceInput(slot, start, context, 0)
        block = [sequence.tokens[-1], *[head.mask_token] * (head.block - 1)]
        return SequenceInput(
            slot, start, context + block, head.num_draft_tokens, sequence.sampler.temperature
        )


class ParallelHeadDrafter(StepHeadDrafter):
    """Drafts a whole block in one pass, as P-EAGLE does: EAGLE-3's first step, with mask tokens after it."""

    def max_steps(self, sequences: list[Sequence]) -> int:
        return 1

    def unread(self, sequence: Sequence, drafted: list[DraftToken]) -> range | None:
        if drafted or len(sequence.tokens) - 2 + self._head.block > self._head.model.context_length:
            return None
        return super().unread(sequence, drafted)

    def _input(self, sequence: Sequence, drafted: list[DraftToken], start: int, room: int) -> SequenceInput:
        head = self._head
        slot = self._table(sequence).slot
        context = self._context(sequence, start, start + room + 1)
        tokens = context + [head.mask_token] * (head.block - 1)
        size = fitting(head.model, len(tokens), room)
        if size < len(tokens):  # The text's last token waits for a pass that has room for the masks.
            return SequenceInput(slot, start, context[:-1][:size], 0)
        return SequenceInput(slot, start, tokens, head.num_draft_tokens, sequence.sampler.temperature)


def head_drafter(head: Head, manager: KVCacheManager) -> HeadDrafter:
    if head.kind == "gemma4_assistant":
        return AssistantDrafter(head, manager)
    if head.kind == "peagle":
        return ParallelHeadDrafter(head, manager)
    return (BlockHeadDrafter if head.block else StepHeadDrafter)(head, manager)


def _conditioned(block: BlockScores, sequence: Sequence, length: int) -> Iterator[tuple[Scores, int]]:
    """Score each position only once the sampler has moved over the token that was taken before it."""
    path = [sequence.tokens[-1]]
    for _ in range(length):
        yield block(path), 0
        path.append(sequence.sampler.last_token)


def _ids(drafted: list[DraftToken]) -> list[int]:
    return [draft_token.token for draft_token in drafted]


def _copied(scores: Scores) -> Scores:
    return Scores(
        scores.top_ids.copy(),
        scores.top_logits.copy(),
        scores.denominator.copy(),
        scores.logits,
        scores.on_device,
    )
