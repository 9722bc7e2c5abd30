"""Guesses from the text itself: what followed its longest repeated suffix the time before."""

from bisect import bisect_right
from dataclasses import dataclass, field

from specdec.core.sequence import Sequence
from specdec.speculation.drafters.suffixes import Match, SuffixIndex
from specdec.speculation.proposal import Offer

_LENGTH_CLASSES = (2, 3, 4, 6, 10, 20, 40)
_PRIORS = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94)


@dataclass(slots=True)
class _Notes:
    """The index belongs to one request, so nobody's guesses come from another's text."""

    index: SuffixIndex = field(default_factory=SuffixIndex)
    matches: list[Match] = field(default_factory=list)
    """The match after the committed text, and after each guess."""


class LookupDrafter:
    origin = "lookup"

    def offer(self, sequences: list[Sequence]) -> list[Offer | None]:
        return [self._offer(sequence) for sequence in sequences]

    def _offer(self, sequence: Sequence) -> Offer | None:
        notes = sequence.notes.get(self.origin) or sequence.notes.setdefault(self.origin, _Notes())
        index, matches = notes.index, notes.matches
        if index.size < len(sequence.tokens):  # a commit, which also ends the proposal
            for token in sequence.tokens[index.size :]:
                index.append(token)
            matches[:] = [index.longest_repeat()]
        for guess in sequence.guesses[len(matches) - 1 :]:
            matches.append(index.extended(matches[-1], guess.token))
        match = matches[-1]
        if not match.length:
            return None
        token, unrivalled = index.sequel(match)
        length_class = bisect_right(_LENGTH_CLASSES, match.length)
        prior = _PRIORS[length_class] * (1.0 if unrivalled else 0.6)
        return Offer(self.origin, token, (length_class, unrivalled), prior)
