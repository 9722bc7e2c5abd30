"""One round of speculative decoding (Leviathan et al., 2023; Chen et al., 2023), for a batch of sequences.

There is one loop. Plain decoding is a round with an empty draft, one request is a batch of one, and a chunk
of a prefill is an input that needs no logits.
"""

from collections.abc import Callable
from dataclasses import dataclass

from specdec.core.accept import accept
from specdec.core.commit import commit
from specdec.core.draft import Proposer
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.scheduler import Scheduler
from specdec.core.verify import prepare_masks, verify


@dataclass
class Round:
    scheduler: Scheduler
    proposer: Proposer
    cache: KVCacheManager
    clock: Callable[[], float]

    def run(self) -> None:
        # Choose the sequences that share this pass, and make room for them in the KV cache.
        batch = self.scheduler.schedule()
        if batch is None:
            return
        # Draft some tokens after each of them.
        drafts = self.proposer.propose(batch)
        # Launch one pass of the target, which scores the last token and every draft token.
        drafts_ahead = self.proposer.plans_to_draft_ahead(batch)
        launched = self.clock()
        verification = verify(self.cache, batch, drafts, background=drafts_ahead)
        # While that pass runs, draft on, or compute the grammar masks that acceptance will need.
        try:
            if drafts_ahead:
                drafts = self.proposer.draft_ahead(batch)
            elif verification.pending.in_flight:
                prepare_masks(batch, drafts)
        finally:
            scores = verification.pending.wait()
        seconds = self.clock() - launched
        self.scheduler.masks.on_pass(seconds)
        self.proposer.on_pass(batch, seconds, overlapped=drafts_ahead)
        # Follow the draft tokens that the target agrees with, and then one token of its own.
        outcomes = accept(self.cache.target.model, batch, verification.inputs, drafts, scores)
        # Append those tokens, keep them and no others in the cache, and tell the caller and the drafters.
        commit(outcomes, self.cache, self.clock())
        self.proposer.on_verified(outcomes)
