"""The textbook proposer, which serves `draft_tokens=k`: k steps of the draft model give a chain of k tokens.

Read this first. proposer.py grows trees instead, and lets the planner choose their size.
"""

from specdec.core.draft import Batch, Draft
from specdec.core.sequence import Sequence
from specdec.sampling.draft_token import DraftToken
from specdec.speculation.proposal import Budget, Drafter
from specdec.speculation.roster import Roster

Chains = dict[Sequence, list[DraftToken]]


class FixedProposer:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    def propose(self, batch: Batch) -> dict[Sequence, Draft]:
        """Where one drafter has no more to offer, the request's next drafter goes on."""
        lengths = batch.share_out({s: s.options.draft_tokens or 0 for s in batch.decoding})
        chains: Chains = {sequence: [] for sequence in batch.decoding}
        for drafter in self._roster.drafters.values():
            self.extend(batch, drafter, chains, lengths)
        return {sequence: Draft.chain(chain) for sequence, chain in chains.items()}

    def extend(self, batch: Batch, drafter: Drafter, chains: Chains, lengths: dict[Sequence, int]) -> None:
        """Draft until the chains have these lengths. Each sampler stands at the end of its chain."""
        roster = self._roster

        def can_grow(sequence: Sequence) -> bool:
            chain = chains[sequence]
            has_ended = bool(chain) and chain[-1].token in sequence.end_tokens
            is_wanted = len(chain) < lengths[sequence] and drafter in roster.of(sequence)
            return is_wanted and not has_ended and batch.has_mask(sequence)

        growing = list(chains)
        while growing := list(filter(can_grow, growing)):
            # This is one pass of the draft model for all sequences. A GPU chains all k passes in one run.
            steps = max(lengths[s] - len(chains[s]) for s in growing)
            budgets = [Budget(list(chains[s]), lengths[s] - len(chains[s]), steps) for s in growing]
            drafts = roster.ask(drafter, growing, budgets, batch.alone)
            for sequence, offers in zip(growing, drafts, strict=True):
                while can_grow(sequence) and (offer := roster.next_offer(drafter, sequence, offers)):
                    token = offer.draw(sequence.sampler.rng)
                    chains[sequence].append(DraftToken(token, offer.origin, offer.q))
                    roster.advance(sequence, token)
            growing = [s for s, b in zip(growing, budgets, strict=True) if len(chains[s]) > len(b.guesses)]
