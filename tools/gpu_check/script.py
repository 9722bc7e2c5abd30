"""Scripted acceptance. Two random models never agree, so after each pass their choice is replaced."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .shapes import CONTEXT

Texts = Sequence[Sequence[int]]

_RUNS = 32
"""How many runs of accepted tokens are shuffled together."""


@dataclass
class Script:
    """The token that each model is made to choose, by a request's slot and by position.

    Slots beyond the last text start again at the first. With no texts, a model keeps its own choice.
    """

    target: Texts = ()
    drafter: Texts = ()
    seconds: float = 0.0
    """The time that replacing the choices has taken, which is not the engine's."""
    _written: int = 0

    def write(self, vocab_size: int, acceptance: float, slots: int, length: int) -> None:
        """Give each slot a new text, with errors in places of its own.

        No text is used twice, since prompt lookup would draft it from the earlier answer without an error.
        """
        seeds = range(1000 + self._written, 1000 + self._written + slots)
        self._written += slots
        self.target = [random_text(vocab_size, length, seed) for seed in seeds]
        self.drafter = [
            with_errors(text, acceptance, vocab_size, seed)
            for text, seed in zip(self.target, seeds, strict=True)
        ]


def random_text(vocab_size: int, length: int = CONTEXT + 1, seed: int = 0) -> list[int]:
    return list(np.random.default_rng(seed).integers(vocab_size, size=length).tolist())


def with_errors(text: Sequence[int], acceptance: float, vocab_size: int, seed: int = 0) -> list[int]:
    """The text with wrong tokens, as if each had been kept with the probability `acceptance`.

    The distances between errors are the quantiles of the geometric distribution, shuffled. Independent
    draws would move the acceptance length of a few hundred tokens by 5%.
    """
    shares = (np.arange(_RUNS) + 0.5) / _RUNS
    distances = 1 + np.floor(np.log(shares) / np.log(acceptance)).astype(int)
    generator = np.random.default_rng([seed, 1])
    repeats = len(text) // distances.sum() + 2
    places = np.concatenate([generator.permutation(distances) for _ in range(repeats)]).cumsum()
    # Every shuffle ends at the same position, so without this shift all texts would have an error there.
    places -= generator.integers(distances.sum())
    changed = list(text)
    for place in places[(places >= 0) & (places < len(text))].tolist():
        changed[place] = (changed[place] + 1) % vocab_size
    return changed


def acceptance_for(tokens_a_round: float, draft_tokens: int) -> float:
    """The acceptance rate at which a chain of `draft_tokens` has this acceptance length."""
    rates = np.linspace(0, 1, 1001)
    lengths = np.polyval(np.ones(draft_tokens + 1), rates)
    return round(float(np.interp(tokens_a_round, lengths, rates)), 3)
