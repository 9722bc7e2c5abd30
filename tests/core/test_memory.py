"""The KV cache manager's accounting, preemption, and fair shares of the slots."""

from collections import Counter

import pytest

from core.test_scheduler import LOGITS, pair, tokens_read
from scripted import Loop, ScriptedModel
from specdec import Overloaded
from specdec.core.scheduler import GROUP_SIZE


def alone(prompt, **options):
    return Loop(ScriptedModel(LOGITS, 6)).generate(prompt, speculate="off", **options).token_ids


def groups(loop):
    return Counter(sequence.group for sequence in loop.scheduler.running)


def test_memory_is_taken_as_tokens_arrive():
    loop = pair({"budget": 160})
    endless = loop.submit([1], speculate="off")  # it could fill a context of 4,096
    loop.step()
    assert (loop.cache.num_blocks, loop.cache.available_blocks) == (10, 8)  # one token and a draft
    for _ in range(16):
        loop.step()
    assert loop.cache.available_blocks == 7
    loop.step()
    assert loop.cache.available_blocks == 6
    short = loop.submit([2], max_tokens=2)
    loop.step(), loop.step()
    assert short.outcome.finish_reason == "length" and endless.outcome is None


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 4, "frequency_penalty": 0.4}])
def test_the_youngest_is_preempted_and_ends_with_the_same_text(options):
    loop, requests = pair({"budget": 192}), []
    for first in range(3):
        requests.append(loop.submit([first], max_tokens=90, **options))
        loop.step()
    loop.drain()
    assert [bool(request.outcome.stats.preemptions) for request in requests] == [False, False, True]
    assert [r.outcome.token_ids for r in requests] == [alone([n], max_tokens=90, **options) for n in range(3)]
    assert requests[2].outcome.stats.cached_tokens == 0


def test_a_preempted_request_goes_before_those_that_never_ran_and_takes_no_place_in_the_queue():
    loop = pair({"budget": 96, "max_queue": 1}, slots=2)
    first, second = (loop.submit([n], max_tokens=60, speculate="off") for n in (1, 2))
    while not second.sequence.stats.preemptions:
        loop.step()
    third = loop.submit([3] * 60, max_tokens=20)
    while first.outcome is None:
        loop.step()
    loop.step()
    assert loop.scheduler.running == [second.sequence] and not third.chunks


def test_a_lone_request_runs_even_past_the_budget():
    loop = pair({"budget": 20})
    result = loop.generate([1] * 18, max_tokens=60)
    assert (len(result.token_ids), result.stats.preemptions) == (60, 0)
    assert loop.cache.available_blocks == 1


def test_cached_texts_are_dropped_only_when_their_memory_is_needed_and_the_oldest_first():
    loop = pair({"budget": 96})
    for token in (1, 2, 3, 4):
        loop.generate([token] * 28, max_tokens=3, draft_tokens=1)
    assert (
        [text[:1] for text in loop.target.cache]
        == [text[:1] for text in loop.draft.cache]
        == [[], [2], [3], [4]]
    )


def test_a_slot_that_held_a_longer_text_is_emptied_if_that_does_not_fit():
    loop = pair({"budget": 128}, slots=2)
    long = [1] * 60
    loop.generate(long, max_tokens=4)
    assert loop.generate(long[:40], max_tokens=1).stats.cached_tokens == 39
    loop.submit([2] * 40, max_tokens=40, speculate="off")
    assert loop.generate(long[:40], max_tokens=1).stats.cached_tokens == 0


def test_with_no_prefix_cache_the_lowest_slot_serves_again():
    loop = pair()
    loop.cache.target.enabled = False
    assert [loop.generate([1] * 20, max_tokens=1).stats.cached_tokens for _ in range(3)] == [0, 0, 0]
    assert {row.slot for rows in loop.target.passes for row in rows} == {0}


def test_a_failed_request_leaves_no_prefix():
    loop = pair()
    loop.target.logits = lambda text: LOGITS(text) * float("nan")
    failed = loop.submit([1] * 30)
    loop.drain()
    loop.target.logits = LOGITS
    assert (
        isinstance(failed.outcome, Exception)
        and not loop.generate([1] * 30, max_tokens=1).stats.cached_tokens
    )


def test_accepted_guesses_stay_in_the_cache():
    loop = pair(takes_alternatives=False)
    stats = loop.generate([1], max_tokens=60, draft_tokens=3).stats
    assert stats.accepted > 20 and tokens_read(loop.target) == stats.rounds + stats.drafted


def test_groups_share_the_slots_evenly():
    loop = pair({"max_queue": 2})
    many = [loop.submit([1], max_tokens=40, group="many") for _ in range(GROUP_SIZE)]
    loop.step()
    assert groups(loop) == {"many": 4}
    few = [loop.submit([2], max_tokens=40, group="few") for _ in range(5)]
    loop.step()
    assert groups(loop) == {"many": 2, "few": 2}
    with pytest.raises(Overloaded):  # each group has taken a place
        loop.submit([3])
    for request in many[4:]:
        request.sequence.cancelled = True
    loop.drain()
    assert [request.outcome.token_ids for request in many[:4] + few[:1]] == [
        alone([n], max_tokens=40) for n in (1, 1, 1, 1, 2)
    ]


def test_nobody_is_preempted_only_to_turn_the_tables():
    loop = pair(slots=3)
    requests = [loop.submit([1], max_tokens=20, group=group) for group in "aabb"]
    loop.step()
    assert groups(loop) == {"a": 2, "b": 1}
    loop.drain()
    assert not any(request.outcome.stats.preemptions for request in requests)


def test_a_huge_group_takes_further_places_in_the_queue():
    loop = pair({"max_queue": 1}, slots=1)
    for _ in range(1 + GROUP_SIZE):
        loop.submit([1], group="a")
    with pytest.raises(Overloaded):
        loop.submit([1], group="a")
