"""Guesses that a grammar dictates, such as the rest of a key in a JSON object, or all but dictates."""

from collections.abc import Iterable, Iterator

import numpy as np

from specdec.core.sequence import Sequence
from specdec.sampling.processors import Grammar
from specdec.speculation.proposal import Budget, Drafter, Offer

NARROW = 1 / 64
"""Of the vocabulary. A grammar that allows no more than this is between values, or in a short one."""
_RECENT = 128  # tokens of the answer to take a habit from


class GrammarDrafter(Drafter):
    """Its tokens are still verified: the grammar forces the text, but the model may split it differently.

    JSON's white space is the model's choice, so little of its punctuation is forced. But an answer keeps
    to its layout, so where the choice is narrow, the guess is what the answer has chosen before.
    """

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        return [
            _draft(grammar, sequence, budget) if (grammar := sequence.sampler.grammar) else ()
            for sequence, budget in zip(sequences, budgets, strict=True)
        ]


def _draft(grammar: Grammar, sequence: Sequence, budget: Budget) -> Iterator[Offer]:
    """Lazy: by the time that the next offer is read, the grammar has been moved past the last."""
    recent = sequence.tokens[max(sequence.prompt_length, len(sequence.tokens) - _RECENT) :]
    recent += [guess.token for guess in budget.guesses]
    while True:
        forced = grammar.forced()
        offer = _habit(grammar, recent) if forced is None else Offer("grammar", forced, "forced", 0.95)
        if offer is None or offer.token is None:
            return
        yield offer
        recent.append(offer.token)


def _habit(grammar: Grammar, recent: list[int]) -> Offer | None:
    """The latest of the answer's tokens that is allowed, and if possible one that followed the same token."""
    mask = grammar.mask()
    if np.count_nonzero(mask) > NARROW * len(mask):
        return None
    places = np.flatnonzero(mask[recent]).tolist()
    after_same = [place for place in places if place and recent[place - 1] == recent[-1]]
    if not (choices := [recent[place] for place in after_same or places]):
        return None
    unrivalled = len(set(choices)) == 1
    prior = (0.8 if after_same else 0.6) * (1.0 if unrivalled else 0.6)
    return Offer("grammar", choices[-1], (bool(after_same), unrivalled), prior)
