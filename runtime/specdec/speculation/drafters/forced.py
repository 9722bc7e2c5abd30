"""Draft tokens that a grammar forces or nearly forces, such as the rest of a key in a JSON object."""

from collections.abc import Iterable, Iterator

import numpy as np

from specdec.core.sequence import Sequence
from specdec.sampling.processors import Grammar
from specdec.speculation.proposal import Budget, Drafter, Offer

NARROW = 1 / 64
"""A share of the vocabulary. A grammar that allows no more than this is between values, or in a short one."""
_RECENT = 128
"""How many of the answer's latest tokens are searched for an earlier choice."""


class GrammarDrafter(Drafter):
    """Drafts the tokens that a request's grammar forces.

    They are still verified: the grammar forces the text, but the model may split it differently.

    JSON's white space is the model's choice, so little of its punctuation is forced. But an answer keeps to
    its layout, so where few tokens are allowed, the draft token is the one that the answer chose before.
    """

    def serves(self, sequence: Sequence) -> bool:
        return sequence.sampler.grammar is not None

    def propose(self, sequences: list[Sequence], budgets: list[Budget]) -> list[Iterable[Offer]]:
        return [
            _draft(grammar, sequence, budget) if (grammar := sequence.sampler.grammar) else ()
            for sequence, budget in zip(sequences, budgets, strict=True)
        ]


def _draft(grammar: Grammar, sequence: Sequence, budget: Budget) -> Iterator[Offer]:
    """Yield offers lazily, so that the grammar has advanced past one before the next is computed."""
    recent = sequence.tokens[max(sequence.prompt_length, len(sequence.tokens) - _RECENT) :]
    recent += [draft_token.token for draft_token in budget.guesses]
    while True:
        forced = grammar.forced()
        offer = (
            _earlier_choice(grammar, recent) if forced is None else Offer("grammar", forced, "forced", 0.95)
        )
        if offer is None or offer.token is None:
            return
        yield offer
        recent.append(offer.token)


def _earlier_choice(grammar: Grammar, recent: list[int]) -> Offer | None:
    """Offer the answer's latest allowed token, preferring one that followed the same token as now."""
    mask = grammar.mask()
    if np.count_nonzero(mask) > NARROW * len(mask):
        return None
    places = np.flatnonzero(mask[recent]).tolist()
    after_same = [place for place in places if place and recent[place - 1] == recent[-1]]
    choices = [recent[place] for place in after_same or places]
    if not choices:
        return None
    unrivalled = len(set(choices)) == 1
    prior = (0.8 if after_same else 0.6) * (1.0 if unrivalled else 0.6)
    return Offer("grammar", choices[-1], (bool(after_same), unrivalled), prior)
