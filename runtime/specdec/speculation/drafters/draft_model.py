"""Draft tokens from a small model that shares the target's tokenizer."""

from collections.abc import Iterable
from dataclasses import dataclass

from specdec.core.draft import Outcome
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.sequence import Sequence
from specdec.kv_cache import BlockTable, Boundaries, SequenceInput, common_prefix
from specdec.model import Model, fitting
from specdec.sampling.draft_token import DraftToken
from specdec.speculation.drafters.model_offer import model_offers
from specdec.speculation.drafters.skimming import skim
from specdec.speculation.proposal import Budget, ModelBasedDrafter, Offer
from specdec.vision.prompt import PromptImages


@dataclass(slots=True)
class _State:
    table: BlockTable
    text: list[int]
    """The committed tokens as the draft model reads them, which is without those that it skimmed over."""
    agreed: int
    """The draft model's cache is known to hold this many tokens of `text`."""
    images: PromptImages | None
    """None if the draft model does not see them."""


class DraftModelDrafter(ModelBasedDrafter):
    """Drafts with a small model, one pass a token. On a GPU several passes are chained in one run."""

    def __init__(self, model: Model, manager: KVCacheManager) -> None:
        super().__init__(manager.add_model(model))
        self._model = model
        self.takes_trees = model.max_branch_tokens > 0
        self._states: dict[Sequence, _State] = {}

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        if len(sequences) > 1 and sequences[0] is sequences[-1]:
            return self._propose_after_nodes(sequences[0], budgets)
        model = self._model
        room = model.max_batch_tokens
        inputs: dict[Sequence, SequenceInput] = {}
        for sequence, budget in zip(sequences, budgets, strict=True):
            if len(inputs) >= model.max_batch_sequences:
                continue
            if item := self._input(sequence, budget.guesses, room):
                inputs[sequence] = item
                room -= model.padded(len(item.tokens))
        if not inputs:
            return [()] * len(sequences)
        steps = self.run(list(inputs.values()), budgets)
        drafts: dict[Sequence, Iterable[Offer]] = {}
        for sequence, item in inputs.items():
            state = self._states[sequence]
            self.cache.commit(state.table, min(len(state.table.tokens), item.settled))
            if item.num_logits:
                positions = [(scores, len(drafts)) for scores in steps]
                drafts[sequence] = model_offers("draft", model, sequence.sampler, positions)
        return [drafts.get(sequence, ()) for sequence in sequences]

    def _propose_after_nodes(self, sequence: Sequence, budgets: list[Budget]) -> list[Iterable[Offer]]:
        """One pass reads the paths to all the nodes as a tree. Only the first path stays in the cache."""
        model = self._model
        state = self._state(sequence)
        paths = [[state.text[-1], *(guess.token for guess in budget.guesses)] for budget in budgets]
        root = len(state.text) - 1
        # A branch must fork within the input, so that may start with tokens that are cached already.
        shared = min([common_prefix(paths[0], path, 1) for path in paths])
        start = min(self._cached(state, budgets[0].guesses), root + shared - 1)
        tokens, parents, ends = _as_tree(
            [state.text[start:root] + path[max(0, start - root) :] for path in paths]
        )
        num_logits = len(tokens) - min(ends)
        fits = (
            len(tokens) <= min(model.max_logits, model.max_branch_tokens)
            and all(self._can_read(state, budget.guesses) for budget in budgets)
            and (state.images is None or state.images.is_ready(start))
            and self.cache.reserve(state.table, root + max(map(len, paths)))
        )
        if not fits:
            return [*self.propose([sequence], budgets[:1]), *[()] * (len(budgets) - 1)]
        item = SequenceInput(
            state.table.slot, start, tokens, num_logits, sequence.sampler.temperature, parents, root
        )
        (scores,) = self.run([item], budgets)
        self.cache.commit(state.table, root)
        return [model_offers("draft", model, sequence.sampler, [(scores, end - min(ends))]) for end in ends]

    def on_verified(self, outcome: Outcome) -> None:
        if state := self._states.get(outcome.sequence):
            state.text += [choice.token for choice in outcome.choices]

    def release(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence, None):
            self.cache.close(state.table, self._agreed(state))

    def unread(self, sequence: Sequence, drafted: list[DraftToken]) -> range | None:
        state = self._state(sequence)
        if not self._can_read(state, drafted):
            return None
        return range(self._cached(state, drafted), len(state.text) + len(drafted))

    def seconds_to_encode(self, sequence: Sequence) -> float:
        state = self._state(sequence)
        return state.images.seconds_to_encode(self._cached(state, [])) if state.images else 0.0

    def skip_images(self, sequence: Sequence) -> None:
        if self._state(sequence).images:
            self.release(sequence)
            self._open(sequence, None)

    def skim(self, sequence: Sequence, drafted: list[DraftToken]) -> None:
        self.skip_images(sequence)  # skimming would move them
        state = self._state(sequence)
        skim(state.text, state.agreed)
        if state.table.boundaries:  # they would now lie inside messages
            state.table.boundaries = Boundaries([])

    def _state(self, sequence: Sequence) -> _State:
        return self._states.get(sequence) or self._open(sequence, sequence.draft_images)

    def _open(self, sequence: Sequence, images: PromptImages | None) -> _State:
        """Without `images` of its own, the model reads the text around the target's."""
        text, boundaries = list(sequence.cache_tokens), sequence.boundaries
        if sequence.images and not images:
            text = sequence.images.left_out(text)
            boundaries = boundaries and Boundaries([])  # strangers with other images have the same text
        table = self.cache.open(sequence.owner, text, boundaries=boundaries)
        table.images = images
        state = self._states[sequence] = _State(table, text, len(table.tokens), images)
        return state

    def _can_read(self, state: _State, drafted: list[DraftToken]) -> bool:
        """True if the text and the draft fit the model's context, and the draft could be rolled back."""
        model = self._model
        return len(state.text) + len(drafted) <= model.context_length and len(drafted) < model.max_rollback

    def _agreed(self, state: _State) -> int:
        held = state.table.tokens
        state.agreed = common_prefix(held, state.text, min(state.agreed, len(held)))
        return state.agreed

    def _cached(self, state: _State, drafted: list[DraftToken]) -> int:
        """Return how many tokens of the text and the draft are cached, short of the last.

        The last token is always read again, because its logits are needed.
        """
        held = state.table.tokens
        count = self._agreed(state)
        if count == len(state.text):
            for draft_token in drafted:
                if count == len(held) or held[count] != draft_token.token:
                    break
                count += 1
        return self.cache.resume_point(state.table, min(count, len(state.text) + len(drafted) - 1))

    def _input(self, sequence: Sequence, drafted: list[DraftToken], room: int) -> SequenceInput | None:
        """The tokens to read next: all that are unread, if they fit in `room`."""
        state = self._state(sequence)
        table = state.table
        is_far_behind = len(table.tokens) + self.cache.block_size < len(state.text)
        if is_far_behind and self._agreed(state) == len(table.tokens):
            # Another sequence may have put the same prompt into the prefix cache meanwhile.
            self.cache.reuse(table, state.text)
        start = self._cached(state, drafted)
        if state.images and not state.images.is_ready(start):
            return None
        unread = state.text[start : start + room + 1]
        unread += [draft_token.token for draft_token in drafted[max(0, start - len(state.text)) :]]
        size = self.cache.chunk(table, start, fitting(self._model, len(unread), room))
        if state.images and (end := state.images.chunk_end(start, start + size)) <= start + room:
            size = end - start
        if not (size and self._can_read(state, drafted) and self.cache.reserve(table, start + size)):
            return None
        return SequenceInput(
            table.slot,
            start,
            unread[:size],
            num_logits=int(size == len(unread)),
            temperature=sequence.sampler.temperature,
            settled=len(state.text) - 1,  # The last token may be scored again.
        )


def _as_tree(paths: list[list[int]]) -> tuple[list[int], list[int], list[int]]:
    """Merge paths that start alike. Returns the tokens, their parents, and the index of each path's last."""
    nodes: dict[tuple[int, int], int] = {}  # by parent and token
    ends = []
    for path in paths:
        node = -1
        for token in path:
            node = nodes.setdefault((node, token), len(nodes))
        ends.append(node)
    return [token for _, token in nodes], [parent for parent, _ in nodes], ends
