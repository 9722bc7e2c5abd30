"""How long a round waits for grammar masks, which other processes compute.

A mask can take hundreds of milliseconds, and all sequences of a pass would wait with it. So each sequence
has a little patience in each round. When that has run out, its draft ends there, and so does its walk along
the draft. If even its first mask is late, it sits the round out. None of that changes its text.
"""

import time
from collections.abc import Callable

from specdec.core.sequence import Sequence

SHARE_OF_PASS = 0.1
"""A sequence's patience in one round, as a share of the last pass's time."""
LEAST_PATIENCE = 0.003
"""Seconds. An ordinary mask takes less than this."""


class MaskWaits:
    def __init__(self, is_alone: Callable[[], bool]) -> None:
        """While `is_alone`, there is only one request, and waiting for it costs nobody else."""
        self._is_alone = is_alone
        self._per_round = LEAST_PATIENCE
        self._patience: dict[Sequence, float] = {}
        self._late: set[Sequence] = set()

    def on_pass(self, seconds: float) -> None:
        self._per_round = max(LEAST_PATIENCE, SHARE_OF_PASS * seconds)

    def begin_round(self, sequences: list[Sequence]) -> set[Sequence]:
        """Return the sequences that sit this round out. One that sat out the last is not waited for again."""
        constrained = [sequence for sequence in sequences if sequence.sampler.grammar is not None]
        unready = [sequence for sequence in constrained if not _wait(sequence, 0)]  # all begin at once
        self._patience = dict.fromkeys(self._late.intersection(unready), 0.0)
        self._late = {sequence for sequence in unready if not self.has_mask(sequence)}
        return self._late

    def has_mask(self, sequence: Sequence) -> bool:
        """Whether the mask is there for the position at which the sequence's sampler stands."""
        if sequence.sampler.grammar is None:
            return True
        while self._is_alone() and not sequence.cancelled:
            if _wait(sequence, LEAST_PATIENCE):
                return True
        patience = self._patience.get(sequence, self._per_round)
        began = time.perf_counter()
        is_ready = _wait(sequence, patience)
        self._patience[sequence] = max(0.0, patience - (time.perf_counter() - began))
        return is_ready


def _wait(sequence: Sequence, seconds: float) -> bool:
    assert sequence.sampler.grammar is not None
    try:
        return sequence.sampler.grammar.is_ready(seconds)
    except BaseException:
        return True  # the error is met again where the mask is read, and there it ends this request alone
