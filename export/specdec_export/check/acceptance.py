"""How often the target accepts a head's first draft token on the self-check's text.

The check of a head's graph compares it with our own reading of the checkpoint. This one compares that reading
with the target, so it also finds a head that was trained in another way, or for another model.
"""

import math
from collections import Counter
from collections.abc import Sequence

from specdec.bundle import Acceptance

_DEVIATIONS = 4
"""By how many standard deviations the matches must exceed those that chance gives."""


def agreement(predicted: Sequence[int], wanted: Sequence[int]) -> Acceptance:
    """The chance rate is what the same predictions would reach in a shuffled order."""
    count, frequencies = len(wanted), Counter(wanted)
    matches = sum(a == b for a, b in zip(predicted, wanted, strict=True))
    return Acceptance(matches / count, sum(frequencies[token] for token in predicted) / count**2, count)


def beats_chance(measured: Acceptance) -> bool:
    expected = measured.chance * measured.positions
    # The 1 keeps a few lucky matches from counting where hardly any are expected.
    deviation = math.sqrt(1 + expected * (1 - measured.chance))
    return measured.rate * measured.positions > expected + _DEVIATIONS * deviation
