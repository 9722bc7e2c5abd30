"""Draft tokens from a small model whose tokenizer differs from the target's.

The text goes to the draft model as bytes, and the bytes of its likeliest token come back as a token of the
target. Its probabilities are over another vocabulary and cannot serve as q. So a draft token is a point mass,
as in prompt lookup, and the output stays exact however badly the two tokenizers match.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.sequence import Sequence
from specdec.kv_cache import BlockTable, Boundaries, SequenceInput, common_prefix
from specdec.model import Model, Scores, fitting, not_a_number
from specdec.sampling.draft_token import DraftToken
from specdec.speculation.drafters.skimming import skim
from specdec.speculation.proposal import Budget, ModelBasedDrafter, Offer
from specdec.tokenizer import Tokenizer
from specdec.tokenizer.spelling import Speller

_CONFIDENCE_CLASSES = (0.15, 0.3, 0.5, 0.7, 0.9)
_PRIORS = (0.15, 0.25, 0.35, 0.5, 0.65, 0.85)
_LONGEST_TAIL = 32
"""After this many target tokens with no space among them, the tail is settled anyway."""
_LEADERS = 8
_MOST_SCORED = 2


@dataclass(slots=True)
class _State:
    """One request in the draft model's tokens. Only its last word is split again as the text grows."""

    ids: list[int]
    settled_ids: int
    """`ids[:settled_ids]` stand for the sequence's first `settled_tokens`, and are not split again."""
    settled_tokens: int = 0
    tail: tuple[int, ...] = ()
    """The target's tokens, committed or drafted, that the rest of `ids` spells."""
    table: BlockTable | None = None
    agreed: int = 0
    """The draft model's cache is known to hold this many of the settled ids."""
    forecast: tuple[int, bytes, int] = (0, b"", 0)
    """The draft model's latest token: the text's length before it, its bytes, and its confidence class."""


class RetokenizedDrafter(ModelBasedDrafter):
    """Drafts with a model of another vocabulary, translating between the two through bytes."""

    def __init__(
        self, model: Model, manager: KVCacheManager, draft_tokenizer: Tokenizer, target_tokenizer: Tokenizer
    ) -> None:
        super().__init__(manager.add_model(model))
        self._model = model
        self._states: dict[Sequence, _State] = {}
        self._draft = Speller(draft_tokenizer)
        self._target = Speller(target_tokenizer)
        # This call builds the speller's table now, so that the first round does not wait for it.
        self._target.first(b" ")
        marked, plain = (draft_tokenizer.encode("a", add_special_tokens=flag) for flag in (True, False))
        # The opening is the draft model's BOS token, if it takes one.
        self._opening = marked[: marked.index(plain[0])] if plain else []

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        model = self._model
        room = model.max_batch_tokens
        most_inputs = min(model.max_batch_sequences, model.max_logits // _MOST_SCORED)
        drafts: dict[Sequence, Iterable[Offer]] = {}
        inputs: dict[Sequence, SequenceInput] = {}
        for sequence, budget in zip(sequences, budgets, strict=True):
            unread = self.unread(sequence, budget.guesses)
            state = self._states[sequence]
            if leftover := self._leftover(sequence, budget.guesses, state):
                offer = self._translate(leftover, state.forecast[2], continued=True)
                drafts[sequence] = [offer] if offer else []
            elif unread and len(inputs) < most_inputs:
                item = self._input(state, unread, room)
                if item:
                    inputs[sequence] = item
                    room -= model.padded(len(item.tokens))
        if inputs:
            (scores,) = self.run(list(inputs.values()), budgets)
            end = 0
            for sequence, item in inputs.items():
                table = self.cache.tables[item.slot]
                self.cache.commit(table, min(len(table.tokens), item.settled))
                if item.num_logits:
                    end += item.num_logits
                    drafts[sequence] = self._lazy_draft(sequence, scores, end - 1, heal=item.num_logits == 2)
        return [drafts.get(sequence, ()) for sequence in sequences]

    def release(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence, None)
        if state and state.table:
            self.cache.close(state.table, len(state.table.tokens))

    def max_steps(self, sequences: list[Sequence]) -> int:
        # Passes cannot be chained, because the host has to translate each token.
        return 1

    def unread(self, sequence: Sequence, drafted: list[DraftToken]) -> range | None:
        state = self._state(sequence, drafted)
        if self._leftover(sequence, drafted, state):
            return range(0)
        if not 0 < len(state.ids) <= self._model.context_length:
            return None
        # One draft token of the target may be two tokens that the draft model has to roll back.
        if 2 * len(drafted) >= self._model.max_rollback:
            return None
        return range(self._read(sequence, state), len(state.ids))

    def skim(self, sequence: Sequence, drafted: list[DraftToken]) -> None:
        state = self._state(sequence, drafted)
        read = self._read(sequence, state)
        settled = state.ids[: state.settled_ids]
        skim(settled, read)
        state.ids[: state.settled_ids] = settled
        state.settled_ids = len(settled)
        if state.table and state.table.boundaries:  # its blocks no longer hold that text
            state.table.boundaries = Boundaries([])

    def _input(self, state: _State, unread: range, room: int) -> SequenceInput | None:
        """The draft's ids to read next: all that are unread, if they fit in `room`."""
        assert state.table
        size = self.cache.chunk(state.table, unread.start, fitting(self._model, len(unread), room))
        if not (size and self.cache.reserve(state.table, unread.start + size)):
            return None
        return SequenceInput(
            state.table.slot,
            unread.start,
            state.ids[unread.start : unread.start + size],
            num_logits=self._num_logits(state) if size == len(unread) else 0,
            settled=max(0, state.settled_ids - _MOST_SCORED),
        )

    def _state(self, sequence: Sequence, drafted: list[DraftToken]) -> _State:
        """Return the sequence in the draft model's tokens, brought up to its last draft token."""
        state = self._states.get(sequence)
        if state is None:
            state = self._states[sequence] = _State(list(self._opening), len(self._opening))
            if images := sequence.images:  # the draft model reads the text around them
                state.settled_tokens = images.extents[-1].stop
                self._respell(state, tuple(images.left_out(sequence.tokens[: state.settled_tokens])))
                state.settled_ids = len(state.ids)
                state.tail = ()
        tokens = sequence.tokens
        cut = self._last_word(tokens, state.settled_tokens)
        if cut > state.settled_tokens:
            self._respell(state, tuple(tokens[state.settled_tokens : cut]))
            state.settled_tokens = cut
            state.settled_ids = len(state.ids)
            state.tail = ()
        tail = (*tokens[state.settled_tokens :], *(draft_token.token for draft_token in drafted))
        if tail != state.tail:
            self._respell(state, tail)
        return state

    def _last_word(self, tokens: list[int], settled: int) -> int:
        """Where the last word begins. Tokenizers split before a space, so what precedes it is final."""
        token_bytes = self._target.tokenizer.token_bytes
        floor = max(settled, len(tokens) - _LONGEST_TAIL)
        for index in range(len(tokens) - 1, floor, -1):
            data = token_bytes(tokens[index])
            if data.startswith(b" ") and data.strip():
                return index
        return settled if floor == settled else len(tokens) - _LONGEST_TAIL // 2

    def _respell(self, state: _State, tail: tuple[int, ...]) -> None:
        data = b"".join(map(self._target.tokenizer.token_bytes, tail))
        if not state.settled_tokens and self._draft.tokenizer.drops_first_space:
            # This tokenizer starts every text with a space, so the draft model expects one.
            data = b" " + data.removeprefix(b" ")
        state.ids[state.settled_ids :] = self._draft.spell(data)
        state.tail = tail

    def _read(self, sequence: Sequence, state: _State) -> int:
        """Return how many ids are cached, short of the last ones, whose logits are needed."""
        if state.table is None:
            # In the draft model's ids, only the end of the text is known to be the end of a message.
            boundaries = sequence.boundaries and Boundaries(state.ids[: state.settled_ids])
            state.table = self.cache.open(sequence.owner, state.ids, boundaries=boundaries)
        held = state.table.tokens
        read = common_prefix(held, state.ids, min(state.agreed, state.settled_ids, len(held)))
        state.agreed = min(read, state.settled_ids)
        read = min(read, len(state.ids) - self._num_logits(state)) if state.ids else 0
        return self.cache.resume_point(state.table, read)

    def _num_logits(self, state: _State) -> int:
        """Return the positions to score. `_healed` needs a second, unless the model chose the last token."""
        chosen = self._draft.tokenizer.token_bytes(state.ids[-1]) == state.forecast[1]
        return 1 if chosen or len(state.ids) == 1 else 2

    def _leftover(self, sequence: Sequence, drafted: list[DraftToken], state: _State) -> bytes:
        """Return the rest of the forecast if the text has followed a part of it. That needs no pass."""
        start, data, _ = state.forecast
        drafted = drafted[max(0, start - len(sequence.tokens)) :]
        since = sequence.tokens[start : start + len(data)] + [draft_token.token for draft_token in drafted]
        spent = b"".join(map(self._target.tokenizer.token_bytes, since))
        return data[len(spent) :] if spent and data.startswith(spent) else b""

    def _lazy_draft(self, sequence: Sequence, scores: Scores, index: int, heal: bool) -> Iterator[Offer]:
        """Yield the offer lazily, so that an error here affects only this sequence."""
        if not 0 < scores.denominator.item(index) < math.inf:
            raise not_a_number(self._model)
        if offer := self._offer(self._states[sequence], scores, index, heal):
            allowed = {token: p for token, p in offer.probabilities.items() if sequence.sampler.allows(token)}
            yield offer._replace(probabilities=allowed)

    def _offer(self, state: _State, scores: Scores, index: int, heal: bool) -> Offer | None:
        denominator = scores.denominator.item(index)
        length = state.settled_tokens + len(state.tail)
        healed = self._healed(state.ids[-1], scores, index - 1) if heal else None
        if healed:
            state.forecast = (length, *healed)
            return self._translate(*healed, continued=True)
        draft = self._draft.tokenizer
        level = bisect_right(_CONFIDENCE_CLASSES, 1 / denominator)
        leader = scores.top_ids.item(index, 0)
        # Special tokens have no bytes to translate. Only the end token has a counterpart in the target.
        if leader in draft.special_ids:
            end = self._target.tokenizer.end_token
            return Offer("draft", end, "end", 0.3) if leader == draft.end_token and end is not None else None
        data = draft.token_bytes(leader)
        state.forecast = (length, data, level)
        offer = self._translate(data, level, continued=False)
        if offer is None or offer.token is None:
            return None
        return offer._replace(probabilities={offer.token: 0.0} | self._probabilities(scores, index))

    def _healed(self, last: int, scores: Scores, index: int) -> tuple[bytes, int] | None:
        """Token healing: the text may end inside one of the draft model's tokens, as " 20" in " 2019".

        If the model prefers such a token to `last`, return the rest of that token and the confidence class.
        """
        token_bytes = self._draft.tokenizer.token_bytes
        begun = token_bytes(last)
        candidates = zip(
            map(token_bytes, scores.top_ids[index].tolist()), scores.top_logits[index], strict=True
        )
        fits = [(data, float(logit)) for data, logit in candidates if data.startswith(begun)]
        if not fits or fits[0][0] == begun:
            return None
        confidence = 1 / sum(math.exp(logit - fits[0][1]) for _, logit in fits)
        return fits[0][0][len(begun) :], bisect_right(_CONFIDENCE_CLASSES, confidence)

    def _translate(self, data: bytes, level: int, continued: bool) -> Offer | None:
        token, _ = self._target.first(data)
        return None if token is None else Offer("draft", token, (level, continued), _PRIORS[level])

    def _probabilities(self, scores: Scores, index: int) -> dict[int, float]:
        """Return the draft model's probabilities that the text goes on with some of the target's tokens."""
        logits = scores.top_logits[index, :_LEADERS].tolist()
        offset = logits[0] + math.log(scores.denominator.item(index))
        probabilities: dict[int, float] = {}
        for id_, logit in zip(scores.top_ids[index, :_LEADERS].tolist(), logits, strict=True):
            data = self._draft.tokenizer.token_bytes(id_)
            token = self._target.first(data)[0] if data else None
            if token is not None:
                probabilities[token] = probabilities.get(token, 0.0) + math.exp(logit - offset)
        return probabilities
