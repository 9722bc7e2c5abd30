"""Prompt lookup: the draft is what followed the text's last n-gram where it occurred before.

The n-gram has no fixed size. It is the longest suffix that occurs earlier in the text or in an earlier
answer.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from specdec.core.sequence import Sequence
from specdec.speculation.drafters.history import START, History, tenant_of
from specdec.speculation.drafters.suffixes import Match, SuffixIndex
from specdec.speculation.proposal import Budget, Drafter, Offer

_LENGTH_CLASSES = (2, 3, 4, 6, 10, 20, 40)
_PRIORS = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94)
_EARLIER_PRIORS = (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.88, 0.94)
"""The priors for a match in an earlier answer, where a short n-gram is more often an accident."""


@dataclass(slots=True)
class _State:
    tenant: bytes | None
    own: SuffixIndex = field(default_factory=SuffixIndex)
    earlier: tuple[SuffixIndex, ...] = ()
    matches: list[Match] = field(default_factory=list)
    """The longest match for the end of the answer, in each index of `earlier`."""
    drafted: list[int] = field(default_factory=list)
    draft_matches: list[Match] = field(default_factory=list)
    """The matches in all indexes after `drafted`. A round asks again after other drafters' tokens."""


class LookupDrafter(Drafter):
    """Drafts by prompt lookup (n-gram matching), with no model.

    With a `history`, requests that give the same `cache_key` also draw on each other's finished answers.
    """

    def __init__(self, history: History | None = None) -> None:
        self._history = history
        self._states: dict[Sequence, _State] = {}

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        return list(map(self._draft, sequences, budgets))

    def release(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence, None)
        if state and state.tenant and self._history and sequence.finish_reason not in (None, "error"):
            self._history.add(state.tenant, sequence.tokens[sequence.prompt_length :])

    def _catch_up(self, sequence: Sequence) -> _State:
        state = self._states.get(sequence)
        if state is None:
            # The index is built only now, so that it does not delay the first token.
            state = self._states[sequence] = _State(tenant_of(sequence.options))
        tokens = sequence.tokens[state.own.size :]
        for token in tokens:
            state.own.append(token)
        earlier = self._history.indexes(state.tenant) if self._history and state.tenant else state.earlier
        if tokens or earlier is not state.earlier:
            state.draft_matches = []
        if earlier is not state.earlier:
            state.earlier = earlier
            state.matches = [Match(0, 0)] * len(earlier)
            tokens = [START, *sequence.tokens[sequence.prompt_length :]][-_LENGTH_CLASSES[-1] :]
        if state.earlier:
            for token in tokens:
                state.matches = _extended(state.earlier, state.matches, token)
        return state

    def _draft(self, sequence: Sequence, budget: Budget) -> Iterator[Offer]:
        state = self._catch_up(sequence)
        indexes = (state.own, *state.earlier)
        drafted = [draft_token.token for draft_token in budget.guesses]
        if not state.draft_matches or drafted[: len(state.drafted)] != state.drafted:
            state.drafted = []
            state.draft_matches = [state.own.longest_repeat(), *state.matches]
        for token in drafted[len(state.drafted) :]:
            state.draft_matches = _extended(indexes, state.draft_matches, token)
        state.drafted = drafted
        matches = state.draft_matches
        while True:
            offer = _best_offer(indexes, matches)
            if offer is None or offer.token is None:
                return
            yield offer
            matches = _extended(indexes, matches, offer.token)


def _extended(indexes: tuple[SuffixIndex, ...], matches: list[Match], token: int) -> list[Match]:
    return [index.extended(match, token) for index, match in zip(indexes, matches, strict=True)]


def _best_offer(indexes: tuple[SuffixIndex, ...], matches: list[Match]) -> Offer | None:
    """Return the offer with the highest prior. The first index is the text's own, and wins a tie."""
    best = None
    for index, match in zip(indexes, matches, strict=True):
        if match.length:
            token, unrivalled = index.sequel(match)
            length_class = bisect_right(_LENGTH_CLASSES, match.length)
            is_own = index is indexes[0]
            prior = (_PRIORS if is_own else _EARLIER_PRIORS)[length_class] * (1.0 if unrivalled else 0.6)
            if token != START and (best is None or prior > best.prior):
                best = Offer("lookup", token, (length_class, unrivalled, is_own), prior)
    return best
