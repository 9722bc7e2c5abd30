"""Verify: one pass of the target over every sequence's last token and guesses."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple

from specdec.core.draft import Batch, Draft, Proposer
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.sequence import Sequence
from specdec.model import Model, Row, Scores


class Verification(NamedTuple):
    model: Model
    rows: dict[Sequence, Row]
    drafts: dict[Sequence, Draft]
    scores: Scores
    """Row after row."""


class Verifier:
    def __init__(
        self,
        cache: KVCacheManager,
        proposer: Proposer,
        clock: Callable[[], float],
        beside: Executor | None = None,
    ) -> None:
        """`beside` runs the target while this thread drafts on: for models with devices of their own."""
        self._cache, self._proposer, self._clock, self._beside = cache, proposer, clock, beside

    def verify(self, batch: Batch, drafts: dict[Sequence, Draft]) -> Verification:
        rows = {sequence: self._row(sequence, draft) for sequence, draft in drafts.items()} | batch.prefills
        target, draft_ahead = self._cache.target, self._beside and self._proposer.ahead(batch)
        settled = [len(sequence.tokens) for sequence in drafts]  # only guesses are ever taken back
        start = self._clock()
        if self._beside and draft_ahead:
            verifying = self._beside.submit(target.forward, list(rows.values()), settled)
            try:
                draft_ahead()
            finally:
                scores = verifying.result()
        else:
            scores = target.forward(list(rows.values()), settled)
        self._proposer.on_pass(batch, self._clock() - start, overlapped=bool(draft_ahead))
        return Verification(target.model, rows, drafts, scores)

    def _row(self, sequence: Sequence, draft: Draft) -> Row:
        """It starts where the cache is known to be right, and so writes over the last rejected guesses."""
        start, guesses = sequence.num_computed_tokens, [guess.token for guess in draft.guesses]
        tokens, temperature = sequence.tokens[start:] + guesses, sequence.sampler.temperature
        slot = self._cache.slot(sequence)
        return Row(slot, start, tokens, 1 + len(guesses), temperature, tuple(draft.alternatives))
