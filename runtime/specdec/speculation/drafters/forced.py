"""Guesses that a grammar dictates, such as the rest of a key in a JSON object."""

from collections.abc import Iterable, Iterator

from specdec.core.sequence import Sequence
from specdec.sampling.processors import Grammar
from specdec.speculation.proposal import Budget, Drafter, Offer


class GrammarDrafter(Drafter):
    """Its tokens are still verified: the grammar forces the text, but the model may split it differently."""

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        return [_forced(grammar) if (grammar := s.sampler.grammar) else () for s in sequences]


def _forced(grammar: Grammar) -> Iterator[Offer]:
    """Lazy: by the time that the next offer is read, the grammar has been moved past the last."""
    while (token := grammar.forced()) is not None:
        yield Offer("grammar", token, "forced", 0.95)
