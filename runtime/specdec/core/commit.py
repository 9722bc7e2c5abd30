"""Commit: the one step that changes a sequence's text."""

from specdec.core.draft import Outcome, Proposer
from specdec.model import Alternative


def commit(outcomes: list[Outcome], proposer: Proposer, now: float) -> None:
    for outcome in outcomes:
        sequence, row, length = outcome.sequence, outcome.row, len(outcome.sequence.tokens)
        if outcome.prompt_logprobs and sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs[row.start :] = outcome.prompt_logprobs
        for choice in outcome.choices:
            sequence.append(choice.token, choice.origin, choice.logprobs)
            if sequence.finish_reason:  # what follows a stop string counts nowhere
                break
        del outcome.choices[len(sequence.tokens) - length :]
        outcome.accepted = min(outcome.accepted, len(outcome.choices))

        # The rollback: of the row's tokens, the cache keeps those up to the last accepted guess.
        kept = min(row.start + len(row.tokens), length + outcome.accepted)
        sequence.num_computed_tokens = min(kept, len(sequence.tokens) - 1)

        if outcome.error and not sequence.finish_reason:
            sequence.fail(outcome.error)
        elif outcome.choices:
            sequence.publish(now, _count(outcome, length))
        elif kept == sequence.max_length:  # the prompt is read, and max_tokens is 0
            sequence.finish_reason = "length"
    proposer.on_verified(outcomes)


def _count(outcome: Outcome, length: int) -> list[int]:
    """Add the round to the request's statistics, and return the rejected guesses. The text had `length`."""
    stats, draft, accepted = outcome.sequence.stats, outcome.draft, outcome.accepted
    # Guesses past the end of the text count nowhere, nor do those drafted ahead that the pass did not reach.
    rejects = accepted < len(outcome.choices)
    verified = draft.guesses[: max(outcome.row.num_logits - 1, accepted + 1) if rejects else accepted]
    hits, rejected = [guess.origin for guess in verified[:accepted]], [g.token for g in verified[accepted:]]
    if rejects and Alternative(length + accepted, outcome.choices[accepted].token) in draft.alternatives:
        hits, rejected = [*hits, outcome.choices[accepted].origin], []
    origins = [*(guess.origin for guess in verified), *draft.alternatives.values()]

    stats.rounds += 1
    stats.drafted += len(origins)
    stats.accepted += len(hits)
    stats.draft_lengths[len(origins)] = stats.draft_lengths.get(len(origins), 0) + 1
    for origin in origins:
        stats.drafted_by[origin] = stats.drafted_by.get(origin, 0) + 1
        stats.accepted_by.setdefault(origin, 0)
    for origin in hits:
        stats.accepted_by[origin] += 1
    return rejected
