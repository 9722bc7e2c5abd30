"""Commit: the one step that changes a sequence's text."""

from specdec.core.draft import Outcome
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.sequence import State
from specdec.model import Alternative


def commit(outcomes: list[Outcome], cache: KVCacheManager, now: float) -> None:
    for outcome in outcomes:
        sequence = outcome.sequence
        length = len(sequence.tokens)
        if outcome.prompt_logprobs and sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs[outcome.input.start :] = outcome.prompt_logprobs
        for choice in outcome.choices:
            sequence.append(choice.token, choice.origin, choice.logprobs)
            if sequence.finish_reason:  # what follows a stop string counts nowhere
                break
        del outcome.choices[len(sequence.tokens) - length :]
        outcome.accepted = min(outcome.accepted, len(outcome.choices))

        # The rollback: of the input's tokens, the cache keeps those up to the last accepted draft token.
        kept = min(outcome.input.start + len(outcome.input.tokens), length + outcome.accepted)
        sequence.num_computed_tokens = min(kept, len(sequence.tokens) - bool(outcome.choices))

        if outcome.error and not sequence.finish_reason:
            sequence.fail(outcome.error)
        elif outcome.choices and sequence.finish_reason != "error":
            sequence.publish(now, _count(outcome, length))
        elif kept == sequence.max_length:  # the prompt is read, and max_tokens is 0
            sequence.finish_reason = "length"
        cache.commit(sequence, prefilled=sequence.state is State.PREFILLING)
        if outcome.choices:
            sequence.state = State.DECODING


def _count(outcome: Outcome, length: int) -> list[int]:
    """Add the round to the request's statistics, and return the rejected tokens. The text had `length`."""
    stats = outcome.sequence.stats
    draft = outcome.draft
    accepted = outcome.accepted
    # Draft tokens past the end of the text count nowhere, nor do those drafted ahead that were not reached.
    rejects = accepted < len(outcome.choices)
    verified = draft.tokens[: max(outcome.input.num_logits - 1, accepted + 1) if rejects else accepted]
    hits = [drafted.origin for drafted in verified[:accepted]]
    rejected = [drafted.token for drafted in verified[accepted:]]
    if rejects and Alternative(length + accepted, outcome.choices[accepted].token) in draft.alternatives:
        hits.append(outcome.choices[accepted].origin)
        rejected = []
    origins = [*(drafted.origin for drafted in verified), *draft.alternatives.values()]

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
