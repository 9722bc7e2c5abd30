"""One round of speculative decoding (Leviathan et al., 2023; Chen et al., 2023), for a batch of sequences.

There is one loop. Plain decoding is a round with an empty draft, one request is a batch of one, and a chunk
of a prefill is a row that needs no logits.
"""

from collections.abc import Callable
from dataclasses import dataclass

from specdec.core.accept import accept
from specdec.core.commit import commit
from specdec.core.draft import Proposer
from specdec.core.scheduler import Scheduler
from specdec.core.verify import Verifier


@dataclass
class Round:
    scheduler: Scheduler
    proposer: Proposer
    verifier: Verifier
    clock: Callable[[], float]

    def run(self) -> None:
        # Choose the sequences that share this pass, and make room for them in the KV cache.
        batch = self.scheduler.schedule()
        if batch is None:
            return
        # Guess some tokens after each of them.
        drafts = self.proposer.propose(batch)
        # One pass of the target scores the last token and every guess.
        verification = self.verifier.verify(batch, drafts)
        # Keep the guesses that the target agrees with, and then one token of its own.
        outcomes = accept(verification)
        # Append those tokens, roll the cache back past the rest, and tell the caller and the drafters.
        commit(outcomes, self.proposer, self.clock())
