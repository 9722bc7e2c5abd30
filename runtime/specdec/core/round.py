"""The round: speculate, verify, accept or resample, commit.

There is one loop. Plain decoding is a round with no guesses, one request is a batch of one, and a chunk of
a prefill is a row that wants no scores.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Executor

from specdec.core.prefix_cache import Ledger
from specdec.core.sequence import Sequence
from specdec.errors import SpecdecError
from specdec.model import Alternative, Row, Scores, fitting, not_a_number
from specdec.results import Stats
from specdec.sampling.sampler import logprobs
from specdec.speculation.proposal import Guess
from specdec.speculation.proposer import Proposer

SHARED_PREFILL = 64
"""The prefill tokens in a pass that other requests are waiting on."""
CARRIED_RATE = 0.7
"""The hit rate assumed for a guess that was drafted during the round before."""


class Round:
    def __init__(
        self,
        target: Ledger,
        proposer: Proposer,
        clock: Callable[[], float] = time.perf_counter,
        beside: Executor | None = None,
    ) -> None:
        """`beside` runs the target while this thread drafts on: for models with devices of their own."""
        self.target, self.proposer, self.clock = target, proposer, clock
        self._planner, self._beside = proposer.planner, beside

    def run(self, sequences: list[Sequence]) -> list[Sequence]:
        """Advance as many sequences as fit one pass, the first ones first. Returns those that took part."""
        start, planner, alone = self.clock(), self._planner, len(sequences) == 1
        decoding, prefills = self._fit(sequences)
        context = sum([len(sequence.tokens) for sequence in decoding])

        # 1. Speculate.
        if decoding:
            prefill_width = sum([self.target.model.padded(len(row.tokens)) for row in prefills.values()])
            planner.begin([sequence.track for sequence in decoding], context, prefill_width)
            room = self.target.model.max_wanted - len(prefills) - sum([s.track.width for s in decoding])
            self.proposer.propose(decoding, room, alone, self.target.model.takes_alternatives)

        # 2. Verify: one pass scores the last token and every guess after it.
        rows = {sequence: self._verify_row(sequence) for sequence in decoding} | prefills
        steps_ahead = self._steps_ahead(decoding[0]) if self._beside and decoding and alone else 0
        verify_start = self.clock()
        scores = self._verify(rows, steps_ahead)
        verify_seconds = self.clock() - verify_start

        # 3. Accept or resample, and commit.
        index = 0
        for sequence, row in rows.items():
            if row.wanted and sequence.finish_reason is None:
                try:
                    self._accept(sequence, scores, index, row.wanted)
                except SpecdecError as error:
                    self.target.release(
                        sequence.slot
                    )  # what it holds may be NaN, and so is no prefix to reuse
                    sequence.fail(error)
            index += row.wanted + len(row.alternatives)

        if steps_ahead:
            decoding[0].stats.overlapped_rounds += 1
            planner.observe_overlap(verify_seconds, len(decoding[0].guesses))
        elif not prefills:
            planner.target_cost.observe(planner.width, len(rows), context, verify_seconds)
        if not prefills:
            planner.observe_round(sum([len(s.tokens) for s in decoding]) - context, self.clock() - start)
        return list(rows)

    def _accept(self, sequence: Sequence, scores: Scores, first: int, count: int) -> None:
        """Commit the guesses that the target agrees with, and then one token of its own."""
        guesses, sequence.guesses = sequence.guesses, []
        alternatives, sequence.alternatives = sequence.alternatives, {}
        sequence.sampler.rewind(len(sequence.tokens))
        accepted = 0
        for index in range(first, first + count):
            guess = guesses[accepted] if accepted < len(guesses) else None
            token = self._choose(sequence, scores, index, guess)
            choice = Alternative(len(sequence.tokens), token)
            if hit := (guess is not None and token == guess.token):
                origin = guesses[accepted].origin
                accepted += 1
            else:
                origin = alternatives.get(choice, "corrected" if guess else "bonus" if guesses else "target")
            _commit(sequence, scores, index, token, origin)
            if not hit or sequence.finish_reason:
                break

        # Guesses past the end of the text count nowhere, nor do those past the pass.
        verified = guesses[: accepted if hit else max(count - 1, accepted + 1)]
        origins = [guess.origin for guess in verified]
        hits, rejected = origins[:accepted], [guess.token for guess in verified[accepted:]]
        if choice in alternatives:  # the pass has scored the position after it too
            hits, rejected = [*hits, origin], []
            sequence.track.bets.clear()  # those further on were made after another token
            if not sequence.finish_reason:
                index = first + count + list(alternatives).index(choice)
                _commit(sequence, scores, index, self._choose(sequence, scores, index, None), "bonus")

        if hit and not sequence.finish_reason:
            # Even the guess at the bonus position held, so those drafted beyond it open the next proposal.
            for guess in guesses[accepted:]:
                sequence.propose(guess)
        else:
            sequence.track.bets.clear()
        _count(sequence.stats, [*origins, *alternatives.values()], hits)
        sequence.publish(self.clock(), rejected)

    def _choose(self, sequence: Sequence, scores: Scores, index: int, guess: Guess | None) -> int:
        if not 0 < scores.mass.item(index) < math.inf:
            raise not_a_number(self.target.model)
        token, p = sequence.sampler.choose(scores, index, guess)
        sequence.track.settle(sequence.sampler.position, token, p)
        return token

    def _uncached(self, sequence: Sequence) -> list[int]:
        """The last committed token, and the one before it if that was an alternative."""
        tokens, held = sequence.tokens, self.target.held[sequence.slot]
        return tokens[-1:] if held[len(tokens) - 2] == tokens[-2] else tokens[-2:]

    def _verify_row(self, sequence: Sequence) -> Row:
        """Starting at the last committed token is the whole rollback: rejected guesses are written over."""
        uncached, guesses = self._uncached(sequence), [guess.token for guess in sequence.guesses]
        start, temperature = len(sequence.tokens) - len(uncached), sequence.sampler.temperature
        alternatives = tuple(sequence.alternatives)
        return Row(sequence.slot, start, uncached + guesses, 1 + len(guesses), temperature, alternatives)

    def _fit(self, sequences: list[Sequence]) -> tuple[list[Sequence], dict[Sequence, Row]]:
        """Share out one pass: the sequences that decode in it, and a chunk for each that prefills."""
        model = self.target.model
        decoding: list[Sequence] = []
        prefills: dict[Sequence, Row] = {}
        width, wanted = model.max_width, model.max_wanted
        prefill_width = width if all(sequence.prefilling for sequence in sequences) else SHARED_PREFILL
        for sequence in sequences[: model.max_rows]:
            if sequence.prefilling:
                start = len(self.target.held[sequence.slot])
                size = fitting(model, min(len(sequence.tokens) - start, prefill_width), width)
                if size and wanted:
                    chunk, last = sequence.tokens[start : start + size], start + size == len(sequence.tokens)
                    prefills[sequence] = Row(
                        sequence.slot, start, chunk, int(last), sequence.sampler.temperature
                    )
                    width, wanted, prefill_width = (
                        width - model.padded(size),
                        wanted - 1,
                        prefill_width - size,
                    )
                continue
            size = len(self._uncached(sequence)) + len(sequence.guesses)
            if size <= wanted and model.padded(size) <= width:
                sequence.track.width, sequence.track.survival = size, CARRIED_RATE ** len(sequence.guesses)
                decoding.append(sequence)
                width, wanted = width - model.padded(size), wanted - size
        return decoding, prefills

    def _steps_ahead(self, sequence: Sequence) -> int:
        drafter = self.proposer.model_drafter
        if drafter is None or sequence.options.draft_tokens is not None:
            return 0
        is_drafting = any(guess.origin == drafter.origin for guess in sequence.guesses)
        return self._planner.overlap_steps(sequence.track) if is_drafting else 0

    def _verify(self, rows: dict[Sequence, Row], steps_ahead: int) -> Scores:
        if not steps_ahead or self._beside is None:
            return self.target.forward(list(rows.values()))
        verifying = self._beside.submit(self.target.forward, list(rows.values()))
        try:
            self.proposer.run_ahead(next(iter(rows)), steps_ahead)
        finally:
            scores = verifying.result()
        return scores


def _commit(sequence: Sequence, scores: Scores, index: int, token: int, origin: str) -> None:
    count = sequence.options.logprobs
    sequence.commit(token, origin, None if count is None else logprobs(scores, index, token, count))


def _count(stats: Stats, verified: list[str], accepted: list[str]) -> None:
    """Both lists hold the origins of guesses."""
    stats.rounds += 1
    stats.drafted += len(verified)
    stats.accepted += len(accepted)
    stats.draft_lengths[len(verified)] = stats.draft_lengths.get(len(verified), 0) + 1
    for origin in verified:
        stats.drafted_by[origin] = stats.drafted_by.get(origin, 0) + 1
        stats.accepted_by.setdefault(origin, 0)
    for origin in accepted:
        stats.accepted_by[origin] += 1
