"""Guesses from the text itself: what followed its longest repeated suffix the time before."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from specdec.core.draft import Outcome
from specdec.core.sequence import Sequence
from specdec.speculation.drafters.suffixes import SuffixIndex
from specdec.speculation.proposal import Budget, Drafter, Offer

_LENGTH_CLASSES = (2, 3, 4, 6, 10, 20, 40)
_PRIORS = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94)


class LookupDrafter(Drafter):
    """An index belongs to one request, so nobody's guesses come from another's text."""

    def __init__(self) -> None:
        self._indexes: dict[Sequence, SuffixIndex] = {}

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        return list(map(self._draft, sequences, budgets))

    def on_verified(self, outcome: Outcome) -> None:
        if (index := self._indexes.get(outcome.sequence)) is not None:
            for choice in outcome.choices:
                index.append(choice.token)

    def release(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)

    def _draft(self, sequence: Sequence, budget: Budget) -> Iterator[Offer]:
        if (index := self._indexes.get(sequence)) is None:  # built only now, after the first token is out
            index = self._indexes[sequence] = SuffixIndex()
            for token in sequence.tokens:
                index.append(token)
        match = index.longest_repeat()
        for guess in budget.guesses:
            match = index.extended(match, guess.token)
        while match.length:
            token, unrivalled = index.sequel(match)
            length_class = bisect_right(_LENGTH_CLASSES, match.length)
            prior = _PRIORS[length_class] * (1.0 if unrivalled else 0.6)
            yield Offer("lookup", token, (length_class, unrivalled), prior)
            match = index.extended(match, token)
