"""Guesses that a grammar dictates, such as the rest of a key in a JSON object."""

from specdec.core.sequence import Sequence
from specdec.speculation.proposal import Offer


class GrammarDrafter:
    """Its tokens are still verified: the grammar forces the text, but the model may split it differently."""

    origin = "grammar"

    def offer(self, sequences: list[Sequence]) -> list[Offer | None]:
        grammars = [sequence.sampler.grammar for sequence in sequences]
        tokens = [None if grammar is None else grammar.forced() for grammar in grammars]
        return [None if token is None else Offer(self.origin, token, "forced", 0.95) for token in tokens]
