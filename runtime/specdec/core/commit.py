"""Commit: the one step that changes a sequence's text."""

from specdec.core.draft import ROOT, Outcome
from specdec.core.kv_cache_manager import KVCacheManager
from specdec.core.sequence import State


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
        del outcome.path[len(outcome.choices) :]

        # The rollback: of the input's tokens, the cache keeps the text's own and the accepted path.
        item = outcome.input
        verified = [node + 1 for node in outcome.path if node + 1 < len(item.tokens)]
        if verified:
            cache.target.keep(item, verified)
        kept = min(item.start + len(item.tokens), length + len(verified))
        sequence.num_computed_tokens = min(kept, len(sequence.tokens) - bool(outcome.choices))

        if outcome.error and not sequence.finish_reason:
            sequence.fail(outcome.error)
        elif outcome.choices and sequence.finish_reason != "error":
            sequence.publish(now, _count(outcome))
        elif kept == sequence.max_length:  # the prompt is read, and max_tokens is 0
            sequence.finish_reason = "length"
        cache.commit(sequence, prefilled=sequence.state is State.PREFILLING)
        if outcome.choices:
            sequence.state = State.DECODING


def _count(outcome: Outcome) -> list[int]:
    """Add the round to the request's statistics, and return the likeliest line of rejected tokens."""
    stats = outcome.sequence.stats
    draft = outcome.draft
    path = outcome.path
    origins = hits = [draft.origins[node] for node in path]
    rejected = []
    # Draft tokens past the end of the text count nowhere, nor do rejected ones that were drafted ahead.
    if draft.tokens and len(path) < len(outcome.choices):
        origins = draft.origins[: outcome.input.num_logits - 1]
        rejected = [drafted.token for drafted in draft.line_after(path[-1] if path else ROOT)]
    elif path and path[-1] == outcome.input.num_logits - 1:
        origins = draft.origins[: path[-1] + 1]
    if draft.tokens:
        first = draft.origins[0]
        stats.first_drafted_by[first] = stats.first_drafted_by.get(first, 0) + 1
        stats.first_accepted_by[first] = stats.first_accepted_by.get(first, 0) + (path[:1] == [0])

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
