"""Guesses by lookup: what followed the longest known suffix, in the text itself or in an earlier answer."""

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
"""A short match in another answer is more often an accident."""


@dataclass(slots=True)
class _State:
    tenant: bytes
    own: SuffixIndex = field(default_factory=SuffixIndex)
    earlier: tuple[SuffixIndex, ...] = ()
    matches: list[Match] = field(default_factory=list)
    """The end of the answer, in each of `earlier`."""


class LookupDrafter(Drafter):
    """With a `history`, requests that have the same `cache_key` draw on each other's finished answers."""

    def __init__(self, history: History | None = None) -> None:
        self._history = history
        self._states: dict[Sequence, _State] = {}

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        return list(map(self._draft, sequences, budgets))

    def release(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence, None)
        if state and self._history and sequence.finish_reason not in (None, "error"):
            self._history.add(state.tenant, sequence.tokens[sequence.prompt_length :])

    def _catch_up(self, sequence: Sequence) -> _State:
        if (state := self._states.get(sequence)) is None:  # built only now, after the first token is out
            state = self._states[sequence] = _State(tenant_of(sequence.options.cache_key))
        tokens = sequence.tokens[state.own.size :]
        for token in tokens:
            state.own.append(token)
        if self._history and (earlier := self._history.indexes(state.tenant)) is not state.earlier:
            state.earlier, state.matches = earlier, [Match(0, 0)] * len(earlier)
            tokens = [START, *sequence.tokens[sequence.prompt_length :]][-_LENGTH_CLASSES[-1] :]
        if state.earlier:
            for token in tokens:
                state.matches = _extended(state.earlier, state.matches, token)
        return state

    def _draft(self, sequence: Sequence, budget: Budget) -> Iterator[Offer]:
        state = self._catch_up(sequence)
        indexes, matches = (state.own, *state.earlier), [state.own.longest_repeat(), *state.matches]
        for guess in budget.guesses:
            matches = _extended(indexes, matches, guess.token)
        while (offer := _best_offer(indexes, matches)) and offer.token is not None:
            yield offer
            matches = _extended(indexes, matches, offer.token)


def _extended(indexes: tuple[SuffixIndex, ...], matches: list[Match], token: int) -> list[Match]:
    return [index.extended(match, token) for index, match in zip(indexes, matches, strict=True)]


def _best_offer(indexes: tuple[SuffixIndex, ...], matches: list[Match]) -> Offer | None:
    """The first index is the text's own, and wins a tie."""
    best = None
    for index, match in zip(indexes, matches, strict=True):
        if match.length:
            token, unrivalled = index.sequel(match)
            length_class, is_own = bisect_right(_LENGTH_CLASSES, match.length), index is indexes[0]
            prior = (_PRIORS if is_own else _EARLIER_PRIORS)[length_class] * (1.0 if unrivalled else 0.6)
            if token != START and (best is None or prior > best.prior):
                best = Offer("lookup", token, (length_class, unrivalled, is_own), prior)
    return best
